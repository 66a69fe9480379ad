"""What a user's type checker knows."""

import inspect
import re

import pytest

from kernelgen.sampling import fused
from tests.dense import stub
from tests.processes import ROOT, start_python

PROGRAM = """\
import torch
from kernelgen import EmbeddingBags, Table, delta_rule, optim, rowwise, sampling
bags, model = EmbeddingBags([Table(10, 4)]), torch.nn.Linear(2, 2)
adam: optim.Adam = optim.Adam(model.parameters(), 0.1, betas=(0.9, 0.95), seed=1)
plain: torch.optim.Optimizer = optim.Lion([{"params": model.parameters()}], lr=torch.ones(()))
optim.Combined(plain, optim.RowwiseAdagrad(bags, weight_decay_mode="decouple", max_norm=None))
optim.Adam(bags, beta=0.9)  # wrong
optim.Adam(bags, eps="tiny")  # wrong
optim.Adam(bags, in_backward="yes")  # wrong
optim.Adam(model)  # wrong
optim.Adamm(bags)  # wrong
adam.step_count.upper()  # wrong
x = torch.ones(2, 4)
tokens, valid = sampling.sample(x, top_p=0.9, return_valid=True)
sampling.sample(x, logprobs=2).top_tokens
sampling.sample(x, return_scores=True).scores
sampling.sample(x).top_tokens  # wrong
sampling.sample(x, topp=0.9)  # wrong
sampling.sample(x, logprobs=2).argmax()  # wrong
sampling.sampling_from_probs(x).upper()  # wrong
rowwise.rms_norm(x, eps=1e-5).sum()
rowwise.rms_norm(x, epsilon=1e-5)  # wrong
rowwise.rms_norm(x).upper()  # wrong
delta_rule.causal_conv1d(x, x)[0].upper()  # wrong
"""


def test_the_stub_follows_the_specs():
    assert stub.PATH.read_text() == stub.text(), "run python -m tests.dense.stub"


def test_the_overloads_of_sample_have_all_its_keywords():
    keywords = inspect.signature(fused.sample).parameters.keys()
    assert keywords - fused._Options.__optional_keys__ == {"logits", "logprobs", "return_scores"}


@pytest.mark.libraries
def test_mypy_finds_the_mistakes_and_no_others(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)  # where linting has left its cache
    (tmp_path / "program.py").write_text(PROGRAM)
    with start_python("-m", "mypy", tmp_path / "program.py") as process:
        output, _ = process.communicate()
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, output
