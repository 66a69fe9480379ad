"""The Hopper kernel in the host emulator: its results, and each of its synchronising calls."""

import ctypes
import re

import pytest
import torch

from kernelgen.delta_rule import chunk_gated_delta_rule
from kernelgen.genscript.dtypes import BF16
from kernelgen.genscript.operators.delta_rule import Chunked
from kernelgen.runtime.loader import load
from tests.delta_rule import test_forward
from tests.delta_rule.oracle import assert_follows_the_rule, make_inputs
from tests.delta_rule.simulation import emulated_hopper
from tests.hip.emulation import ORDERS

KIND = test_forward.BF16
SYNCHRONISING = re.compile(r"\b(wait_\w+|signal_\w+|publish_\w+|\w+_batch|group_sync)[<(]")


@pytest.fixture(scope="module")
def hopper():
    with emulated_hopper() as device:
        yield device


@pytest.fixture
def library(hopper):
    return load(Chunked(BF16, *KIND["sizes"]), hopper).library


@pytest.fixture
def emulator(hopper, library):
    emulator = ctypes.CDLL(library.path(hopper))
    yield emulator
    emulator.emulator_set_order(0, 0)
    emulator.emulator_delete_barrier(0)


def reuse_every_stage(device, heads=1):
    """Up to two heads get one scanning group a block, and more get two."""
    inputs = make_inputs(device, [9 * 32 + 21], heads=(1, heads), **KIND)
    assert_follows_the_rule(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("heads", [1, 3])
def test_any_order_of_threads(hopper, emulator, order, heads):
    emulator.emulator_set_order(ORDERS.index(order), 0)
    reuse_every_stage(hopper, heads)


def test_deleting_any_synchronising_call_is_noticed(hopper, library, emulator):
    def passes(order):
        emulator.emulator_set_order(order, 0)
        try:
            reuse_every_stage(hopper)
        except (AssertionError, RuntimeError):  # the latter is a deadlock
            return False
        return True

    lines = enumerate(library.source.read_text().splitlines(), start=1)
    calls = {number: line.strip() for number, line in lines if SYNCHRONISING.search(line)}
    assert len(calls) > 15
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
        test_forward.test_without_anything_optional,
    ],
)
def test_options(hopper, test):
    test(hopper, chunk_gated_delta_rule, KIND)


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
