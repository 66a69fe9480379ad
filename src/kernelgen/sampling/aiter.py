"""AITER's sampling functions. A tensor of thresholds, if there is one, overrides the number."""

from torch import Tensor

from kernelgen.sampling.calls import draw, filter_rows


def _either(per_row: Tensor | None, shared: float) -> Tensor | float:
    return shared if per_row is None else per_row


def top_k_renorm_probs(probs: Tensor, maybe_top_k_arr: Tensor | None, top_k_val: int) -> Tensor:
    """Zero what top-k drops, and scale the rest to sum to 1, in fp32."""
    return filter_rows("probs", probs, top_k=_either(maybe_top_k_arr, top_k_val))


def top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    """Draw int32 tokens under top-p, with the device's default generator."""
    return top_k_top_p_sampling_from_probs(probs, indices, None, 0, maybe_top_p_arr, top_p_val)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_k_arr: Tensor | None,
    top_k_val: int,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    """Draw int32 tokens that pass both filters, each applied to the whole row."""
    top_k, top_p = _either(maybe_top_k_arr, top_k_val), _either(maybe_top_p_arr, top_p_val)
    tokens: Tensor = draw("probs", probs, indices, top_k=top_k, top_p=top_p, joint=True)
    return tokens.int()
