import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import fused_recurrent_gated_delta_rule as recurrent
from kernelgen.delta_rule import fused_recurrent_gated_delta_rule_update as update
from tests.delta_rule.oracle import assert_close, make_inputs, slice_from_nan, token_loop


def step_inputs(device, lengths):
    inputs = make_inputs(device, lengths, heads=(1, 2))
    return inputs, inputs.pop("initial_state")


def test_padding_changes_nothing_and_gives_zeros(device):
    inputs, pool = step_inputs(device, [1, 1])
    before = pool.clone()
    expected, states = token_loop(**inputs, initial_state=before)
    inputs["v"][1] = torch.nan
    output = update(**inputs, state_pool=pool, state_indices=torch.tensor([0, -1], device=device))
    assert_close((output[0], pool[0]), (expected[0], states[0]), torch.float32)
    assert torch.equal(pool[1], before[1])
    assert not output[1].any()


@pytest.mark.parametrize("margin", [1, 4])
def test_draft_tokens_in_a_pool_with_gaps(device, margin):
    inputs, states = step_inputs(device, [3, 1])
    pool = slice_from_nan(torch.cat([states[1:], states, states[:1]]), margin)
    before, indices = pool.clone(), torch.tensor([3, 0], dtype=torch.int32, device=device)
    output = update(**inputs, state_pool=pool, state_indices=indices)
    assert_close((output, pool[[3, 0]]), token_loop(**inputs, initial_state=states), torch.float32)
    assert torch.equal(pool[1:3], before[1:3])


def test_without_indices_each_sequence_has_its_own_slot(device):
    inputs, pool = step_inputs(device, [1, 1])
    expected = token_loop(**inputs, initial_state=pool.clone())
    assert_close((update(**inputs, state_pool=pool), pool), expected, torch.float32)
    with pytest.raises(ValueError, match="state_pool has 1 slots for 2 sequences"):
        update(**inputs, state_pool=pool[:1])


@pytest.mark.parametrize("in_place", [False, True])
def test_each_step_of_a_decoding_loop_reads_its_own_tensors(device, in_place):
    """The kernel is bound by the first call, and the last has another layout."""
    steps = [step_inputs(device, [1, 1])[0] for _ in range(4)]
    steps[3]["v"] = slice_from_nan(steps[3]["v"], 1)
    state = step_inputs(device, [1, 1])[1]
    for step in steps:
        expected = token_loop(**step, initial_state=state)
        if in_place:
            output = update(**step, state_pool=state)
        else:
            output, state = recurrent(**step, initial_state=state, output_final_state=True)
        assert_close((output, state), expected, torch.float32)


