"""What a user's type checker knows of `kernelgen.optim`."""

import re

import pytest

from tests.dense import stub
from tests.processes import ROOT, start_python

PROGRAM = """\
import torch
from kernelgen import EmbeddingBags, Table, optim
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
"""


def test_the_stub_follows_the_specs():
    assert stub.PATH.read_text() == stub.text(), "run python -m tests.dense.stub"


@pytest.mark.libraries
def test_mypy_finds_the_mistakes_and_no_others(monkeypatch):
    monkeypatch.chdir(ROOT)  # where linting has left its cache
    with start_python("-m", "mypy", "-c", PROGRAM) as process:
        output, _ = process.communicate()
    flagged = {int(line) for line in re.findall(r"^<string>:(\d+): error", output, re.M)}
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, output
