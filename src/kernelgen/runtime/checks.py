"""The argument checks of generated bindings. An absent optional tensor passes them all."""

import torch
from torch import Tensor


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
