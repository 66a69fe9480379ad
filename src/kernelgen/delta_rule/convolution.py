"""The short causal convolution before the rule, over whole sequences or a pool of windows."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from kernelgen.delta_rule.checks import check_offsets_copy, is_silu, refuse_unimplemented
from kernelgen.genscript.operators.delta_rule.convolution import (
    CONVOLUTION,
    CONVOLUTION_BACKWARD,
    CONVOLUTION_UPDATE,
)
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.functions import Function


def _gradients(
    wanted: Container[str],
    d_output: Tensor | None,
    residual: Tensor | None,
    keep_state: bool,
    **call: Any,
) -> dict[str, Tensor | None]:
    d_output = torch.zeros_like(call["x"]) if d_output is None else d_output
    found = _backward(d_output=d_output, wants_state="initial_state" in wanted, **call)
    if "residual" in wanted and (offsets := call["cu_seqlens"]) is not None:
        is_real = torch.arange(d_output.shape[1], device=offsets.device) < offsets[-1]
        d_output = d_output.where(is_real[:, None], 0)
    names = ("x", "weight", "bias", "initial_state", "residual")
    return dict(zip(names, (*found, d_output), strict=True))


_convolve: Callable[..., tuple[Tensor, Tensor | None]] = Function(CONVOLUTION, _gradients).call
_update: Callable[..., Tensor] = Function(CONVOLUTION_UPDATE).call
_backward = Function(CONVOLUTION_BACKWARD).call


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
) -> tuple[Tensor, Tensor | None]:
    """The outputs [B, T, D] and, if asked for, each sequence's last W inputs [N, D, W].

    x is [B, T, D] and weight [D, W]. With `cu_seqlens`, B is 1 and holds N sequences end to end.
    `backend`, `cu_seqlens_cpu` and `chunk_indices` cannot change the result, and are not needed.
    """
    refuse_unimplemented(cp_context=cp_context)
    check_offsets_copy(cu_seqlens, cu_seqlens_cpu)
    return _convolve(
        x=x,
        weight=weight,
        bias=bias,
        cu_seqlens=cu_seqlens,
        residual=residual,
        initial_state=initial_state,
        silu=is_silu(activation),
        keep_state=bool(output_final_state),
    )


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, in x's shape, and `cache`, whose windows [slots, D, W] are updated in place.

    x is [N, D] or [1, N, D] for one token a sequence, [N, T, D], or packed by `cu_seqlens`.
    Sequence i has slot `state_indices[i]`, or slot i. An index of -1 marks padding.
    """
    check_tensor(x, "x")
    check_tensor(cache, "cache", rank=3)
    if state_indices is not None:
        check_tensor(state_indices, "state_indices", rank=1)
    if residual is not None:
        check_tensor(residual, "residual", x.dim())
    named = (cache if state_indices is None else state_indices).shape[0]
    is_one_row = x.dim() == 3 and x.shape[:2] == (1, named) and cu_seqlens is None

    def by_sequence(rows: Tensor) -> Tensor:
        if x.dim() == 2:
            return rows.unsqueeze(1 if cu_seqlens is None else 0)
        return rows.transpose(0, 1) if is_one_row else rows

    output = _update(
        x=by_sequence(x),
        weight=weight,
        bias=bias,
        cu_seqlens=cu_seqlens,
        residual=None if residual is None else by_sequence(residual),
        cache=cache,
        state_indices=state_indices,
        silu=is_silu(activation),
    )
    return output.view(x.shape), cache