def test_a_sequence_decodes_to_the_same_bits_in_a_large_batch(device, backend):
    """On a GPU, that takes wider stripes."""
    if backend.name == "ascend":
        pytest.skip("its stripes have one width")
    inputs = make_inputs(device, [2] * 104, heads=(1, 4))
    first = {name: x[:1] if torch.is_tensor(x) else x for name, x in inputs.items()}
    together, alone = (recurrent(**each, output_final_state=True) for each in (inputs, first))
    assert_close(together, token_loop(**inputs), torch.float32)
    assert all(torch.equal(a[:1], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("index", [2, -2, 2**40])
def test_a_bad_index_touches_no_state(device, index):
    inputs, pool = step_inputs(device, [1, 1])
    before = pool.clone()
    with pytest.raises(IndexError, match=rf"state_indices\[1\] is {index}, .* has 2 slots"):
        update(**inputs, state_pool=pool, state_indices=torch.tensor([-1, index], device=device))
        delta_rule.check()
    assert torch.equal(pool, before)


def test_two_sequences_cannot_share_a_slot_but_can_both_be_padding(device):
    inputs, pool = step_inputs(device, [1] * 4)
    update(**inputs, state_pool=pool, state_indices=torch.tensor([-1, 2, -1, 0], device=device))
    with pytest.raises(ValueError, match=r"state_indices\[3\] is 2, and so is an earlier one"):
        update(**inputs, state_pool=pool, state_indices=torch.tensor([1, 2, -1, 2], device=device))
        delta_rule.check()


@pytest.mark.parametrize("slot", [0, 69_999])
def test_a_repeat_is_found_far_apart_in_a_large_pool(hardware, slot):
    inputs = make_inputs(hardware, [1] * 3000, sizes=(8, 8), heads=(1, 1))
    del inputs["initial_state"]
    pool, indices = torch.zeros(70_000, 1, 8, 8, device=hardware), 1 + 23 * torch.randperm(3000)
    update(**inputs, state_pool=pool, state_indices=indices.to(hardware))
    indices[1500] = indices[2999] = slot
    with pytest.raises(ValueError, match=rf"state_indices\[2999\] is {slot},"):
        update(**inputs, state_pool=pool, state_indices=indices.to(hardware))
        delta_rule.check()


@pytest.mark.parametrize(
    "bad",
    [{"state_indices": [0, 9, 2]}, {"state_indices": [0, 2, 2]}, {"cu_seqlens": [0, 2, 1, 3]}],
    ids=["slot", "repeat", "offset"],
)
def test_on_a_cpu_a_call_that_fails_updates_no_other_sequence(bad):
    inputs, pool = step_inputs("cpu", [1, 1, 1])
    before = pool.clone()
    inputs |= {name: torch.tensor(values) for name, values in bad.items()}
    with pytest.raises((IndexError, ValueError), match=next(iter(bad))):
        update(**inputs, state_pool=pool)
    assert torch.equal(pool, before)


def test_backward_notices_that_its_initial_state_was_updated():
    inputs, pool = step_inputs("cpu", [1])
    output, _ = recurrent(
        **inputs | {"q": inputs["q"].clone().requires_grad_()}, initial_state=pool
    )
    update(**inputs, state_pool=pool)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@torch.inference_mode()
def test_a_pool_made_for_inference():
    inputs, pool = step_inputs("cpu", [1])
    expected = token_loop(**inputs, initial_state=pool.clone())
    assert_close((update(**inputs, state_pool=pool), pool), expected, torch.float32)


def test_a_pool_whose_slots_share_memory_is_refused():
    inputs, pool = step_inputs("cpu", [1, 1])
    with pytest.raises(ValueError, match="state_pool is expanded"):
        update(**inputs, state_pool=pool[:1].expand_as(pool))


def test_a_pool_of_another_type_is_refused(hardware):
    inputs, pool = step_inputs(hardware, [1])
    with pytest.raises(TypeError, match=r"state_pool must be torch\.float32"):
        update(**inputs, state_pool=pool.double())


def test_a_16_bit_pool_is_rounded_once_a_call(device):
    dtype = torch.bfloat16
    inputs, states = step_inputs(device, [3, 2])
    pool = states.to(dtype)
    expected, states = token_loop(**inputs, initial_state=pool)
    assert_close([update(**inputs, state_pool=pool)], [expected], torch.float32)
    assert (pool.cpu() != states.to(dtype)).float().mean() < 1e-3
    assert_close([pool], [states], dtype)


def test_an_update_that_autograd_would_miss_is_refused(hardware):
    inputs, pool = step_inputs(hardware, [1])
    inputs["v"].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        update(**inputs, state_pool=pool)


@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_under_graph_replay_a_fault_blocks_updates_until_it_is_raised(hardware):
    inputs, pool = step_inputs(hardware, [1, 1])
    indices, graph = torch.tensor([0, 1], device=hardware), torch.cuda.CUDAGraph()
    update(**inputs, state_pool=pool, state_indices=indices)
    with torch.cuda.graph(graph):
        update(**inputs, state_pool=pool, state_indices=indices)
    before = pool.clone()
    for values in ([-1, 7], [0, 1]):
        indices.copy_(torch.tensor(values))
        graph.replay()
    assert torch.equal(pool, before)
    with pytest.raises(IndexError, match="is 7"):
        update(**inputs, state_pool=pool, state_indices=indices)
    graph.replay()
    assert not torch.equal(pool, before)
