"""Parameters of which each rank holds a part, as under FSDP2. Each rank updates its own."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _module() -> Any:
    """It is slow to import, and until it has been there are no such parameters."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(tensor: Tensor) -> bool:
    return (module := _module()) is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part, outside autograd."""
    with torch.no_grad():
        part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def local_like(tensor: Any, own: Any) -> Tensor:
    """The part of `tensor` that matches this rank's part of `own`."""
    if not is_distributed(own):
        whole: Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
        return whole
    mesh, placements = own.device_mesh, own.placements
    if not is_distributed(tensor):
        tensor = _module().distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    return local(
        tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)
    )


@torch.no_grad()
def assign(own: Tensor, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        local(own).copy_(local_like(value, own))
    else:
        local(own).fill_(value)


def spread_like(part: Tensor, parameter: Any, shape: Sequence[int]) -> Tensor:
    """A tensor of this shape, which is divided among the ranks as the parameter is."""
    if not is_distributed(parameter):
        return part
    strides = torch.empty(tuple(shape), device="meta").stride()
    spread: Tensor = _module().DTensor.from_local(
        part, parameter.device_mesh, parameter.placements, shape=torch.Size(shape), stride=strides
    )
    return spread


def split_axes(parameter: Any) -> dict[int, int]:
    """For each axis of its mesh along which ranks hold different parts, the tensor's own axis."""
    placements = parameter.placements if is_distributed(parameter) else ()
    return {axis: each.dim for axis, each in enumerate(placements) if hasattr(each, "dim")}


def sharers(parameter: Any) -> tuple[Any, ...]:
    """The process groups over which a reduction of the whole tensor runs."""
    return tuple(parameter.device_mesh.get_group(axis) for axis in split_axes(parameter))


def join_totals(totals: Tensor, adds: bool, groups: Sequence[Any]) -> None:
    operations = torch.distributed.ReduceOp
    for group in groups:
        torch.distributed.all_reduce(totals, operations.SUM if adds else operations.MAX, group)
