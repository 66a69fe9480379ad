"""The serial part of the chunked rule alone, for pipelines that compute the rest themselves."""

import math
from functools import partial

from torch import Tensor

from kernelgen.delta_rule.kernels import kernel_for, untraced, wants_gradient
from kernelgen.delta_rule.offsets import lengths_of
from kernelgen.delta_rule.options import check_chunk_size, check_host_offsets, check_tensors, refuse
from kernelgen.genscript.operators.delta_rule import CHUNK_SIZES, StatePass

_FORMS = {size: partial(StatePass, chunk_size=size) for size in CHUNK_SIZES}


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
    refuse(gk=gk)
    check_chunk_size(chunk_size)
    check_tensors(k=k, w=w, u=u, g=g, initial_state=initial_state)
    check_tensors(cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu)
    check_host_offsets(cu_seqlens, cu_seqlens_cpu)
    if untraced(wants_gradient)((k, w, u, g, initial_state)):
        raise RuntimeError("the state pass has no gradient: call it under torch.no_grad()")
    kernel = kernel_for(_FORMS[chunk_size], k, u, cu_seqlens, state_v_first, "u")
    kernel.raise_pending()
    if cu_seqlens is None:
        chunks = math.ceil(k.shape[1] / chunk_size)
    elif chunk_indices is not None:
        chunks = len(chunk_indices)
    else:
        lengths = lengths_of(cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu, k.shape[1])
        chunks = sum(math.ceil(length / chunk_size) for length in lengths)
    v_new = u.new_empty(u.shape) if save_new_value else None
    final_state = kernel.new_states(u, cu_seqlens) if output_final_state else None
    h = kernel.binding.state_pass(
        *(k, w, u, g, cu_seqlens, kernel.as_states(initial_state), final_state, v_new),
        *(kernel.monitor.tensor, chunks, 1.0 if use_exp2 else math.log2(math.e)),
    )
    kernel.raise_pending()
    return h, v_new, final_state
