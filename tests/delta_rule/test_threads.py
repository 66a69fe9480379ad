"""A fault belongs to the thread that caused it, and a state to the stream that computed it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import fused_recurrent_gated_delta_rule_update as update
from tests.delta_rule.oracle import assert_close, make_inputs, token_loop

CALLS = 100


def test_one_threads_bad_slots_neither_reach_nor_block_another(hardware):
    inputs = make_inputs(hardware, [1], heads=(1, 2))
    first = inputs.pop("initial_state")
    barrier = threading.Barrier(2, timeout=300)

    def decode(slot, pool):
        indices, errors = torch.tensor([slot], device=hardware), 0
        for _ in range(CALLS):
            barrier.wait()
            try:
                update(**inputs, state_pool=pool, state_indices=indices)
                delta_rule.check()
            except IndexError:
                errors += 1
        return errors

    pools = first.clone(), first.clone()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(decode, (0, 7), pools)) == [0, CALLS]
    repeated = {name: inputs[name].repeat_interleave(CALLS, 1) for name in (*"qkvg", "beta")}
    _, expected = token_loop(**inputs | repeated, initial_state=first)
    assert_close([pools[0]], [expected], torch.float32)
    assert torch.equal(pools[1], first)


@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_backward_does_not_raise_a_fault_of_forward_again(hardware):
    """On a GPU it runs in autograd's own thread, which serves every other."""
    inputs = make_inputs(hardware, [2, 3])
    v, offsets = inputs["v"].requires_grad_(), inputs["cu_seqlens"]

    def gradient():
        return torch.autograd.grad(delta_rule.chunk_gated_delta_rule(**inputs)[0].sum(), v)[0]

    expected = gradient()
    offsets[1] = 9
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 9"):
        gradient()
        delta_rule.check()
    offsets[1] = 2
    assert torch.equal(gradient(), expected)


@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_a_thread_whose_first_call_is_captured_in_a_graph(hardware):
    inputs = make_inputs(hardware, [1, 1])
    pool, graph = inputs.pop("initial_state"), torch.cuda.CUDAGraph()
    other = pool.clone()
    expected = update(**inputs, state_pool=other)

    def capture():
        with torch.cuda.graph(graph):
            return update(**inputs, state_pool=pool)

    with ThreadPoolExecutor(1) as thread:
        output = thread.submit(capture).result()
    graph.replay()
    assert torch.equal(output, expected) and torch.equal(pool, other)
