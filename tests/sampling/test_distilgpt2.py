"""A real model's logits, and `transformers` as both client and second opinion."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples.generate import Request, Writer  # noqa: E402
from kernelgen import sampling  # noqa: E402
from tests.sampling.oracle import assert_drawn_from  # noqa: E402
from tests.sampling.test_draws import repeats  # noqa: E402
from tests.sampling.test_filters import check_top_k, check_top_p  # noqa: E402
from tests.sampling.test_generate import SETTINGS, check_scores  # noqa: E402

PROMPT = "On the first day of spring, the people of New York went to the"


@pytest.fixture(scope="module")
def writer():
    try:
        return Writer()
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def logits(writer):
    with torch.no_grad():
        prompt = writer.tokenizer(PROMPT, return_tensors="pt").to(writer.device)
        return writer.model(**prompt).logits[0].cpu()


def test_kept_sets(device, logits):
    check_top_k(logits[-2:].bfloat16(), [50, 600], device)
    check_top_p(logits[-1:].softmax(1), [0.95], device)


@pytest.mark.parametrize("top_k", [50, 50_257])
def test_frequencies_match_the_warpers_of_transformers(hardware, logits, top_k):
    row = logits[-1:]
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.01),
        ]
    )
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": 0.9, "min_p": 0.01}
    tokens = sampling.sample(row.to(hardware), indices=repeats(10_000, hardware), **settings)
    assert_drawn_from(tokens, warpers(None, row.double()).softmax(1)[0])


@pytest.mark.parametrize("settings", SETTINGS[:2], ids=str)
def test_a_switched_generate_has_the_scores_of_transformers(writer, settings):
    prompt = writer.tokenizer(PROMPT, return_tensors="pt").to(writer.device)
    check_scores(writer.model, prompt.input_ids, settings)


def test_generation(writer):
    greedy = Request("Once upon a", temperature=0)
    first, second = (Request("Once upon a", seed, top_k=50, top_p=0.9) for seed in (1, 2))
    texts = writer.complete([greedy, first, second], new_tokens=8)
    assert len(set(texts)) == 3
    assert writer.complete([second, first], new_tokens=8) == [texts[2], texts[1]]

    prompt = writer.tokenizer(greedy.prompt, return_tensors="pt").to(writer.device)
    plain = writer.model.generate(**prompt, do_sample=False, max_new_tokens=8)
    assert texts[0] == writer.tokenizer.decode(plain[0])
