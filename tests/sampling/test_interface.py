"""Errors, torch.compile, graph replay and the fallback."""

import math
import os
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch

from kernelgen import sampling
from kernelgen.runtime import loader
from kernelgen.runtime.devices import RUNTIMES
from tests.sampling import test_draws, test_filters
from tests.sampling.oracle import SHAPES, assert_drawn_from, filtered, logits_of, probabilities
from tests.simulation import forget_chosen_kernels, standing_in

LOGITS = torch.zeros(3, 5)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("top_p", 1.5, ValueError),
        ("top_p", math.nan, ValueError),
        ("top_p", "0.9", TypeError),
        ("top_p", torch.ones(2), ValueError),
        ("top_p", torch.ones(3, device="meta"), ValueError),
        ("top_p", np.ones(3), TypeError),
        ("min_p", -0.1, ValueError),
        ("top_k", -2, ValueError),
        ("top_k", 2.5, TypeError),
        ("top_k", torch.ones(3), TypeError),
        ("top_k", np.ones(3, int), TypeError),
        ("temperature", -1, ValueError),
        ("temperature", math.inf, ValueError),
        ("temperature", torch.ones(3, 1), ValueError),
        ("indices", torch.zeros(2, 2, dtype=torch.int32), ValueError),
        ("indices", torch.zeros(2), TypeError),
        ("indices", [0, 1], TypeError),
        ("generator", 7, TypeError),
        ("seed", np.arange(3), TypeError),
        ("seed", torch.arange(2), ValueError),
        ("seed", torch.ones(3), TypeError),
        ("seed", 2**64, ValueError),
        ("offset", 3, ValueError),
        ("logits", torch.zeros(5), ValueError),
        ("logits", torch.zeros(3, 0), ValueError),
        ("logits", torch.zeros(1, 1).expand(1, 2**31), ValueError),
        ("logits", torch.zeros(1, 1).expand(2**30 + 1, 1), ValueError),
        ("logits", torch.zeros(1, 1).double().expand(2**20, 2**19), ValueError),
        ("indices", torch.zeros(1).long().expand(2**30 + 1), ValueError),
        ("logits", LOGITS.long(), TypeError),
        ("logits", LOGITS.numpy(), TypeError),
    ],
)
@pytest.mark.parametrize("fallback", [False, True])
def test_errors_name_the_argument(request, name, value, error, fallback):
    if fallback:
        request.getfixturevalue("plain_torch")
    sampling.sample(LOGITS)  # so that the bound kernel has to find the mistake
    with pytest.raises(error, match=f"^{name} "):
        sampling.sample(**{"logits": LOGITS, name: value})


def test_unknown_order_and_check_nan():
    with pytest.raises(ValueError, match="filter_apply_order"):
        sampling.top_k_top_p_sampling_from_probs(LOGITS, 1, 1, filter_apply_order="top_p_first")
    with pytest.raises(ValueError, match="probs contains NaN"):
        sampling.sampling_from_probs(LOGITS / 0, check_nan=True)


def test_numbers_and_tensors_of_other_types():
    logits = torch.randn(3, 9, dtype=torch.float64, requires_grad=True)
    for settings in (
        {"top_k": np.int64(1), "seed": np.int32(1)},
        {"top_p": np.float32(0), "seed": torch.tensor(1)},
        {"top_k": torch.tensor(1), "min_p": torch.zeros(6, dtype=torch.float16)[::2]},
    ):
        assert sampling.sample(logits, **settings).tolist() == logits.argmax(1).tolist()
    assert sampling.top_k_mask_logits(logits, 2).dtype is torch.float64


