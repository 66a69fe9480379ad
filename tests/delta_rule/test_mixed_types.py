"""q, k and v may differ in type."""

import pytest
import torch

from kernelgen import delta_rule
from tests.delta_rule.oracle import (
    GRADIENT_LIMITS,
    assert_close,
    assert_follows_the_rule,
    assert_within,
    make_inputs,
    token_loop,
)
from tests.delta_rule.test_compiled import assert_equal, compiled
from tests.delta_rule.test_forward import BOTH_FORMS, FP32, small_inputs
from tests.delta_rule.test_state_pass import make_case

WIDE_KEYS = {"q": torch.float32, "k": torch.float32, "v": torch.float16}
WIDE_VALUES = {"q": torch.float16, "k": torch.bfloat16, "v": torch.float32}


def converted(inputs, dtypes):
    return inputs | {name: inputs[name].to(dtype) for name, dtype in dtypes.items()}


@BOTH_FORMS
@pytest.mark.parametrize("dtypes", [WIDE_KEYS, WIDE_VALUES], ids=["wide_keys", "wide_values"])
def test_nothing_is_rounded_but_the_output(device, rule, dtypes):
    inputs = converted(small_inputs(rule, device, FP32), dtypes)
    inputs["k"] *= 2**20  # beyond fp16
    assert_follows_the_rule(rule, inputs)


@BOTH_FORMS
def test_each_gradient_is_as_exact_as_its_type(hardware, rule):
    inputs = converted(make_inputs(hardware, [37, 5]), WIDE_VALUES)
    exact = {name: inputs[name].cpu().double().requires_grad_() for name in "qkv"}
    token_loop(**inputs | exact)[0].square().sum().backward()
    leaves = [inputs[name].requires_grad_() for name in exact]
    output = compiled(rule)(**inputs)[0]
    assert_equal(output, rule(**inputs)[0])
    found = torch.autograd.grad(output.square().sum(), leaves)
    for gradient, name in zip(found, exact, strict=True):
        assert_within(gradient, exact[name].grad, GRADIENT_LIMITS[WIDE_VALUES[name]])


def test_an_update_in_place(hardware):
    inputs = converted(make_inputs(hardware, [1, 1]), WIDE_KEYS)
    expected, pool = token_loop(**inputs), inputs.pop("initial_state")
    output = delta_rule.fused_recurrent_gated_delta_rule_update(**inputs, state_pool=pool)
    assert output.dtype is torch.float16
    assert_close([output], expected[:1], torch.float16)
    assert_close([pool], expected[1:], torch.float32)


def test_the_state_pass(hardware):
    arguments, expected = make_case(hardware, [70, 3], dtype=torch.float16)
    found = delta_rule.chunk_gated_delta_rule_fwd_h(**converted(arguments, {"u": torch.float32}))
    assert [each.dtype for each in found] == [torch.float16, torch.float32, torch.float32]
    assert_close(found, expected, torch.float16)
