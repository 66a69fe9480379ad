"""Which tokens are drawn, how often, and under which seeds."""

import math

import pytest
import torch

from kernelgen import sampling
from tests.sampling.oracle import (
    SHAPES,
    assert_drawn_from,
    chance_of,
    filtered,
    logits_of,
    probabilities,
)

SETTINGS = {
    "plain": {},
    "k": {"top_k": 6},
    "large-k": {"top_k": 4000},
    "p": {"top_p": 0.8},
    "small-p": {"top_p": 0.05},
    "min-p": {"min_p": 0.1},
    "k-p": {"top_k": 300, "top_p": 0.7},
    "all": {"top_k": 3500, "top_p": 0.9, "min_p": 0.02},
}


def repeats(count, device):
    return torch.zeros(count, dtype=torch.int32, device=device)


def check_frequencies(logits, settings, count, device, temperature=0.8):
    indices = repeats(count, device)
    tokens = sampling.sample(
        logits[None].to(device), temperature=temperature, indices=indices, **settings
    )
    assert_drawn_from(tokens, filtered(probabilities(logits, temperature), **settings))


@pytest.mark.parametrize("settings", SETTINGS)
def test_frequencies(device, draws, settings):
    check_frequencies(logits_of("flat", 4501), SETTINGS[settings], min(draws, 4000), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_frequencies_on_every_shape_of_row(hardware, shape, dtype):
    size, count = (4501, 2000) if hardware.type == "cpu" else (50_257, 100_000)
    for settings in SETTINGS.values():
        check_frequencies(logits_of(shape, size).to(dtype), settings, count, hardware)


@pytest.mark.parametrize("settings", [{}, {"top_k": 8}, {"top_p": 0.9}])
def test_a_bias_of_three_percent_would_be_noticed(hardware, settings):
    logits = torch.full((400,), -math.inf).index_put([torch.arange(10) * 37], torch.arange(10) / 9)
    expected = filtered(probabilities(logits), **settings)
    biased = logits.index_add(0, logits.argmax()[None], torch.tensor([math.log(1.03)]))
    indices = repeats(600_000, hardware)
    for row, is_fair in ((logits, True), (biased, False)):
        tokens = sampling.sample(row[None].to(hardware), indices=indices, **settings)
        assert (chance_of(tokens, expected) > 1e-4) == is_fair


@pytest.mark.parametrize("copies", [1, 2000], ids=["listed", "whole-row"])
@pytest.mark.parametrize(("order", "levels"), [("top_k_first", {0}), (" Joint", {0, 1})])
def test_filter_orders(device, copies, order, levels):
    probs = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=device).repeat(1, copies) / copies
    arguments = (2 * copies, 0.5, repeats(16, device), order)
    from_probs = sampling.top_k_top_p_sampling_from_probs(probs, *arguments)
    from_logits = sampling.top_k_top_p_sampling_from_logits(probs.log(), *arguments)
    assert set((from_probs % 4).tolist()) == set((from_logits % 4).tolist()) == levels


@pytest.mark.parametrize(
    ("function", "threshold", "kept"),
    [
        (sampling.sampling_from_probs, (), {0, 1, 2, 4}),
        (sampling.top_k_sampling_from_probs, (2,), {0, 1, 4}),
        (sampling.top_p_sampling_from_probs, (0.5,), {0, 1, 4}),
        (sampling.top_p_sampling_from_probs, (0.3125,), {1}),
        (sampling.top_p_sampling_from_probs, (0,), {1}),
        (sampling.min_p_sampling_from_probs, (0.7,), {0, 1, 4}),
        (sampling.min_p_sampling_from_probs, (1,), {1}),
    ],
)
def test_each_function_draws_its_whole_set_with_ties(device, function, threshold, kept):
    probs = torch.tensor([[0.25, 0.3125, 0.1875, 0, 0.25]], device=device)
    assert set(function(probs, *threshold, repeats(32, device)).tolist()) == kept


def test_each_row_has_its_own_settings(device):
    logits = torch.tensor([1.0, 1.2, 1.1, 0.9], device=device).expand(5, 4)
    settings = {
        "temperature": [0, 1, 1, 1, 100],
        "top_k": [0, 2, 0, 0, 0],
        "top_p": [1, 1, 0.7, 1, 1],
        "min_p": [0, 0, 0, 0.85, 0.9],
    }
    tensors = {name: torch.tensor(values, device=device) for name, values in settings.items()}
    indices = torch.arange(5, device=device).flip(0).repeat(24)
    tokens = sampling.sample(logits, indices=indices, **tensors)
    assert tokens.dtype is torch.int64
    drawn = [set(tokens[indices == row].tolist()) for row in range(5)]
    assert drawn == [{1}, {1, 2}, {0, 1, 2}, {1, 2}, {0, 1, 2, 3}]


def test_temperature_zero_takes_the_first_largest(device):
    logits = torch.stack([logits_of(shape, 4501) for shape in SHAPES]).bfloat16()
    logits[0, [4400, 2700, 2701]] = 9
    tokens = sampling.sample(logits.to(device), temperature=0, top_k=5, top_p=0.5, min_p=0.1)
    assert tokens.dtype is torch.int32
    assert tokens.tolist() == logits.argmax(1).tolist()


