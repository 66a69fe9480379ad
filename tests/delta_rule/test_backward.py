import pytest
import torch
from torch.nn.functional import normalize

from kernelgen.delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.delta_rule.oracle import assert_close, make_inputs, token_loop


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
    assert_close(found, expected, inputs["v"].dtype)


def test_packed_sequences_with_grouped_heads(device):
    assert_gradients_match(chunk_gated_delta_rule, make_inputs(device, [70, 0, 5], heads=(1, 2)))


def test_two_whole_chunks_in_bf16(hardware):
    inputs = make_inputs(hardware, [128, 128], torch.bfloat16, (64, 128))
    assert_gradients_match(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("rule", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
def test_through_the_gate_and_beta_in_the_kernel(hardware, rule):
    inputs = make_inputs(hardware, [70], sizes=(8, 8))
    inputs |= {"A_log": torch.randn(4, device=hardware), "state_v_first": True}
    inputs |= {"dt_bias": torch.randn(4, device=hardware) - 3, "use_gate_in_kernel": True}
    inputs |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    assert_gradients_match(rule, inputs)


def test_one_input_and_no_states(hardware):
    inputs = make_inputs(hardware, [70])
    inputs |= {"k": normalize(inputs["k"], dim=-1), "use_qk_l2norm_in_kernel": False}
    inputs |= {"initial_state": None, "g": None, "beta": None}
    assert_gradients_match(chunk_gated_delta_rule, inputs, ["k"], keep_state=False)


def test_gates_that_erase_the_state(hardware):
    inputs = make_inputs(hardware, [70])
    inputs["g"][:, 10:30] = -27.6
    assert_gradients_match(chunk_gated_delta_rule, inputs)
