"""The Hopper kernels in the host emulator: their results, and each of their synchronising calls."""

import ctypes
import re
from functools import cache, partial

import pytest
import torch

from kernelgen.delta_rule import chunk_gated_delta_rule, chunk_gated_delta_rule_fwd_h
from kernelgen.genscript.dtypes import BF16
from kernelgen.genscript.operators.delta_rule import Backward, Chunked, StatePass
from kernelgen.runtime.loader import load
from tests.delta_rule import test_backward, test_forward, test_padding, test_state_pass
from tests.delta_rule.oracle import (
    assert_close,
    assert_follows_the_rule,
    make_inputs,
    slice_from_nan,
    token_loop,
)
from tests.delta_rule.simulation import emulated_hopper
from tests.hip.emulation import ORDERS

KIND = test_forward.BF16
SYNCHRONISING = re.compile(r"\b(wait_\w+|signal_\w+|publish_\w+|\w+_batch|group_sync)[<(]")


@pytest.fixture(scope="module")
def hopper():
    with emulated_hopper() as device:
        yield device


@pytest.fixture(params=[Chunked, StatePass, Backward])
def form(request):
    return request.param


@pytest.fixture
def library(hopper, form):
    return load(form(BF16, *KIND["sizes"]), hopper).library


@pytest.fixture
def emulator(hopper, library):
    emulator = ctypes.CDLL(library.path(hopper))
    yield emulator
    emulator.emulator_set_order(0, 0)
    emulator.emulator_delete_barrier(0)
    emulator.set_processors(4)


@cache
def reusing_every_stage(device, form, heads):
    """A call, and its results once they are checked. More heads get two scanning groups a block."""
    if form is StatePass:
        inputs, expected = test_state_pass.make_case(device, [5 * 64 + 21], heads=(1, 1), **KIND)
        call = partial(chunk_gated_delta_rule_fwd_h, **inputs)
        assert_close(call(), expected, torch.bfloat16)
        return call, call()
    inputs = make_inputs(device, [7 * 32 + 21], heads=(1, heads), **KIND)
    call = partial(chunk_gated_delta_rule, **inputs, output_final_state=True)
    assert_follows_the_rule(chunk_gated_delta_rule, inputs)
    if form is Backward:
        test_backward.assert_gradients_match(chunk_gated_delta_rule, inputs)
        results, leaves = call(), [inputs[name] for name in ("q", "k", "v", "g", "beta")]
        call = partial(torch.autograd.grad, results, leaves, results, retain_graph=True)
    return call, call()


def repeats(call, expected):
    return all(map(torch.equal, call(), expected))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("form", "heads"), [(Chunked, 1), (Chunked, 3), (StatePass, 1), (Backward, 1), (Backward, 2)]
)
def test_any_order_of_threads(hopper, form, emulator, order, heads):
    case = reusing_every_stage(hopper, form, heads)
    emulator.emulator_set_order(ORDERS.index(order), 0)
    assert repeats(*case)


def test_deleting_any_synchronising_call_is_noticed(hopper, form, library, emulator):
    case = reusing_every_stage(hopper, form, 1)

    def passes(order):
        emulator.emulator_set_order(order, 0)
        try:
            return repeats(*case)
        except RuntimeError:  # a deadlock
            return False

    lines = enumerate(library.source.read_text().splitlines(), start=1)
    calls = {number: line.strip() for number, line in lines if SYNCHRONISING.search(line)}
    assert len(calls) > 12
    for number, call in calls.items():
        emulator.emulator_delete_barrier(number)
        assert not all(map(passes, range(len(ORDERS)))), f"line {number} is untested: {call}"
    emulator.emulator_delete_barrier(0)
    assert passes(0)


@pytest.mark.parametrize(
    "test",
    [
        test_forward.test_packed_sequences_with_grouped_heads,
        test_forward.test_gate_and_beta_computed_in_the_kernel,
        test_forward.test_gate_inputs_at_the_ends_of_fp32,
        test_forward.test_without_anything_optional,
    ],
)
def test_options(hopper, test):
    test(hopper, chunk_gated_delta_rule, KIND)


def test_gradients_of_extreme_gates(hopper):
    test_backward.test_gate_inputs_at_the_ends_of_fp32(hopper, **KIND)


@pytest.mark.usefixtures("results_start_as_nan")
def test_padding_gets_zeros(hopper):
    for is_empty in False, True:
        test_padding.test_outputs(hopper, chunk_gated_delta_rule, KIND, is_empty)
    test_padding.test_gradients(hopper, KIND)
    test_padding.test_the_state_pass(hopper, KIND)