@pytest.mark.parametrize(("compiler", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiled_programs_keep_drawing(hardware, compiler, dynamic):
    def step(logits, top_k):
        tokens, valid = sampling.sample(logits, top_k=top_k, top_p=0.99, return_valid=True)
        masked = sampling.top_k_mask_logits(logits, top_k)
        return tokens, sampling.sampling_from_logits(masked), valid

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=compiler)
    logits = (torch.arange(10.0, device=hardware) / 10).repeat(2, 1)
    top_k = torch.full((2,), 4, device=hardware)
    fused, masked, valid = zip(*(compiled(logits, top_k) for _ in range(100)), strict=True)
    assert torch.cat(valid).all()
    assert_drawn_from(torch.cat(fused + masked), filtered(probabilities(logits[0]), top_k=4))


def test_graph_replays_keep_drawing_and_reseeding_repeats_them(hardware):
    if hardware.type != "cuda":
        pytest.skip("graphs need a GPU")
    probs = torch.full((1, 10), 0.1, device=hardware)
    offset = torch.zeros(1, dtype=torch.int64, device=hardware)
    sampling.sampling_from_probs(probs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        unseeded = sampling.top_p_sampling_from_probs(probs, 0.9)
        seeded = sampling.sampling_from_probs(probs, seed=1, offset=offset.add_(1))

    def series():
        torch.manual_seed(7)
        offset.zero_()
        return torch.stack([graph.replay() or torch.cat([unseeded, seeded]) for _ in range(200)])

    tokens = series()
    for column in tokens.T:
        assert_drawn_from(column, filtered(probs[0]))
    assert torch.equal(series(), tokens)


def test_an_unsupported_rocm_warns_once_and_uses_torch():
    logits = logits_of("peaked", 100)
    loader.load_for.cache_clear()
    with (
        patch.dict(os.environ, KERNELGEN_ROCM_VERSION="5.7"),
        standing_in(RUNTIMES["hip"]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        tokens = sampling.sample(logits.expand(5000, -1), top_k=20, top_p=0.95)
        sampling.softmax(logits[None].half())
    (warning,) = caught
    assert "plain torch" in str(warning.message) and "ROCm 5.7" in str(warning.message)
    assert warning.filename == __file__
    assert_drawn_from(tokens, filtered(probabilities(logits), top_k=20, top_p=0.95))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_fallback_keeps_the_same_sets(plain_torch, shape):
    test_filters.test_top_k_keeps_exactly_the_k_largest_and_their_ties(plain_torch, shape)
    test_filters.test_top_p_keeps_exactly_the_head_of_the_row(plain_torch, shape)
    test_filters.test_the_filter_kernel_applies_top_p_to_what_top_k_kept(plain_torch, shape)
    settings = {"top_k": 100, "top_p": 0.9, "min_p": 0.01}
    test_draws.check_frequencies(logits_of(shape, 300), settings, 3000, plain_torch)


def test_the_fallback_keeps_the_same_promises(plain_torch):
    test_filters.test_softmax_with_a_temperature_for_each_row(plain_torch)
    test_filters.test_bad_rows_become_nan_and_empty_rows_stay_empty(plain_torch)
    test_draws.test_filter_orders(plain_torch, 1, "joint", {0, 1})
    test_draws.test_each_row_has_its_own_settings(plain_torch)
    test_draws.test_temperature_zero_takes_the_first_largest(plain_torch)
    test_draws.test_a_seeded_request_ignores_its_place_and_layout(plain_torch, torch.half, {})
    test_draws.test_each_row_follows_its_own_seed_and_offset(plain_torch)
    test_draws.test_a_bad_row_is_flagged_and_leaves_the_others_alone(plain_torch, math.nan)
    test_draws.test_a_bad_setting_flags_its_draw(plain_torch, "indices", [-1, 4, 2**40, 3])
    test_draws.test_a_bad_setting_flags_its_draw(plain_torch, "min_p", [math.nan, -1, 2, 1])
    test_draws.test_empty_batches(plain_torch)


def test_the_fallback_ignores_torchs_default_type(plain_torch, request):
    logits = logits_of("flat", 50)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float16)
    tokens = sampling.sample(logits.expand(2000, -1))
    assert_drawn_from(tokens, filtered(probabilities(logits)))


@pytest.mark.parametrize("target", ["avx2", "generic"])
def test_narrower_instruction_sets(target):
    runtime = RUNTIMES["cpu"]
    chosen = [each for each in runtime.targets(LOGITS.device) if each.name == target]
    if not chosen:
        pytest.skip(f"this CPU lacks {target}")
    forget_chosen_kernels()
    with patch.object(runtime, "targets", return_value=chosen):
        test_filters.test_top_k_keeps_exactly_the_k_largest_and_their_ties(LOGITS.device, "flat")
        test_filters.test_softmax_with_a_temperature_for_each_row(LOGITS.device)
        test_draws.check_frequencies(logits_of("flat", 999), {"top_p": 0.8}, 3000, LOGITS.device)
    forget_chosen_kernels()
