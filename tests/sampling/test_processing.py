"""Penalties, bias and masks, the two orders of the filters, and what a draw reports."""

import math

import pytest
import torch

from kernelgen import sampling
from tests.sampling.oracle import (
    SHAPES,
    assert_drawn_from,
    assert_top,
    clear_of_rounding,
    filtered,
    logits_of,
    processed,
)
from tests.sampling.test_draws import repeats


def everything(logits, length=40):
    """Every option, for each row. The lists favour the likeliest tokens, and repeat them."""
    rows, size = logits.shape
    likely = logits.float().topk(min(size, length)).indices

    def listed(count, padding):
        tokens = likely.gather(1, torch.randint(likely.shape[1], (rows, count)))
        tokens = tokens.where(torch.rand(rows, count) < 0.5, torch.randint(size, (rows, count)))
        return tokens.masked_fill(torch.rand(rows, count) < 0.1, padding)

    words = torch.randint(-(2**31), 2**31, (2, rows, (size + 31) // 32), dtype=torch.int32)
    allowed = listed(length, -1).masked_fill(torch.arange(rows)[:, None] % 3 != 2, -1)
    return {
        "prompt_tokens": listed(length, size),
        "output_tokens": listed(2 * length, -1).int()[:, ::2],
        "repetition_penalty": 0.7 + torch.rand(rows),
        "frequency_penalty": torch.rand(rows) - 0.3,
        "presence_penalty": torch.rand(rows) - 0.3,
        "logit_bias": (listed(length // 2, -1), 3 * torch.randn(rows, length // 2)),
        "allowed_tokens": allowed,
        "bitmask": words[0] | words[1],
    }


def each_tensor(function, options):
    return {
        name: tuple(map(function, given)) if isinstance(given, tuple) else function(given)
        for name, given in options.items()
    }


def on(device, options):
    return each_tensor(lambda tensor: tensor.to(device), options)


def expected_row(logits, options, row):
    return processed(logits[row], **each_tensor(lambda tensor: tensor[row].tolist(), options))


def assert_scores(found, expected):
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-5, rtol=1e-5)


def check_everything(logits, device, length=40, top_k=20, top_p=0.9, count=5):
    options = everything(logits, length)
    rows = [expected_row(logits, options, row) / 0.8 for row in range(len(logits))]
    by_top_k = [filtered(row.softmax(0), top_k) for row in rows]
    shares = torch.tensor([clear_of_rounding(row, top_p) for row in by_top_k])
    given = on(device, options | {"top_p": shares}) | {"top_k": top_k, "temperature": 0.8}
    given |= {"seed": 3, "logprobs": count}
    raw = sampling.sample(logits.to(device), **given)
    found = sampling.sample(
        logits.to(device), **given, logprobs_mode="processed", return_scores=True
    )
    assert torch.equal(raw.tokens, found.tokens)
    for at, (row, token) in enumerate(zip(rows, found.tokens.tolist(), strict=True)):
        kept = filtered(row.softmax(0), top_k, float(shares[at]))
        assert kept[token] > 0
        assert_scores(found.scores[at], row.where(kept > 0, -math.inf))
        for report, logprobs in (found, kept.log()), (raw, logits[at].double().log_softmax(0)):
            assert_scores(report.logprobs[at], logprobs[token])
            assert_top(report.top_tokens[at], report.top_logprobs[at], logprobs)


@pytest.mark.parametrize(("size", "top_k"), [(45, 20), (4099, 20), (1000, 0)])
def test_every_option_at_once(device, size, top_k):
    logits = torch.stack([logits_of(shape, size) for shape in ("flat", "peaked", "ordered")])
    check_everything(logits, device, top_k=top_k)


@pytest.mark.parametrize(("size", "top_k"), [(50_257, 0), (151_936, 50), (270_001, 5000)])
def test_long_rows_and_lists(hardware, size, top_k):
    logits = torch.stack([logits_of(shape, size) for shape in ("flat", "peaked", "ordered")])
    check_everything(logits, hardware, length=1500, top_k=top_k, count=20)


def test_sixteen_bit_and_strided_logits(hardware):
    logits = torch.randn(3001, 3).bfloat16().T
    check_everything(logits, hardware)
    check_everything(logits.contiguous(), hardware)


@pytest.mark.parametrize("name", everything(torch.randn(1, 50)))
def test_each_option_alone(hardware, name):
    logits = torch.randn(3, 300)
    options = everything(logits)
    needed = {name, "output_tokens"} if name.endswith("penalty") else {name}
    options = {each: options[each] for each in needed}
    found = sampling.sample(logits.to(hardware), **on(hardware, options), return_scores=True)
    for row in range(3):
        assert_scores(found.scores[row], expected_row(logits, options, row))
    assert found.logprobs is found.top_tokens is found.valid is None


def test_lists_and_numbers_that_all_rows_share(device):
    logits = torch.randn(2, 70)
    options = {"output_tokens": [3, 69, 3], "allowed_tokens": range(60, 70), "presence_penalty": 2}
    found = sampling.sample(
        logits.to(device), **options, logit_bias={61: 50}, temperature=0, return_scores=True
    )
    assert found.tokens.tolist() == [61, 61]
    assert_scores(found.scores[1], processed(logits[1], **options, logit_bias=([61], [50])))


@pytest.mark.parametrize("filters", [{}, {"top_k": 12}, {"top_p": 0.8}, {"min_p": 0.05}], ids=str)
def test_frequencies(device, draws, filters):
    logits = logits_of("peaked", 700)[None] / 2
    options = everything(logits)
    tokens = sampling.sample(
        logits.to(device), **on(device, options), **filters, indices=repeats(draws, device)
    )
    assert_drawn_from(tokens, filtered(expected_row(logits, options, 0).softmax(0), **filters))


@pytest.mark.parametrize("top_k", [0, 4])
def test_min_p_comes_first_in_vllms_order(device, top_k):
    """Top-p then shares out less: 0.7 of 0.9 is over three quarters, and of 1 is not."""
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.05, 0.05]], device=device).log()
    filters = {"top_k": top_k, "top_p": 0.75, "min_p": 0.25, "indices": repeats(60, device)}
    for order, kept in ("transformers", [0, 1, 2]), (" vLLM", [0, 1]):
        assert sampling.sample(logits, **filters, order=order).unique().tolist() == kept
        found = sampling.sample(logits, **filters, order=order, return_scores=True)
        assert found.scores[0].isfinite().nonzero()[:, 0].tolist() == kept


