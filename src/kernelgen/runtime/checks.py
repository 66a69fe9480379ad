"""Checks of arguments. An absent optional tensor passes all those that bindings make."""

import operator

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import FLOATS

FLOAT_TYPES = tuple(getattr(torch, dtype.torch_name) for dtype in FLOATS)


def integer(subject: str, value: object, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{subject} must be an integer, got {value!r}") from None
    if least is not None and not least <= number <= (number if most is None else most):
        allowed = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{subject} must be {allowed}, got {number:,}")
    return number


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    chosen = str(value).strip().lower()
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return chosen


def float_type(subject: str, dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_TYPES:
        raise TypeError(f"{subject} must be one of {FLOAT_TYPES}, got {dtype!r}")
    return dtype


def size(tensor: Tensor | None, name: str, rank: int, axis: int) -> int:
    if tensor is None:
        return 0
    shape = tensor.shape
    if len(shape) != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {list(shape)}")
    return shape[axis]


def check(
    tensor: Tensor | None,
    name: str,
    dtype: torch.dtype,
    device: torch.device,
    shape: tuple[int, ...],
    strided: bool = False,
) -> None:
    if tensor is None:
        return
    if tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if not (strided or tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous, got strides {list(tensor.stride())}")


def check_any(
    tensor: Tensor | None,
    name: str,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    shape: tuple[int, ...],
    strided: bool = False,
) -> int:
    """Check a tensor that may have several types, and return the position of its own."""
    if tensor is None:
        return 0
    dtype = tensor.dtype
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {dtype}")
    check(tensor, name, dtype, device, shape, strided)
    return dtypes.index(dtype)