def test_a_k_beyond_the_vocabulary_is_no_filter(device):
    probs = torch.eye(700, device=device)[[699, 0, 300]]
    assert sampling.top_k_top_p_sampling_from_probs(probs, 2**30, 1).tolist() == [699, 0, 300]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("settings", [{"top_k": 20, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_a_seeded_request_ignores_its_place_and_layout(device, dtype, settings):
    row = logits_of("flat", 1001).to(device, dtype)
    seeds = torch.arange(8, device=device)
    alone = [
        int(sampling.sample(row[None], seed=seed, offset=5, **settings))
        for seed in (0, 1, seeds[2:3], 3, 4, 5, 6, 7)
    ]
    assert len(set(alone)) > 3
    expanded = row.expand(8, -1)
    for logits in (expanded, expanded.contiguous(), expanded.T.contiguous().T):
        tokens = sampling.sample(logits, seed=seeds.flip(0), offset=5, **settings)
        assert tokens.flip(0).tolist() == alone


def test_each_row_follows_its_own_seed_and_offset(device):
    logits = torch.zeros(2, 2000, device=device)

    def draw(seeds, offsets):
        seed = torch.tensor(seeds, dtype=torch.uint64, device=device)
        offset = torch.tensor(offsets, dtype=torch.int32, device=device)
        return sampling.sampling_from_logits(logits, seed=seed, offset=offset).tolist()

    first, second = draw([1, 2], [0, 0])
    for changed in (draw([1, 3], [0, 0]), draw([1, 2], [0, 1]), draw([1, 2**63 + 2], [0])):
        assert changed[0] == first and changed[1] != second
    assert len(set(draw([1], [0]))) == 2


@pytest.mark.parametrize("own_generator", [False, True])
def test_calls_differ_and_reseeding_repeats_them(hardware, own_generator):
    probs = torch.full((1, 10), 0.1, device=hardware)
    generator = torch.Generator(hardware) if own_generator else None

    def series():
        (generator or torch).manual_seed(2**64 - 3)
        calls = (sampling.sampling_from_probs(probs, generator=generator) for _ in range(200))
        return torch.cat(list(calls))

    tokens = series()
    assert_drawn_from(tokens, filtered(probs[0]))
    assert torch.equal(series(), tokens)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -0.5])
def test_a_bad_row_is_flagged_and_leaves_the_others_alone(device, bad):
    probs = torch.eye(600)[[7, 7, 7, 7, 599]]
    probs[0], probs[1], probs[2, 300] = bad, 0, bad
    for function in (sampling.top_k_sampling_from_probs, sampling.top_p_sampling_from_probs):
        threshold = 3 if function is sampling.top_k_sampling_from_probs else 0.9
        tokens, valid = function(probs.to(device), threshold, return_valid=True)
        assert tokens.tolist() == [0, 0, 0, 7, 599]
        assert valid.tolist() == [False, False, False, True, True]
    tokens, valid = sampling.sample(probs.log().to(device), return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([0, 0, 0, 7, 599], [False] * 3 + [True] * 2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [math.nan, -1, math.inf, 1]),
        ("top_k", [-2, -(2**32), -(2**63), 2**32]),
        ("top_p", [math.nan, -0.1, 1.5, 1]),
        ("min_p", [math.nan, -0.1, 1.5, 1]),
        ("indices", [-1, 4, 2**40, 3]),
    ],
)
def test_a_bad_setting_flags_its_draw(device, name, values):
    logits = torch.tensor([[-99.0, 0]], device=device).expand(4, 2)
    setting = {name: torch.tensor(values, device=device)}
    tokens, valid = sampling.sample(logits, return_valid=True, **setting)
    assert (tokens.tolist(), valid.tolist()) == ([0, 0, 0, 1], [False, False, False, True])


def test_empty_batches(device):
    nothing = torch.empty(0, 9, device=device)
    assert sampling.sample(nothing, top_k=2).shape == (0,)
    assert sampling.softmax(nothing).shape == (0, 9)
    _, valid = sampling.sample(nothing, indices=repeats(2, device), return_valid=True)
    assert not valid.any()


def test_aiter_filters_jointly_and_prefers_tensors(device):
    probs = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=device).half()
    indices, two = repeats(16, device), torch.tensor([2], device=device)
    both = sampling.aiter.top_k_top_p_sampling_from_probs(probs, indices, two, 1, None, 0.5)
    top_p = sampling.aiter.top_p_sampling_from_probs(probs, indices.long(), two / 4, 0.1)
    assert both.dtype is top_p.dtype is torch.int32
    assert set(both.tolist()) == set(top_p.tolist()) == {0, 1}
    renormalized = sampling.aiter.top_k_renorm_probs(probs, None, 2).cpu()
    torch.testing.assert_close(renormalized[0], filtered(probs[0], top_k=2).float())


def test_a_logit_of_zero_is_drawn_though_torch_flushes_subnormals(request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush them")
    check_frequencies(torch.tensor([1.0, 0, 0, 0]), {"top_p": 0.9}, 2000, torch.device("cpu"))
    assert torch.tensor(2.0**-126) / 2 == 0, "the setting must be left as it was"
