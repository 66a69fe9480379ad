"""The whole rule: chunked, recurrent, and recurrent over a pool of states."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernelgen.delta_rule.backward import gradients
from kernelgen.delta_rule.checks import (
    as_scale,
    beta_limit,
    check_chunking,
    check_gate,
    refuse_unimplemented,
)
from kernelgen.delta_rule.mixed_types import differ, in_fp32
from kernelgen.genscript.operators.delta_rule.rule import RULE, UPDATE
from kernelgen.genscript.operators.delta_rule.sequences import FaultCode
from kernelgen.runtime.dispatch import monitor_for
from kernelgen.runtime.functions import Function

OutputAndState = tuple[Tensor, Tensor | None]

_rule: Callable[..., OutputAndState] = Function(RULE, backward=gradients).call
_update: Callable[..., Tensor] = Function(UPDATE).call


def _mixed_rule(q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> OutputAndState:
    output, state = _rule(**in_fp32(q=q, k=k, v=v), **rest)
    return output.to(v.dtype), state


def _mixed_update(q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor:
    return _update(**in_fp32(q=q, k=k, v=v), **rest).to(v.dtype)


def check() -> None:
    """Wait for the devices, and raise if a kernel found bad offsets or indices in this thread."""
    monitor_for(FaultCode).check()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    *,
    chunk_size: int = 64,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool = False,
    head_first: bool = False,
) -> OutputAndState:
    """The outputs [B, T, HV, V] in v's type and, if asked for, the final state [N, HV, K, V].

    q and k are [B, T, H, K] and v is [B, T, HV, V]. g, the log of the decay, and beta are
    [B, T, HV]. With `cu_seqlens`, B is 1 and holds N sequences end to end. Any tokens after them
    are padding, whose outputs and gradients are zero.
    `cu_seqlens_cpu`, `chunk_indices` and `chunk_size` cannot change the result, and are not needed.
    """
    refuse_unimplemented(cp_context=cp_context, head_first=head_first or None)
    check_chunking(chunk_size, cu_seqlens, cu_seqlens_cpu)
    check_gate(use_gate_in_kernel, g, A_log, dt_bias)
    return (_mixed_rule if differ(q, k, v) else _rule)(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        scale=as_scale(scale),
        normalize=bool(use_qk_l2norm_in_kernel),
        beta_limit=beta_limit(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=bool(state_v_first or transpose_state_layout),
        is_chunked=True,
        keep_state=bool(output_final_state),
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> OutputAndState:
    """The same result as `chunk_gated_delta_rule`, and faster for a few tokens a sequence."""
    if gk is not None or gv is not None:
        raise NotImplementedError(
            f"{'gv' if gk is None else 'gk'} is not implemented. If you meant beta, pass it by name"
        )
    check_gate(use_gate_in_kernel, g, A_log, dt_bias)
    return (_mixed_rule if differ(q, k, v) else _rule)(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        scale=as_scale(scale),
        normalize=bool(use_qk_l2norm_in_kernel),
        beta_limit=beta_limit(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=bool(state_v_first or transpose_state_layout),
        is_chunked=False,
        keep_state=bool(output_final_state),
    )


def fused_recurrent_gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    state_pool: Tensor,
    state_indices: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The outputs. Sequence i updates `state_pool[state_indices[i]]`, or slot i, in place.

    An index of -1 marks padding: no state changes, and the outputs are zero. The other indices
    must differ from each other.
    """
    check_gate(use_gate_in_kernel, g, A_log, dt_bias)
    return (_mixed_update if differ(q, k, v) else _update)(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        initial_state=None,
        state_pool=state_pool,
        state_indices=state_indices,
        scale=as_scale(scale),
        normalize=bool(use_qk_l2norm_in_kernel),
        beta_limit=beta_limit(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        v_first=bool(state_v_first),
    )
