import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from kernelgen.runtime import kernel_cache
from tests.delta_rule.oracle import assert_follows_the_rule, make_inputs
from tests.delta_rule.test_forward import BF16, BOTH_FORMS


@BOTH_FORMS
@pytest.mark.parametrize(
    ("offsets", "position"),
    [([0, 3, 2, 4], 2), ([0, 1, 2, 5], 3), ([0, 1, 2, 1], 3), ([1, 1, 2, 4], 0)]
    + [([0, far, 2, 4], 1) for far in (-(2**40), 2**40)]
    + [([0, 1, 2, -(2**40)], 3)],
    ids=str,
)
def test_bad_offsets_are_named_and_then_forgotten(device, rule, offsets, position):
    inputs = make_inputs(device, [1, 1, 2], heads=(1, 1), **BF16)
    with pytest.raises(ValueError, match=rf"cu_seqlens\[{position}\] is {offsets[position]},"):
        rule(**inputs | {"cu_seqlens": torch.tensor(offsets, device=device)})
        delta_rule.check()
    assert_follows_the_rule(rule, inputs)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@BOTH_FORMS
@pytest.mark.parametrize("is_bound", [False, True], ids=["first_call", "later_call"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": zeros(1, 5, 3, 40)}, ValueError, "3 heads of v must be a multiple of the 2 of k"),
        ({"v": zeros(1, 5, 4, 257)}, ValueError, "head size of v must be 1 to 256, got 257"),
        ({"v": zeros(5, 4, 40)}, ValueError, "v must be 4-D"),
        ({"v": zeros(1, 6, 4, 40)}, ValueError, "v must have shape"),
        ({"q": zeros(1, 5, 2, 47)}, ValueError, "q must have shape"),
        ({"q": zeros(1, 5, 2, 48).long()}, TypeError, "q must be .* got torch.int64"),
        ({"k": zeros(1, 5, 2, 48).double()}, TypeError, "k must be .* got torch.float64"),
        ({"g": zeros(1, 5, 2)}, ValueError, "g must have shape"),
        ({"initial_state": zeros(2, 4, 40, 48)}, ValueError, "initial_state must have shape"),
        ({"initial_state": zeros(1, 4, 48, 40)}, ValueError, "initial_state must have shape"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must be torch.int32 or"),
        ({"cu_seqlens": [0, 2, 5]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": zeros(1).long()}, ValueError, "cu_seqlens must have 2 or more"),
        (dict.fromkeys("qk", zeros(2, 5, 2, 48)), ValueError, "cu_seqlens needs a batch of 1"),
        ({"A_log": zeros(4)}, ValueError, "A_log needs use_gate_in_kernel"),
        ({"use_gate_in_kernel": True}, ValueError, "use_gate_in_kernel needs A_log"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval needs"),
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"beta": 1.0}, TypeError, "beta must be a tensor, got float"),
        ({"scale": zeros().requires_grad_()}, TypeError, "scale .* has no gradient"),
        ({"use_l2norm": True}, TypeError, "use_l2norm"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(rule, is_bound, change, error, message):
    """The spec checks a variant's first call, and its rendered binding checks the later ones."""
    kernel_cache.clear()
    if is_bound:
        rule(**make_inputs("cpu", [2, 3]))
    with pytest.raises(error, match=message):
        rule(**make_inputs("cpu", [2, 3]) | change)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (chunk_gated_delta_rule, "cp_context"),
        (chunk_gated_delta_rule, "head_first"),
        (fused_recurrent_gated_delta_rule, "gk"),
        (fused_recurrent_gated_delta_rule, "gv"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(rule, name):
    with pytest.raises(NotImplementedError, match=name):
        rule(**make_inputs("cpu", [2]), **{name: True})


@BOTH_FORMS
@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 2**26 + 1, 32), "tokens times heads"), ((2**19 + 1, 1, 32), "sequences times heads")],
)
def test_a_call_past_a_limit_is_refused_before_anything_is_allocated(rule, shape, message):
    vectors = zeros().expand(*shape, 128)
    with pytest.raises(ValueError, match=f"{message} can be up to"):
        rule(vectors, vectors, vectors, g=None, beta=None, output_final_state=True)


def test_too_many_state_indices_are_refused():
    vectors, indices = zeros().expand(2**16 + 1, 1, 1, 8), torch.arange(2**16 + 1)
    with pytest.raises(ValueError, match="state_indices can name up to 65,536 slots"):
        delta_rule.fused_recurrent_gated_delta_rule_update(
            vectors, vectors, vectors, None, None, zeros(1, 1, 8, 8), indices
        )


def test_a_chunk_size_that_is_not_offered_is_refused():
    with pytest.raises(ValueError, match="chunk_size must be one of"):
        chunk_gated_delta_rule(**make_inputs("cpu", [2]), chunk_size=48)


def test_offsets_on_the_host_alone_are_not_taken_for_one_sequence():
    inputs = make_inputs("cpu", [2, 3])
    offsets = inputs.pop("cu_seqlens")
    with pytest.raises(ValueError, match="cu_seqlens_cpu is only a copy"):
        chunk_gated_delta_rule(**inputs, cu_seqlens_cpu=offsets)
    k, v = inputs["k"], inputs["v"]
    with pytest.raises(ValueError, match="cu_seqlens_cpu is only a copy"):
        delta_rule.chunk_gated_delta_rule_fwd_h(k, zeros(1, 5, 4, 48), v, cu_seqlens_cpu=offsets)
