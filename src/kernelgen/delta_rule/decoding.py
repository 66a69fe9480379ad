"""A decoding step of the whole layer between its projections."""

from collections.abc import Callable

from torch import Tensor

from kernelgen.delta_rule.checks import as_scale, is_silu
from kernelgen.genscript.operators.delta_rule.decoding import DECODE
from kernelgen.runtime.checks import choice
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.functions import Function

_decode: Callable[..., Tensor] = Function(DECODE).call


def fused_gdn_decode(
    x: Tensor,
    g: Tensor,
    beta: Tensor,
    z: Tensor,
    *,
    conv_weight: Tensor,
    A_log: Tensor,
    conv_pool: Tensor,
    state_pool: Tensor,
    conv_bias: Tensor | None = None,
    dt_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    state_indices: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    norm_eps: float = 1e-6,
    activation: str | None = "silu",
    gate_activation: str = "silu",
    use_qk_l2norm_in_kernel: bool = True,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
) -> Tensor:
    """The layer's outputs [B, T, HV, V], from its projections. Both pools are updated in place.

    x is [B, T, 2 H K + HV V]: q, k and v before the convolution. g and beta are [B, T, HV], before
    the softplus and the sigmoid. z is [B, T, HV, V], the norm's gate.

    Sequence i starts from slot `state_indices[i]`, or slot i, and ends there. With
    `snapshot_indices` [B, T], the states after each token go to its slot, or nowhere if that is -1.
    """
    check_tensor(x, "x", rank=3)
    check_tensor(z, "z", rank=4)
    check_tensor(state_pool, "state_pool", rank=4)
    for name, tensor in ("g", g), ("beta", beta), ("A_log", A_log):
        check_tensor(tensor, name)
    key_size = state_pool.shape[3 if state_v_first else 2] or 1  # The spec refuses a size of 0.
    gate = choice("gate_activation", gate_activation, ("silu", "swish", "sigmoid"))
    return _decode(
        x=x,
        z=z,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        conv_weight=conv_weight,
        conv_bias=conv_bias,
        norm_weight=norm_weight,
        cu_seqlens=cu_seqlens,
        state_pool=state_pool,
        conv_pool=conv_pool,
        state_indices=state_indices,
        snapshot_indices=snapshot_indices,
        key_heads=(x.shape[2] - z.shape[2] * z.shape[3]) // (2 * key_size),
        scale=key_size**-0.5 if scale is None else as_scale(scale),
        normalize=bool(use_qk_l2norm_in_kernel),
        beta_limit=2.0 if allow_neg_eigval else 1.0,
        norm_eps=float(norm_eps),
        silu=is_silu(activation),
        sigmoid_gate=gate == "sigmoid",
        v_first=bool(state_v_first),
    )
