"""Tensors that share memory but not a storage, by slicing storages, which torch does not document.

Checkpoint libraries take tensors with one storage for tied weights, and keep only one of them.
"""

from dataclasses import dataclass
from typing import Any, SupportsIndex

import torch
from torch import Tensor

_PARENT, _HOST = "kernelgen_parent", "kernelgen_host"


def sliceable(flat: Tensor) -> Tensor:
    """The same memory, under a storage that `with_own_storage` can safely take slices of.

    `share_memory_()` frees a storage's memory in place, which would leave its slices dangling. So
    users only ever see a slice of the whole, and the others are cut from its hidden parent.
    """
    storage = flat.untyped_storage()
    if flat.is_meta or _parent_of(storage) is not None or (flat.is_cpu and storage.is_shared()):
        return flat
    whole = storage[:]
    setattr(whole, _PARENT, storage)
    return _over(whole, flat, flat.storage_offset())


def with_own_storage(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, under a storage that holds nothing else."""
    if tensor.is_meta:
        return torch.empty_like(tensor)
    if not tensor.numel():  # every empty storage has the same address, null
        return _over(tensor.new_empty(1).untyped_storage()[:0], tensor)
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    parent = _parent_of(storage)
    if parent is None and tensor.nbytes == storage.nbytes():
        return tensor  # a slice would dangle if the storage were shared later
    part = (storage if parent is None else parent)[start : start + tensor.nbytes]
    return _over(part, tensor)


def seen_from(device: torch.device, address: int, tensor: Tensor) -> Tensor:
    """A host tensor as one of `device`, where its storage is mapped at `address`.

    The host's memory lasts as long as the result, or any view of that.
    """
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(address, device, host.nbytes())
    setattr(storage, _HOST, host)
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def picklable(tensor: Tensor) -> Any:
    """What comes back from a pickle as `tensor`. torch cannot read its own of fp8 values."""
    return (
        _InBytes(tensor) if tensor.dtype is torch.float8_e4m3fn and not tensor.is_meta else tensor
    )


@dataclass
class _InBytes:
    tensor: Tensor

    def __deepcopy__(self, _: object) -> Tensor:
        return self.tensor.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        _, arguments = self.tensor.view(torch.uint8).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return torch._utils._rebuild_tensor_v3, (*arguments[:6], self.tensor.dtype)


def _over(storage: torch.UntypedStorage, like: Tensor, offset: int | torch.SymInt = 0) -> Tensor:
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def _parent_of(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    parent: torch.UntypedStorage | None = getattr(storage, _PARENT, None)
    if parent is not None and parent.data_ptr() != storage.data_ptr():  # it has been moved
        delattr(storage, _PARENT)
        return None
    return parent
