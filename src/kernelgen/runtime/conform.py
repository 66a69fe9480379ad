"""Gives a kernel a tensor that it can take, by a copy where that cannot change the result."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kernelgen.runtime.checks import check_any


def check_tensor(value: object, name: str, rank: int | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if rank is not None and value.dim() != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {list(value.shape)}")


def conform(
    tensor: Tensor,
    name: str,
    dtypes: Iterable[torch.dtype],
    device: torch.device,
    shape: tuple[int, ...],
    strided: bool = False,
    written: bool = False,
    cast: bool = False,
) -> Tensor:
    """Raises for what no copy can mend. With `cast`, other floats become the first of `dtypes`."""
    check_tensor(tensor, name)
    dtypes = tuple(dtypes)
    needs_cast = cast and tensor.dtype not in dtypes and tensor.is_floating_point()
    accepted = (tensor.dtype,) if needs_cast else dtypes
    # A write to a copy would be lost, so a written tensor must have the right strides already.
    check_any(tensor, name, accepted, device, shape, strided or not written)
    if needs_cast:
        tensor = tensor.detach().to(dtypes[0])
    return tensor if strided else tensor.contiguous()


def align_rows(tensor: Tensor, alignment: int) -> Tensor:
    """Copies it unless its last axis is contiguous, and starts at multiples of so many bytes."""
    *outer, inner = tensor.stride()
    starts, item_size = tensor.data_ptr(), tensor.itemsize
    for stride in outer:
        starts |= stride * item_size
    if inner == 1 and starts % alignment == 0:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    """A copy. Of one row that is repeated, as in the gradient of a sum, only that is copied."""
    distinct = matrix[:1] if matrix.stride(0) == 0 else matrix
    return distinct.detach().contiguous().expand(matrix.shape)


def with_sign_in_memory(negated: Tensor) -> Tensor:
    """A contiguous copy of a view that torch negates only as it is read."""
    return torch.empty_like(negated, memory_format=torch.contiguous_format).copy_(negated.detach())


def refuse_negated(name: str) -> None:
    """For a tensor that a kernel writes to or keeps, which a copy cannot stand in for."""
    raise ValueError(f"{name} is a lazily negated view: pass its resolve_neg()")


def no_address(tensor: Tensor, name: str) -> int:
    """For a tensor whose address is null. Only an empty one's may be."""
    if tensor.numel():
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with no memory of its own, so a kernel cannot "
            "reach its values. Pass a plain tensor, as from to_local(), full_tensor() or values()"
        )
    return 0


def refuse_expanded(tensor: Tensor, name: str) -> None:
    """For a tensor that a kernel writes to."""
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is expanded, so its elements share memory: clone it")
