"""The serial part of the chunked rule alone, for pipelines that compute the rest themselves."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelgen.delta_rule.checks import check_chunking, refuse_unimplemented
from kernelgen.delta_rule.chunks import chunk_ends, count_chunks
from kernelgen.delta_rule.mixed_types import differ, in_fp32
from kernelgen.genscript.operators.delta_rule.rule import STATE_PASS
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.dispatch import Dispatcher
from kernelgen.runtime.functions import wants_gradient
from kernelgen.runtime.operators import operator

_LOG2_E = math.log2(math.e)
_kernels = Dispatcher(STATE_PASS)


def chunk_gated_delta_rule_fwd_h(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    save_new_value: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    *,
    use_exp2: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """h [B, chunks, HV, K, V], the state before each chunk; v_new = u - w h; and the final state.

    g is the running sum of the gates within each chunk, as a natural logarithm, or with `use_exp2`
    as one to base 2. The shape of h depends on `cu_seqlens`, so the first call with a new one waits
    for the device unless it has `cu_seqlens_cpu` or `chunk_indices`. `chunk_offsets` is not needed.
    """
    refuse_unimplemented(gk=gk)
    check_chunking(chunk_size, cu_seqlens, cu_seqlens_cpu)
    check_tensor(k, "k", rank=4)
    check_tensor(u, "u", rank=4)
    for name, offsets in ("cu_seqlens", cu_seqlens), ("cu_seqlens_cpu", cu_seqlens_cpu):
        if offsets is not None:
            check_tensor(offsets, name, rank=1)
    if wants_gradient((k, w, u, g, initial_state)):
        raise RuntimeError("the state pass has no gradient: call it under torch.no_grad()")
    h, *rest = (_mixed_state_pass if differ(k, w, u) else _state_pass)(
        k=k,
        w=w,
        u=u,
        g=g,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu,
        chunks=None if chunk_indices is None or cu_seqlens is None else len(chunk_indices),
        chunk_size=chunk_size,
        to_log2=1.0 if use_exp2 else _LOG2_E,
        v_first=bool(state_v_first),
        keep_values=bool(save_new_value),
        keep_state=bool(output_final_state),
    )
    return h, rest[0] if save_new_value else None, rest[-1] if output_final_state else None


def _mixed_state_pass(k: Tensor, w: Tensor, u: Tensor, **call: Any) -> list[Tensor]:
    call |= in_fp32(k=k, w=w, u=u)
    h, *rest = _state_pass(**call)
    if call["keep_values"]:
        rest[0] = rest[0].to(u.dtype)
    return [h.to(k.dtype), *rest]


def _fake_state_pass(**call: Any) -> list[Tensor]:
    if call["cu_seqlens"] is None:
        call["chunks"] = (call["k"].shape[1] + call["chunk_size"] - 1) // call["chunk_size"]
    elif call["chunks"] is None:
        call["chunks"] = torch.library.get_ctx().new_dynamic_size()
    return _kernels.fake(call | {"chunk_ends": None, "portable": False})


@operator("delta_rule_state_pass", _fake_state_pass)
def _state_pass(
    k: Tensor,
    u: Tensor,
    cu_seqlens: Tensor | None,
    chunks: int | None,
    v_first: bool,
    keep_values: bool,
    keep_state: bool,
    w: Tensor,
    g: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
    chunk_size: int,
    to_log2: float,
) -> list[Tensor]:
    """It is not a generated operator, because the host may have to read the offsets first."""
    if cu_seqlens is None:
        chunks = (k.shape[1] + chunk_size - 1) // chunk_size
    elif chunks is None:
        offsets = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
        chunks = count_chunks(offsets, k.shape[1], chunk_size)
    results = _kernels.call(
        k=k,
        w=w,
        u=u,
        g=g,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        chunk_ends=chunk_ends(cu_seqlens, chunk_size),
        chunks=chunks,
        chunk_size=chunk_size,
        to_log2=to_log2,
        v_first=v_first,
        portable=k.is_cuda and _suits_triton(k, u, cu_seqlens),
        keep_values=keep_values,
        keep_state=keep_state,
    )
    return [each for each in results if each is not None]


def _suits_triton(k: Tensor, u: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether many heads of long sequences make the call bound by memory, and not by its launch.

    The Triton kernel then moves its bytes up to 15% faster than the Hopper one.
    """
    batch, tokens, heads, value_size = u.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.numel() - 1
    is_large = heads * value_size >= 4096 and batch * tokens * heads >= 2**18
    return is_large and batch * tokens > 64 * sequences and 64 < k.shape[3] <= 128
