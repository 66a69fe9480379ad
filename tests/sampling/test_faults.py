"""Draws that cannot give a token, and the settings that turn top-k off."""

import math

import pytest
import torch

from kernelgen import sampling

LOGITS = torch.tensor([[-99.0, 0, -99]] * 3)
BAD_SETTINGS = [
    ("temperature", [1, math.nan, 1], ValueError),
    ("top_k", [1, -2, -1], ValueError),
    ("top_p", [1, 1.5, 1], ValueError),
    ("min_p", [1, -0.1, 1], ValueError),
    ("indices", [0, 3, 2], IndexError),
    ("indices", [0, -1, 2], IndexError),
]
BAD_ROWS = [
    ([0, math.nan, 0], "NaN or \\+inf in row 2"),
    ([0, 0, math.inf], "NaN or \\+inf in row 2"),
    ([-math.inf] * 3, "-inf throughout row 2"),
]


def with_last_row(row, device):
    return torch.cat([LOGITS[:2], torch.tensor([row])]).to(device)


def test_a_top_k_of_minus_one_keeps_every_token(device):
    logits = torch.randn(4, 300, device=device)
    probs, per_row = logits.softmax(1), torch.tensor([-1, 1, -1, 5], device=device)
    for function in (
        lambda k: sampling.sample(logits, top_k=k, top_p=0.9, seed=1),
        lambda k: sampling.top_k_sampling_from_probs(probs, k, seed=1),
        lambda k: sampling.top_k_renorm_probs(probs, k),
        lambda k: sampling.top_k_mask_logits(logits, k),
    ):
        assert torch.equal(function(-1), function(300))
        assert torch.equal(function(per_row), function(per_row % 301))


@pytest.mark.parametrize(("name", "values", "error"), BAD_SETTINGS)
def test_a_bad_setting_is_named_and_then_forgotten(device, name, values, error):
    logits = LOGITS.to(device)
    with pytest.raises(error, match=rf"^{name}\[1\] "):
        sampling.sample(logits, **{name: torch.tensor(values, device=device)})
        sampling.check()
    assert sampling.sample(logits).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS)
def test_a_bad_row_raises_if_it_is_drawn_from(device, row, message):
    logits, indices = with_last_row(row, device), torch.tensor([2, 1, 0], device=device)
    for temperature in 0, 1:
        with pytest.raises(ValueError, match=message):
            sampling.sample(logits, temperature=temperature, indices=indices)
            sampling.check()
    assert sampling.sample(logits, indices=indices[1:]).tolist() == [1, 1]


def test_flashinfers_functions_pass_over_a_bad_row_but_not_a_bad_setting(device):
    probs = torch.tensor([[0, 0], [math.nan, 1], [0, 1]], device=device)
    assert sampling.sampling_from_probs(probs).tolist() == [0, 0, 1]
    assert sampling.sampling_from_logits(probs.log()).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"top_p\[2\] must be from 0 to 1"):
        sampling.top_p_sampling_from_probs(probs, torch.tensor([1, 1, 90.0], device=device))
        sampling.check()
    with pytest.raises(IndexError, match=r"indices\[0\] is 7, but there are 3 rows"):
        sampling.aiter.top_p_sampling_from_probs(probs, torch.tensor([7], device=device), None, 1)
        sampling.check()


def test_check_nan_raises_once(hardware):
    with pytest.raises(ValueError, match="logits contains NaN"):
        sampling.sample(with_last_row([math.nan] * 3, hardware), check_nan=True)
    sampling.check()


def test_the_fallback_raises_the_same_errors(plain_torch):
    test_a_top_k_of_minus_one_keeps_every_token(plain_torch)
    test_flashinfers_functions_pass_over_a_bad_row_but_not_a_bad_setting(plain_torch)
    for case in BAD_SETTINGS:
        test_a_bad_setting_is_named_and_then_forgotten(plain_torch, *case)
    for case in BAD_ROWS:
        test_a_bad_row_raises_if_it_is_drawn_from(plain_torch, *case)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_draw(hardware, mode):
    """Only a GPU has graphs for Inductor to replay."""
    options = {"mode": mode} if hardware.type == "cuda" else {"backend": "aot_eager"}
    torch.compiler.reset()
    draw = torch.compile(sampling.sample, fullgraph=True, **options)
    for top_k in -1, torch.full((3,), -1, device=hardware):
        for _ in range(3):
            assert draw(LOGITS.to(hardware), top_k=top_k).tolist() == [1, 1, 1]
        with pytest.raises(ValueError, match="row 2"):
            draw(with_last_row([math.nan] * 3, hardware), top_k=top_k)
            sampling.check()


@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_a_replayed_draw(hardware):
    """A call that waited for the device could not be captured."""
    logits, top_k = LOGITS.to(hardware), torch.full((3,), -1, device=hardware)
    sampling.sample(logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sampling.sample(logits, top_k=top_k)
    for value in math.nan, math.inf:
        logits[2, 0] = value
        graph.replay()
        with pytest.raises(ValueError, match="row 2"):
            sampling.check()
    logits[2, 0] = -99
    graph.replay()
    assert tokens.tolist() == [1, 1, 1]
