import pytest
import torch
from torch.nn.functional import normalize

from kernelgen import delta_rule
from kernelgen.delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.delta_rule.oracle import (
    assert_follows_the_rule,
    make_inputs,
    repeat_one_key,
    slice_from_nan,
    with_extreme_gates,
)

BOTH_FORMS = pytest.mark.parametrize(
    "rule", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule], ids=["chunked", "recurrent"]
)
# Few sizes, since each is a compile. The second is one that a Hopper GPU has its own kernel for.
FP32 = {"dtype": torch.float32, "sizes": (48, 40)}
BF16 = {"dtype": torch.bfloat16, "sizes": (64, 128)}
FP16 = {"dtype": torch.float16, "sizes": (128, 64)}
BOTH_TYPES = pytest.mark.parametrize("kind", [FP32, BF16], ids=["fp32", "bf16"])


def few_tokens(rule):
    """Enough for a partial second chunk, or for a second token."""
    return 37 if rule is chunk_gated_delta_rule else 3


def small_inputs(rule, device, kind):
    return make_inputs(device, [few_tokens(rule)], heads=(1, 2), **kind)


@BOTH_FORMS
@BOTH_TYPES
def test_packed_sequences_with_grouped_heads(device, rule, kind):
    lengths = [70, 0, 1, 64] if rule is chunk_gated_delta_rule else [4, 0, 1]
    assert_follows_the_rule(rule, make_inputs(device, lengths, **kind))


@BOTH_FORMS
def test_a_batch_in_fp16_with_values_first(device, rule):
    inputs = make_inputs(device, [few_tokens(rule)] * 2, heads=(1, 3), **FP16)
    inputs["initial_state"] = inputs["initial_state"].mT
    assert_follows_the_rule(rule, inputs | {"state_v_first": True})


