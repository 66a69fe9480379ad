"""A user's logit processor, beside the same mathematics in float64."""

import math
from pathlib import Path

import pytest
import torch

from kernelgen import sampling, spec
from kernelgen.build.request import Request
from kernelgen.genscript.selectors import selector_of
from tests.sampling.oracle import assert_drawn_from, filtered, processed
from tests.sampling.test_draws import repeats
from tests.sampling.test_processing import assert_scores, on


@sampling.logit_processor
def soft_cap(logits: spec.Rows, cap: float = 3.0):
    spec.require(cap > 0, "{cap} must be above 0", cap)
    return cap * spec.tanh(logits / cap)


@sampling.logit_processor
def every_kind(
    logits: spec.Rows,
    guide: spec.Rows,
    banned: spec.Columns,
    strength: spec.PerRow,
    recent: sampling.Counts,
    boost: sampling.Sparse,
    green: sampling.Bitmask,
    stop: int,
    cap: float = 3.0,
):
    guided = soft_cap(guide + strength * (logits - guide), cap)
    tilted = guided + boost + 0.5 * green - spec.log1p(recent) / (1 + spec.sum(recent))
    return spec.where(banned | (spec.column == stop), -math.inf, tilted)


def case(rows=3, size=2100):
    """The logits, the processor's tensors, and what it should make of them."""
    logits, guide = torch.randn(rows, size), torch.randn(rows, size + 3).bfloat16()[:, 3:]
    banned, strength = torch.rand(size) < 0.1, 1 + torch.rand(rows)
    recent, boosted = torch.randint(size // 30, (rows, 50)) * 30, torch.tensor([size - 1, 0, 60])
    green = torch.randint(-(2**31), 2**31, (rows, (size + 31) // 32), dtype=torch.int32)
    tensors = {"guide": guide, "banned": banned, "strength": strength, "recent": recent}
    tensors |= {"green": green, "boost": (boosted, torch.tensor([1.0, -2, 3]))}

    guide, tokens = guide.double(), torch.arange(size)
    expected = 3 * ((guide + strength[:, None] * (logits - guide)) / 3).tanh()
    expected[:, boosted] += tensors["boost"][1]
    expected += 0.5 * (green[:, tokens // 32] >> tokens % 32 & 1)
    expected -= (recent[..., None] == tokens).sum(1).double().log1p() / 51
    return logits, tensors, expected.masked_fill(banned | (tokens == 7), -math.inf)


def test_every_kind_of_parameter_and_then_the_built_in_steps(device):
    logits, tensors, expected = case()
    processor = every_kind(**on(device, tensors))(stop=7)
    built_in = {"output_tokens": [60, 61, 60], "frequency_penalty": 0.5, "repetition_penalty": 2}
    found = sampling.sample(
        logits.to(device), processor=processor, **built_in, return_scores=True, logprobs=0
    )
    assert_scores(found.scores, torch.stack([processed(row, **built_in) for row in expected]))
    drawn = logits.double().log_softmax(1).gather(1, found.tokens.cpu().long()[:, None])
    assert_scores(found.logprobs, drawn[:, 0])


@pytest.mark.parametrize("filters", [{"top_k": 9}, {"top_p": 0.5}], ids=str)
def test_frequencies(device, draws, filters):
    logits, tensors, expected = case(1, 300)
    processor = every_kind(**on(device, tensors), stop=7)
    indices = repeats(draws, device)
    tokens = sampling.sample(logits.to(device), processor=processor, **filters, indices=indices)
    assert_drawn_from(tokens, filtered(expected[0].softmax(0), **filters))


def test_a_requirement_raises_with_its_own_words(device):
    logits, tensors, _ = case(2, 60 + 1)
    processor = every_kind(**on(device, tensors), stop=7, cap=torch.tensor([1, -2], device=device))
    with pytest.raises(ValueError, match=r"\{cap\} must be above 0, got -2 in row 1"):
        sampling.sample(logits.to(device), processor=processor)
        sampling.check()


def test_it_is_traced_by_torch(hardware):
    logits, tensors, expected = case()

    def step(logits, tensors):
        return sampling.sample(logits, processor=every_kind(**tensors, stop=7), temperature=0)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    tokens = compiled(logits.to(hardware), on(hardware, tensors))
    assert tokens.tolist() == expected.argmax(1).tolist()


def test_the_fallback(plain_torch):
    test_every_kind_of_parameter_and_then_the_built_in_steps(plain_torch)
    test_a_requirement_raises_with_its_own_words(plain_torch)


def test_a_bad_argument_is_named():
    logits, tensors, _ = case(2, 61)
    for error, message, make in [
        (TypeError, "no parameter 'limit'", lambda: soft_cap(limit=1)),
        (TypeError, "by name", lambda: soft_cap(logits)),
        (TypeError, "cap must be a number", lambda: soft_cap(cap="3")),
        (TypeError, "needs its stop", lambda: every_kind(**tensors)),
        (TypeError, "stop must be an integer", lambda: every_kind(**tensors, stop=1.5)),
        (ValueError, "guide must be 2-D", lambda: every_kind(**tensors, stop=1)(guide=logits[0])),
    ]:
        with pytest.raises(error, match=message):
            sampling.sample(logits, processor=make())


def takes_a_maximum(logits: spec.Rows):
    return logits - spec.max(logits)


def lacks_an_annotation(logits: spec.Rows, scale):
    return logits * scale


def starts_with_a_number(scale: float, logits: spec.Rows):
    return logits * scale


def returns_nothing(logits: spec.Rows):
    pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (takes_a_maximum, "one token at a time"),
        (lacks_an_annotation, "annotate 'scale'"),
        (starts_with_a_number, "first parameter takes the logits"),
        (returns_nothing, "must return the new logits"),
        (abs, "plain function"),
    ],
)
def test_a_bad_spec_is_refused(function, message):
    with pytest.raises(spec.SpecError, match=message):
        sampling.logit_processor(function)


def test_the_command_line_builds_it():
    request = Request(spec_files=[__name__], weights_dtypes=["bf16"])
    (variants,) = request.variants().values()
    assert [each.name.rpartition("_bf16_")[2] for each in variants[1:]] == ["bf16", "fp32_fp32"]
    for variant in variants:
        named = Request(spec_files=[__name__], selectors=[selector_of(variant)])
        assert list(named.variants().values()) == [[variant]]
        assert variant.spec_file == Path(__file__) and not variant.is_built_in
