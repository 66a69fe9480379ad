"""Checks flash-linear-attention's options. The spec's entries check the tensors."""

from torch import Tensor

from kernelgen.genscript.operators.delta_rule.rule import CHUNK_SIZES
from kernelgen.runtime.checks import choice


def refuse_unimplemented(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not implemented")


def check_chunking(chunk_size: int, cu_seqlens: object, cu_seqlens_cpu: object) -> None:
    if chunk_size not in CHUNK_SIZES:
        raise ValueError(f"chunk_size must be one of {CHUNK_SIZES}, got {chunk_size!r}")
    check_offsets_copy(cu_seqlens, cu_seqlens_cpu)


def check_offsets_copy(cu_seqlens: object, cu_seqlens_cpu: object) -> None:
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu is only a copy of cu_seqlens, which must be given too")


def check_gate(in_kernel: bool, g: object, A_log: object, dt_bias: object) -> None:
    if in_kernel:
        if g is None or A_log is None:
            raise ValueError(f"use_gate_in_kernel needs {'g' if g is None else 'A_log'}")
    elif A_log is not None or dt_bias is not None:
        raise ValueError(f"{'dt_bias' if A_log is None else 'A_log'} needs use_gate_in_kernel=True")


def beta_limit(beta: object, sigmoid: bool, allow_neg_eigval: bool) -> float:
    """What the kernel multiplies the sigmoid of beta by, or 0 if it takes no sigmoid."""
    if not sigmoid:
        if allow_neg_eigval:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
        return 0.0
    if beta is None:
        raise ValueError("use_beta_sigmoid_in_kernel needs beta")
    return 2.0 if allow_neg_eigval else 1.0


def as_scale(scale: float | Tensor | None) -> float | None:
    if scale is None or type(scale) is float:
        return scale
    if isinstance(scale, Tensor) and (scale.numel() != 1 or scale.requires_grad):
        raise TypeError("scale must be one number, and has no gradient: to learn it, multiply q")
    return float(scale)


def is_silu(activation: str | None) -> bool:
    """Whether a convolution has an activation. There is only one, under two names."""
    return activation is not None and bool(choice("activation", activation, ("silu", "swish")))