@BOTH_FORMS
@BOTH_TYPES
def test_gate_and_beta_computed_in_the_kernel(device, rule, kind):
    inputs = small_inputs(rule, device, kind)
    inputs |= {
        "g": torch.randn_like(inputs["beta"]),
        "beta": torch.randn_like(inputs["g"]),
        "A_log": torch.tensor([0.5, 2.0], device=device),
        "dt_bias": torch.tensor([-3.0, -9.0], device=device, dtype=torch.float16),
    }
    switches = ("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    assert_follows_the_rule(rule, inputs | dict.fromkeys(switches, True))


@BOTH_FORMS
@BOTH_TYPES
def test_gate_inputs_at_the_ends_of_fp32(device, rule, kind):
    inputs = make_inputs(device, [few_tokens(rule)], heads=(1, 4), **kind)
    assert_follows_the_rule(rule, with_extreme_gates(inputs))


@BOTH_FORMS
@pytest.mark.parametrize("name", ["g", "A_log"])
def test_a_gate_input_of_nan_is_not_hidden(device, rule, name):
    inputs = small_inputs(rule, device, FP32)
    inputs |= {"A_log": torch.zeros(2, device=device), "use_gate_in_kernel": True}
    inputs[name][..., 0] = torch.nan
    output, _ = rule(**inputs)
    assert output[:, :, 0].isnan().all() and output[:, :, 1].isfinite().all()


def test_the_short_names():
    assert delta_rule.chunk_gdn is chunk_gated_delta_rule
    assert delta_rule.fused_recurrent_gdn is fused_recurrent_gated_delta_rule


@BOTH_FORMS
@BOTH_TYPES
def test_without_anything_optional(device, rule, kind):
    inputs = small_inputs(rule, device, kind)
    plain = {"q": inputs["q"], "k": 0.8 * normalize(inputs["k"], dim=-1), "v": inputs["v"]}
    plain |= {"g": None, "beta": None, "scale": 0.5}
    assert_follows_the_rule(rule, plain)
    assert rule(**plain)[1] is None


@BOTH_FORMS
@pytest.mark.parametrize("absent", ["g", "beta"])
def test_with_one_of_the_gates(hardware, rule, absent):
    assert_follows_the_rule(rule, small_inputs(rule, hardware, BF16) | {absent: None})


@BOTH_FORMS
@BOTH_TYPES
@pytest.mark.parametrize("layout", ["aligned", "misaligned", "time_fastest"])
def test_strided_inputs_among_nans(device, rule, kind, layout):
    inputs = small_inputs(rule, device, kind)
    for name in ("q", "k", "v", "g", "beta"):
        if layout == "time_fastest":
            inputs[name] = inputs[name].movedim(1, -1).contiguous().movedim(-1, 1)
        else:
            inputs[name] = slice_from_nan(inputs[name], 8 if layout == "aligned" else 1)
    assert_follows_the_rule(rule, inputs)


@BOTH_TYPES
@pytest.mark.parametrize("gate", [-27.6, -torch.inf])
def test_gates_that_erase_the_state(device, kind, gate):
    inputs = make_inputs(device, [64], heads=(1, 2), **kind)
    inputs["g"][:, :, 0] = gate
    inputs["g"][:, :20, 1] = gate  # the slow gates that follow must not drown in this sum
    assert_follows_the_rule(chunk_gated_delta_rule, inputs)


@pytest.mark.parametrize("kind", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("beta", [0.1, 0.9])
def test_one_key_repeated(device, kind, beta):
    inputs = make_inputs(device, [128], heads=(1, 1), **kind)
    assert_follows_the_rule(chunk_gated_delta_rule, repeat_one_key(inputs, beta))


@BOTH_FORMS
@pytest.mark.parametrize("lengths", [[0], [0, 0]])
def test_no_tokens_leave_the_state_as_it_was(device, rule, lengths):
    inputs = make_inputs(device, lengths, packed=len(lengths) > 1)
    output, state = rule(**inputs, output_final_state=True)
    assert output.shape == inputs["v"].shape
    assert torch.equal(state, inputs["initial_state"])


@BOTH_FORMS
def test_a_16_bit_initial_state(hardware, rule):
    inputs = small_inputs(rule, hardware, BF16)
    assert_follows_the_rule(rule, inputs | {"initial_state": inputs["initial_state"].bfloat16()})


@BOTH_FORMS
@pytest.mark.parametrize("kind", [FP32, BF16, FP16], ids=["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("repeated", [False, True], ids=["random", "repeated"])
def test_slow_gates_over_8192_tokens(hardware, rule, kind, repeated):
    inputs = make_inputs(hardware, [8200], heads=(1, 1), **kind)
    # Small steps too, or the rule itself would overwrite the state within a few hundred tokens.
    inputs |= {"g": torch.full_like(inputs["g"], -5e-5), "beta": inputs["beta"] / 100}
    assert_follows_the_rule(rule, repeat_one_key(inputs) if repeated else inputs)


@BOTH_FORMS
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.bfloat16, (128, 128)), (torch.bfloat16, (256, 256)), (torch.float32, (255, 3))],
    ids=str,
)
def test_other_head_sizes(hardware, rule, dtype, sizes):
    assert_follows_the_rule(rule, make_inputs(hardware, [300, 45], dtype, sizes))


@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
@pytest.mark.parametrize("sizes", [(64, 128), (200, 72)], ids=str)
def test_long_sequences_among_short_ones(hardware, sizes):
    """A Hopper GPU cuts the long ones into pieces."""
    inputs = make_inputs(hardware, [5, 4000, 0, 700, 2500], torch.bfloat16, sizes, heads=(1, 2))
    inputs |= {"g": inputs["g"] / 100, "beta": inputs["beta"] / 20}
    assert_follows_the_rule(chunk_gated_delta_rule, inputs)


@BOTH_FORMS
def test_2048_sequences_of_one_token(hardware, rule):
    inputs = make_inputs(hardware, [1] * 2048, sizes=(8, 8), heads=(16, 32), packed=True)
    assert_follows_the_rule(rule, inputs)


@BOTH_FORMS
def test_the_same_bits_every_time_and_however_sequences_are_batched(hardware, rule):
    inputs = make_inputs(hardware, [300] * 17, heads=(4, 8), **BF16)
    output, state = rule(**inputs, output_final_state=True)
    for _ in range(3):
        assert all(map(torch.equal, rule(**inputs, output_final_state=True), (output, state)))
    first = {name: x[:1] if torch.is_tensor(x) else x for name, x in inputs.items()}
    assert all(map(torch.equal, rule(**first, output_final_state=True), (output[:1], state[:1])))