def test_reports_do_not_change_a_draw(device):
    logits = torch.randn(4, 500, device=device)
    for filters in {"top_k": 30, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 0}:
        plain = sampling.sample(logits, **filters, seed=5)
        assert torch.equal(sampling.sample(logits, **filters, seed=5, logprobs=0).tokens, plain)


def test_the_top_tokens_of_ties_and_of_few(device):
    logits = torch.stack([torch.zeros(4000), logits_of("tied", 4000), torch.zeros(4000)])
    logits[0, 3000], logits[2, 3:] = 1, -math.inf
    found = sampling.sample(logits.to(device), logprobs=6)
    for row, expected in enumerate(logits.double().log_softmax(1)):
        assert_top(found.top_tokens[row], found.top_logprobs[row], expected)


@pytest.mark.parametrize("count", [1, 200, 1024])
def test_many_top_tokens(hardware, count):
    logits = torch.stack([logits_of(shape, 30_001) for shape in SHAPES])
    indices = torch.tensor([4, 3, 2, 1, 0, 0], device=hardware)
    found = sampling.sample(logits.to(hardware), top_k=3, logprobs=count, indices=indices)
    assert found.top_tokens.dtype is torch.int64
    for draw, expected in enumerate(logits.double().log_softmax(1)[indices.cpu()]):
        assert_top(found.top_tokens[draw], found.top_logprobs[draw], expected)


def test_a_row_draws_the_same_in_any_batch(hardware):
    logits = torch.randn(40, 20_001)
    options = everything(logits, 300) | {"seed": torch.arange(40)}
    options = on(hardware, options | {"logits": logits})
    whole = sampling.sample(**options, top_p=0.9, logprobs=3)
    part = sampling.sample(**each_tensor(lambda x: x[7:10], options), top_p=0.9, logprobs=3)
    assert all(map(torch.equal, part[:4], (each[7:10] for each in whole[:4])))


def test_no_rows(device):
    found = sampling.sample(torch.ones(0, 9, device=device), output_tokens=[1], logprobs=2)
    assert found.tokens.shape == (0,) and found.top_logprobs.shape == (0, 2)


BAD_DATA = [
    ("output_tokens", [[0], [4]], IndexError, "output_tokens lists 4 in row 1, but there are 3"),
    ("allowed_tokens", [[0], [2**40]], IndexError, "allowed_tokens lists 1099511627776 in row 1"),
    ("repetition_penalty", [1, -0.5], ValueError, "above 0, got -0.5 in row 1"),
    ("presence_penalty", [0, math.nan], ValueError, "must be finite, got nan in row 1"),
    ("bitmask", [[7], [8]], ValueError, "-inf throughout row 1"),
    ("top_p", [1, 2.0], ValueError, r"top_p\[1\]"),
    ("indices", [0, 2], IndexError, r"indices\[1\] is 2, but there are 2 rows"),
]


