"""Tokens after the last packed sequence are never read, and their results are zeros."""

import pytest
import torch

from kernelgen.delta_rule import chunk_gated_delta_rule, chunk_gated_delta_rule_fwd_h
from kernelgen.delta_rule import fused_recurrent_gated_delta_rule_update as update
from tests.delta_rule.oracle import make_inputs
from tests.delta_rule.test_forward import BOTH_FORMS, BOTH_TYPES, few_tokens
from tests.delta_rule.test_state_pass import make_case

PER_TOKEN = ("q", "k", "v", "g", "beta", "w", "u")
PADDING = 45

pytestmark = pytest.mark.usefixtures("results_start_as_nan")


def pad(tensor, value, count=PADDING):
    return torch.cat([tensor, tensor.new_full((1, count, *tensor.shape[2:]), value)], 1)


def padded(inputs, count=PADDING):
    return inputs | {
        name: pad(inputs[name], torch.nan, count) for name in inputs.keys() & PER_TOKEN
    }


@BOTH_FORMS
@BOTH_TYPES
@pytest.mark.parametrize("is_empty", [False, True], ids=["tokens", "only_padding"])
def test_outputs(device, rule, kind, is_empty):
    lengths = [0] if is_empty else [2, few_tokens(rule)]
    inputs = make_inputs(device, lengths, heads=(1, 2), packed=True, **kind)
    output, state = rule(**inputs, output_final_state=True)
    found = rule(**padded(inputs), output_final_state=True)
    assert torch.equal(found[0], pad(output, 0)) and torch.equal(found[1], state)


def test_an_update_in_place(device):
    inputs = make_inputs(device, [1, 2, 0], heads=(1, 2))
    pool = inputs.pop("initial_state")
    other = pool.clone()
    output = update(**inputs, state_pool=other)
    assert torch.equal(update(**padded(inputs), state_pool=pool), pad(output, 0))
    assert torch.equal(pool, other)


@BOTH_TYPES
def test_gradients(device, kind):
    def gradients(inputs, d_output):
        leaves = {name: inputs[name].clone().requires_grad_() for name in names}
        output, _ = chunk_gated_delta_rule(**inputs | leaves)
        return torch.autograd.grad(output, [*leaves.values()], d_output)

    inputs = make_inputs(device, [2, 35], heads=(1, 2), **kind)
    inputs |= {"A_log": -torch.rand(2, device=device), "dt_bias": -torch.rand(2, device=device)}
    inputs |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    names = (*"qkvg", "beta", "initial_state", "A_log", "dt_bias")
    d_output = torch.randn_like(inputs["v"])
    plain, found = gradients(inputs, d_output), gradients(padded(inputs), pad(d_output, torch.nan))
    for name, expected, each in zip(names, plain, found, strict=True):
        if name in PER_TOKEN:
            assert not each[:, -PADDING:].any(), name
            each = each[:, :-PADDING]
        # torch takes the gates' gradients further, and its rounding depends on the length.
        torch.testing.assert_close(
            each, expected, rtol=1e-2 if each.itemsize == 2 else 1e-4, atol=1e-4
        )


@BOTH_TYPES
def test_the_state_pass(device, kind):
    arguments, _ = make_case(device, [2, 65], heads=(1, 2), **kind)
    h, v_new, state = chunk_gated_delta_rule_fwd_h(**arguments)
    found = chunk_gated_delta_rule_fwd_h(**padded(arguments, 70))
    assert all(map(torch.equal, found, (h, pad(v_new, 0, 70), state)))
    assert torch.equal(
        chunk_gated_delta_rule_fwd_h(**padded(arguments), save_new_value=False)[0], h
    )