@pytest.mark.usefixtures("results_start_as_nan")
@pytest.mark.parametrize("form", [Chunked])
def test_padding_after_a_sequence_that_is_cut(hopper, emulator):
    inputs = make_inputs(hopper, [5, 1600], heads=(1, 1), **KIND)
    emulator.set_processors(24)
    output, state = chunk_gated_delta_rule(
        **test_padding.padded(inputs, 500), output_final_state=True
    )
    assert_close((output[:, :-500], state), token_loop(**inputs), torch.bfloat16)
    assert not output[:, -500:].any()
    emulator.set_processors(1)
    assert not torch.equal(chunk_gated_delta_rule(**inputs)[0], output[:, :-500]), "nothing was cut"


def test_fp16_with_values_first(hopper):
    test_forward.test_a_batch_in_fp16_with_values_first(hopper, chunk_gated_delta_rule)


@pytest.mark.parametrize("layout", ["aligned", "misaligned", "time_fastest"])
def test_strides(hopper, layout):
    test_forward.test_strided_inputs_among_nans(hopper, chunk_gated_delta_rule, KIND, layout)


@pytest.mark.parametrize("gate", [-27.6, -torch.inf])
def test_gates_that_erase_the_state(hopper, gate):
    test_forward.test_gates_that_erase_the_state(hopper, KIND, gate)


@pytest.mark.parametrize("beta", [0.1, 0.9])
def test_one_key_repeated(hopper, beta):
    test_forward.test_one_key_repeated(hopper, KIND, beta)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_inputs_beyond_the_range_of_fp16(hopper, size):
    inputs = make_inputs(hopper, [40], heads=(1, 1), **KIND)
    inputs |= {name: inputs[name] * size for name in ("q", "v", "initial_state")}
    inputs |= {"k": inputs["k"] / 1e5, "use_qk_l2norm_in_kernel": False}
    assert_follows_the_rule(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("form", [Chunked])
@pytest.mark.parametrize("lengths", [[5, 1500, 0, 40], [1900, 1900]], ids=["packed", "batch"])
def test_long_sequences_are_cut_into_pieces(hopper, emulator, lengths):
    inputs = make_inputs(hopper, lengths, heads=(1, 1), **KIND)
    inputs |= {"g": inputs["g"] / 100, "beta": inputs["beta"] / 20}  # so that the cuts matter
    emulator.set_processors(24)
    found = chunk_gated_delta_rule(**inputs, output_final_state=True)
    assert_close(found, token_loop(**inputs), torch.bfloat16)
    emulator.set_processors(1)
    assert not torch.equal(chunk_gated_delta_rule(**inputs)[0], found[0]), "nothing was cut"


def test_head_sizes_that_fill_no_whole_tile(hopper):
    kind = {"dtype": torch.bfloat16, "sizes": (200, 72), "heads": (1, 1)}
    assert_follows_the_rule(chunk_gated_delta_rule, make_inputs(hopper, [150, 3], **kind))
    inputs = make_inputs(hopper, [3, 0, 150, 32], **kind)
    test_backward.assert_gradients_match(chunk_gated_delta_rule, inputs)
    arguments, (h, v_new, state) = test_state_pass.make_case(hopper, [200, 0, 3], **kind)
    arguments |= {"initial_state": arguments["initial_state"].mT, "state_v_first": True}
    found = chunk_gated_delta_rule_fwd_h(**arguments)
    assert_close(found, (h.mT, v_new, state.mT), torch.bfloat16)


@pytest.mark.parametrize("count", [40, 260])
def test_the_state_pass_over_many_misaligned_sequences(hopper, count):
    lengths = [65] + [0] * count + [70]
    arguments, expected = test_state_pass.make_case(hopper, lengths, heads=(1, 1), **KIND)
    arguments["u"] = slice_from_nan(arguments["u"], 1)
    assert_close(chunk_gated_delta_rule_fwd_h(**arguments), expected, torch.bfloat16)


def test_gradients_of_a_batch_of_keys_that_are_not_normalized(hopper):
    inputs = make_inputs(hopper, [70, 70], heads=(1, 2), **KIND)
    lengths = torch.rand_like(inputs["k"][..., :1]) * (torch.arange(70) % 9 > 0)[:, None, None]
    inputs |= {"k": inputs["k"] * lengths / 8, "use_qk_l2norm_in_kernel": False}
    inputs["beta"][:, ::7] = 0
    inputs["g"][:, 40:45] = -27.6
    test_backward.assert_gradients_match(chunk_gated_delta_rule, inputs, keep_state=False)