@pytest.mark.parametrize(("name", "data", "error", "message"), BAD_DATA)
def test_bad_data_raises_or_is_flagged(device, name, data, error, message):
    logits = torch.tensor([[99.0, 0, 0]] * 2, device=device)
    data = torch.tensor(data, dtype=torch.int32 if name == "bitmask" else None, device=device)
    options = {"output_tokens": [2], "logprobs": 1, "return_scores": True, name: data}
    with pytest.raises(error, match=message):
        sampling.sample(logits, **options)
        sampling.check()
    found = sampling.sample(logits, **options, logprobs_mode="processed", return_valid=True)
    assert found.tokens.tolist() == [0, 0] and found.valid.tolist() == [True, False]
    assert found.top_tokens.tolist() == [[0], [-1]] and found.logprobs[0] == 0
    assert all(each[1].isnan().all() for each in (found.logprobs, found.top_logprobs, found.scores))


def test_a_mask_hides_a_bad_logit_from_the_draw_but_not_from_the_raw_report(device):
    logits = torch.tensor([[math.nan, 0, 0]], device=device)
    found = sampling.sample(logits, allowed_tokens=[2], logprobs=1)
    assert found.tokens.item() == 2 and found.top_tokens.item() == -1
    assert found.logprobs.isnan().all() and found.top_logprobs.isnan().all()
    _, valid = sampling.sample(logits, logit_bias={0: 1}, return_valid=True)
    assert not valid.item()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frequency_penalty": 1, "prompt_tokens": [1]}, ValueError, "needs output_tokens"),
        ({"repetition_penalty": 1.1}, ValueError, "needs prompt_tokens or output_tokens"),
        ({"repetition_penalty": 0, "output_tokens": []}, ValueError, "finite and above 0, got 0"),
        ({"presence_penalty": "1", "output_tokens": []}, TypeError, "presence_penalty must be a"),
        ({"output_tokens": torch.ones(2, 1)}, TypeError, "output_tokens must be torch.int32"),
        ({"output_tokens": torch.ones(3, 1).int()}, ValueError, "output_tokens must have shape"),
        ({"output_tokens": [[1], [2, 3]]}, TypeError, "each token in the list output_tokens"),
        ({"logit_bias": torch.ones(2, 40)}, TypeError, r"dict or \(tokens, values\)"),
        ({"logit_bias": ([1, 2], [0.5])}, ValueError, "logit_bias_values must have shape"),
        ({"bitmask": torch.ones(2, 1).int()}, ValueError, r"bitmask must have shape \[2, 2\]"),
        ({"logprobs": 1025}, ValueError, "logprobs must be from 0 to 1,024"),
        ({"logprobs": True}, TypeError, "how many top tokens"),
        ({"logprobs_mode": "cooked"}, ValueError, "logprobs_mode must be one of"),
        ({"order": "sglang"}, ValueError, "order must be one of"),
        ({"processor": abs}, TypeError, "logit_processor"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        sampling.sample(torch.zeros(2, 40), **options)


def test_compiled_and_exported(hardware):
    logits = torch.randn(3, 300)
    options = on(hardware, everything(logits) | {"logits": logits})

    class Step(torch.nn.Module):
        def forward(self, options):
            return sampling.sample(**options, top_k=9, seed=1, logprobs=2)[:4]

    torch.compiler.reset()
    backend = "inductor" if hardware.type == "cuda" else "aot_eager"
    compiled = torch.compile(Step(), fullgraph=True, backend=backend)
    for step in compiled, torch.export.export(Step(), (options,)).module():
        assert all(map(torch.equal, step(options), Step()(options)))


def test_the_fallback(plain_torch):
    for size, top_k in (45, 20), (1000, 0):
        test_every_option_at_once(plain_torch, size, top_k)
    test_lists_and_numbers_that_all_rows_share(plain_torch)
    test_frequencies(plain_torch, 2000, {"top_p": 0.8})
    test_min_p_comes_first_in_vllms_order(plain_torch, 0)
    test_the_top_tokens_of_ties_and_of_few(plain_torch)
    test_a_mask_hides_a_bad_logit_from_the_draw_but_not_from_the_raw_report(plain_torch)
    test_no_rows(plain_torch)
    for case in BAD_DATA:
        test_bad_data_raises_or_is_flagged(plain_torch, *case)
