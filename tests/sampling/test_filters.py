"""The kept set, exactly, and the values that are written out."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgen import sampling
from kernelgen.sampling.calls import filter_rows
from tests.sampling.oracle import SHAPES, clear_of_rounding, filtered, logits_of, probabilities

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_same_rows(actual, expected):
    actual = actual.cpu()
    expected = torch.stack(expected).to(actual.dtype)
    assert torch.equal(actual > 0, expected > 0)
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual, expected, rtol=max(info.eps, 2e-5), atol=info.tiny * info.eps
    )


def check_top_k(logits, ks, device):
    top_k = torch.tensor(ks, device=device)
    ordered = logits.double().sort(descending=True).values
    cutoffs = [row[min(k or len(row), len(row)) - 1] for row, k in zip(ordered, ks, strict=True)]
    expected = logits.masked_fill(logits < torch.stack(cutoffs)[:, None], -math.inf)
    assert torch.equal(sampling.top_k_mask_logits(logits.to(device), top_k).cpu(), expected)


def check_top_p(probs, ps, device):
    ps = [clear_of_rounding(row, p) for row, p in zip(probs, ps, strict=True)]
    actual = sampling.top_p_renorm_probs(probs.to(device), torch.tensor(ps, device=device))
    assert_same_rows(actual, [filtered(row, top_p=p) for row, p in zip(probs, ps, strict=True)])


@pytest.mark.parametrize("shape", SHAPES)
def test_top_k_keeps_exactly_the_k_largest_and_their_ties(device, shape):
    ks = [1, 7, 200, 3000, 4500, 5002]
    check_top_k(torch.stack([logits_of(shape, 5003) for _ in ks]), ks, device)


@pytest.mark.parametrize("shape", SHAPES)
def test_top_p_keeps_exactly_the_head_of_the_row(device, shape):
    ps = [0.01, 0.5, 0.9, 0.99]
    check_top_p(torch.stack([logits_of(shape, 5003) for _ in ps]).softmax(1), ps, device)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_filter_kernel_applies_top_p_to_what_top_k_kept(device, shape):
    """No public function passes both, but the binding takes them."""
    ks = [2, 200, 4500]
    probs = torch.stack([logits_of(shape, 5003) for _ in ks]).softmax(1)
    rows = list(zip(probs, ks, strict=True))
    ps = [clear_of_rounding(filtered(row, top_k=k), 0.7) for row, k in rows]
    top_k, top_p = torch.tensor(ks, device=device), torch.tensor(ps, device=device)
    actual = filter_rows("probs", probs.to(device), top_k=top_k, top_p=top_p)
    assert_same_rows(actual, [filtered(row, k, p) for (row, k), p in zip(rows, ps, strict=True)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_renormalizing_keeps_the_type_and_the_ties(device, dtype):
    probs = (3 * torch.randn(8, 1001)).softmax(1).to(dtype)
    actual = sampling.top_k_renorm_probs(probs.to(device), 50)
    assert actual.dtype is dtype
    assert_same_rows(actual, [filtered(row, top_k=50) for row in probs])
    check_top_p(probs[:2], [0.5, 0.9], device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [32_000, 50_257, 151_936, 262_144, 600_011])
def test_real_vocabularies(hardware, size, dtype):
    logits = torch.stack([logits_of(shape, size) for shape in SHAPES]).to(dtype)
    for k in (1, 50, 1000, size // 2):
        check_top_k(logits, [k] * len(logits), hardware)
    if size < 200_000:  # beyond that, one token's share of a flat row is near fp32's rounding
        check_top_p(logits.float().softmax(1).to(dtype), [0.9] * len(logits), hardware)


def test_tiles_of_several_chunks(device, backend):
    if backend.name == "ascend":
        pytest.skip("its tiles have one size")
    logits = logits_of("flat", 300_007)[None]
    check_top_k(logits, [40], device)
    assert_same_rows(sampling.softmax(logits.to(device)), [*probabilities(logits)])


def test_a_row_whose_sample_misleads_the_search(device):
    """Every 16th run of four tokens is what the search looks at to guess a large k's cutoff."""
    logits = torch.randn(2, 512, 16, 4)
    logits[:, :, 0] += torch.tensor([9, -9])[:, None, None]
    check_top_k(logits.flatten(1), [5000, 6000], device)


def test_softmax_of_bad_and_empty_rows(device):
    rows = [[0, math.nan], [0, math.inf], [-math.inf] * 2, [1, 1], [1, 1]]
    temperatures = torch.tensor([1, 1, 1, -1, 1.0], device=device)
    actual = sampling.softmax(torch.tensor(rows, device=device), temperatures).nan_to_num(9)
    assert actual.tolist() == [[9, 9], [9, 9], [0, 0], [9, 9], [0.5, 0.5]]


def test_softmax_with_a_temperature_for_each_row(device):
    logits = torch.stack([logits_of(shape, 700) for shape in SHAPES]) + 100
    temperatures = torch.tensor([0.25, 1, 2, 0.5, 64])
    actual = sampling.softmax(logits.to(device), temperatures.to(device))
    assert_same_rows(actual, [*probabilities(logits, temperatures[:, None])])


def test_softmax_at_temperature_zero_shares_among_the_largest(device):
    logits = torch.tensor([[1.0, 3, -math.inf, 3]], device=device)
    assert sampling.softmax(logits, 0).tolist() == [[0, 0.5, 0, 0.5]]


@pytest.mark.parametrize(("top_p", "kept"), [(0, 1), (0.5, 1), (0.51, 2), (0.75, 2), (0.76, 4)])
def test_top_p_on_the_boundary(device, top_p, kept):
    probs = torch.tensor([[0.125, 0.5, 0.125, 0.25, 0]], device=device)
    assert sampling.top_p_renorm_probs(probs, top_p).count_nonzero() == kept


def test_extreme_logits_and_both_zeros(device):
    row = [3e38, -3e38, 0.0, -0.0, 1e-30, -1e-30, -math.inf]
    check_top_k(torch.tensor([row] * 8), [*range(7), 2**40], device)


def test_bad_rows_become_nan_and_empty_rows_stay_empty(device):
    probs = torch.tensor([[0.5, math.nan], [0.5, -1], [0, 0], [0.75, 0.25], [0.75, 0.25]])
    top_k = torch.tensor([1, 1, 1, -2, 1], device=device)
    actual = sampling.top_k_renorm_probs(probs.to(device), top_k).nan_to_num(9)
    assert actual.tolist() == [[9, 9], [9, 9], [0, 0], [9, 9], [1, 0]]


def test_renormalizing_gives_the_same_bits_every_time(hardware):
    rows, repeats = (8, 5) if hardware.type == "cpu" else (256, 100)
    probs = torch.randn(rows, 128_256, device=hardware).softmax(1)
    first = sampling.top_k_renorm_probs(probs, 500)
    assert all(torch.equal(sampling.top_k_renorm_probs(probs, 500), first) for _ in range(repeats))


@given(
    st.lists(st.floats(width=32, allow_nan=False, max_value=2.0**127), min_size=1, max_size=300),
    st.integers(0, 310),
)
def test_any_floats(hardware, row, k):
    check_top_k(torch.tensor([row]), [k], hardware)
