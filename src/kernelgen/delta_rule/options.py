"""Reduces flash-linear-attention's switches to what the kernels take."""

from torch import Tensor

from kernelgen.genscript.operators.delta_rule import CHUNK_SIZES

# The scale, whether q and k are normalized, the limit of beta's sigmoid (0 for no sigmoid), and
# whether states are [V, K]. A plain tuple, because it is made and hashed on every call.
Options = tuple[float | None, bool, float, bool]

_REQUIRED = ("q", "k", "v", "w", "u", "state_pool")


def check_gates(
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    gate_in_kernel: bool,
    beta_sigmoid: bool,
) -> None:
    if gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError(f"use_gate_in_kernel needs {'g' if g is None else 'A_log'}")
    elif A_log is not None or dt_bias is not None:
        raise ValueError(f"{'dt_bias' if A_log is None else 'A_log'} needs use_gate_in_kernel=True")
    if beta_sigmoid and beta is None:
        raise ValueError("use_beta_sigmoid_in_kernel needs beta")


def beta_limit(beta_sigmoid: bool, allow_neg_eigval: bool) -> float:
    if allow_neg_eigval and not beta_sigmoid:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    return 2.0 if allow_neg_eigval else 1.0 if beta_sigmoid else 0.0


def refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not implemented")


def check_tensors(**given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor) and (value is not None or name in _REQUIRED):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_host_offsets(cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None) -> None:
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu is only a copy of cu_seqlens, which must be given too")


def check_pool(pool: Tensor) -> None:
    if any(size > 1 and not step for size, step in zip(pool.shape, pool.stride(), strict=True)):
        raise ValueError("state_pool is expanded, so its states share memory: clone it")


def check_scale(scale: object) -> None:
    if isinstance(scale, Tensor) and (scale.numel() != 1 or scale.requires_grad):
        raise TypeError("scale must be one number, and has no gradient: to learn it, multiply q")


def check_chunk_size(chunk_size: int) -> None:
    if chunk_size not in CHUNK_SIZES:
        raise ValueError(f"chunk_size must be one of {CHUNK_SIZES}, got {chunk_size!r}")


def default_scale(key_size: int) -> float:
    return float(key_size**-0.5)
