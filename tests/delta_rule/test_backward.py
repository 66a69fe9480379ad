import pytest
import torch
from torch.nn.functional import normalize

from kernelgen.delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.delta_rule.oracle import (
    GRADIENT_LIMITS,
    assert_close,
    make_inputs,
    repeat_one_key,
    slice_from_nan,
    token_loop,
    with_extreme_gates,
)


def assert_gradients_match(rule, inputs, names=None, keep_state=True):
    names = names or [n for n, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()]
    exact = inputs | {name: inputs[name].cpu().double().requires_grad_() for name in names}
    leaves = [inputs[name].requires_grad_() for name in names]
    results = rule(**inputs, output_final_state=keep_state)[: 1 + keep_state]
    weights = [torch.randn_like(result) for result in results]
    found = torch.autograd.grad(results, leaves, weights)
    expected = torch.autograd.grad(
        token_loop(**exact)[: 1 + keep_state],
        [exact[name] for name in names],
        [weight.cpu().double() for weight in weights],
    )
    assert_close(found, expected, inputs["v"].dtype, GRADIENT_LIMITS)


def test_packed_sequences_with_grouped_heads(device):
    assert_gradients_match(chunk_gated_delta_rule, make_inputs(device, [70, 0, 5], heads=(1, 2)))


def test_a_batch_in_bf16(device):
    inputs = make_inputs(device, [40, 40], torch.bfloat16, (64, 128), heads=(1, 1))
    assert_gradients_match(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("rule", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
def test_through_the_gate_and_beta_in_the_kernel(hardware, rule):
    inputs = make_inputs(hardware, [70], sizes=(8, 8))
    inputs |= {"A_log": torch.randn(4, device=hardware), "state_v_first": True}
    inputs |= {"dt_bias": torch.randn(4, device=hardware) - 3, "use_gate_in_kernel": True}
    inputs |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    assert_gradients_match(rule, inputs)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, (48, 40)), (torch.bfloat16, (64, 128))], ids=str
)
def test_gate_inputs_at_the_ends_of_fp32(device, dtype, sizes):
    inputs = make_inputs(device, [37], dtype, sizes, heads=(1, 4))
    assert_gradients_match(chunk_gated_delta_rule, with_extreme_gates(inputs))


def test_one_input_and_no_states(hardware):
    inputs = make_inputs(hardware, [70])
    inputs |= {"k": normalize(inputs["k"], dim=-1), "use_qk_l2norm_in_kernel": False}
    inputs |= {"initial_state": None, "g": None, "beta": None}
    assert_gradients_match(chunk_gated_delta_rule, inputs, ["k"], keep_state=False)


def test_gates_that_erase_the_state(hardware):
    inputs = make_inputs(hardware, [70])
    inputs["g"][:, 10:30] = -27.6
    assert_gradients_match(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float16, (128, 64)), (torch.bfloat16, (200, 72)), (torch.float32, (255, 3))],
    ids=str,
)
def test_other_head_sizes(hardware, dtype, sizes):
    inputs = make_inputs(hardware, [70, 33], dtype, sizes, heads=(1, 2))
    assert_gradients_match(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("repeated", [False, True], ids=["random", "repeated"])
def test_a_long_sequence_among_short_ones(hardware, repeated):
    """A CPU keeps a state for every 512 tokens, and computes the others again."""
    inputs = make_inputs(hardware, [3, 1030, 0, 0, 1, 32, 2], sizes=(8, 8), heads=(1, 1))
    inputs["beta"][:, ::7] = 0
    inputs = repeat_one_key(inputs, beta=0.5) if repeated else inputs
    assert_gradients_match(chunk_gated_delta_rule, inputs, ["q", "v", "beta"] if repeated else None)


def test_strided_inputs_and_a_loss_of_the_state_alone(hardware):
    inputs = make_inputs(hardware, [37])
    inputs |= {name: slice_from_nan(inputs[name], 1) for name in ("q", "k", "v", "g", "beta")}
    exact = inputs["k"].cpu().double().requires_grad_()
    token_loop(**inputs | {"k": exact})[1].sum().backward()
    inputs["k"].requires_grad_()
    chunk_gated_delta_rule(**inputs, output_final_state=True)[1].sum().backward()
    assert_close([inputs["k"].grad], [exact.grad], torch.float32)
