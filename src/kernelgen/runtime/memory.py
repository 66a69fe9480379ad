"""Allocates tensors. The host backs large ones with huge pages, since with small pages random rows
miss the TLB and fresh outputs fault.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from kernelgen.runtime.devices import RUNTIMES, backend_for, is_capturing, synchronize
from kernelgen.torch_compat.storage import seen_from, sliceable

Function = TypeVar("Function", bound=Callable[..., object])

_LARGE = 4 << 20  # two huge pages
_WORTH_RECYCLING = 128 << 10  # the least that malloc gives back to the system
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`."""
    tensor = torch.empty(size=shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _LARGE:
        _use_huge_pages(tensor)
    return tensor


def allocator(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """A quicker `allocate` for a hot path, which takes the sizes as separate arguments."""
    new_empty = torch.empty(0, dtype=dtype, device=device).new_empty

    def new_on_host(*shape: int) -> Tensor:
        tensor = new_empty(*shape)
        if tensor.nbytes >= _LARGE:
            _use_huge_pages(tensor)
        return tensor

    return new_on_host if device.type == "cpu" else new_empty


def zeros_in_own_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Host memory that `pin` can take. The system zeroes each page when it is first touched."""
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = mmap.mmap(-1, max(size, dtype.itemsize), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"the host has no room for {size / 2**30:,.1f} GiB") from None
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[: math.prod(shape)].view(shape)


def pin(tensor: Tensor, device: torch.device) -> None:
    """Lets a GPU reach a tensor of `zeros_in_own_pages`, for as long as its storage lives.

    torch's own pinned memory is a copy, rounded up to a power of two and never given back.
    """
    if device.type != "cuda" or tensor.is_pinned():
        return
    memory, runtime = tensor.untyped_storage(), torch.cuda.cudart()  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes(), 0))
    weakref.finalize(memory, _unpin, memory.data_ptr(), device, os.getpid()).atexit = False


def reach(tensor: Tensor, device: torch.device) -> int:
    """Pins a tensor of `zeros_in_own_pages`, and gives its address for the device's kernels."""
    pin(tensor, device)
    return RUNTIMES[backend_for(device).name].mapped_address(tensor.data_ptr())


def mapped(tensor: Tensor, device: torch.device) -> Tensor:
    """A view of `zeros_in_own_pages` as a GPU's tensor, which takes none of that GPU's memory.

    Any other tensor, and any tensor for another kind of device, is returned as it is.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return tensor.to(device)
    whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return seen_from(device, reach(whole, device), tensor)


def _unpin(address: int, device: torch.device, process: int) -> None:
    if drain(device, process):
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


def drain(device: torch.device, process: int) -> bool:
    """Before host memory that kernels use is freed. Says whether this process has the device."""
    if os.getpid() == process and not is_capturing(device):  # a capture begins on an idle device
        synchronize(device)
    return os.getpid() == process


def return_freed_memory() -> None:
    """glibc keeps blocks of up to 32 MiB that were freed, such as those a slab has outgrown."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: None)(0)


class RecycledMemory:
    """Gives out zeros. On the host, where fresh pages are slow, it reuses those let go."""

    def __init__(self) -> None:
        self._spare: dict[int, Tensor] = {}  # at most one for each purpose

    def zeros(self, purpose: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu" or count * dtype.itemsize < _WORTH_RECYCLING:
            return torch.zeros(count, dtype=dtype, device=device)
        memory = self._spare.pop(purpose, None)
        if memory is None or (len(memory), memory.dtype) != (count, dtype):
            memory = allocate((count,), dtype, device)
        lent = sliceable(memory)
        weakref.finalize(lent.untyped_storage(), self._spare.__setitem__, purpose, memory)
        return lent.zero_()


def holding(function: Function, *tensors: Tensor | None) -> Function:
    """Keeps their memory for as long as `function` lives, so that no other can take its address."""
    vars(function)["memory"] = [each.untyped_storage() for each in tensors if each is not None]
    return function


def total_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def _use_huge_pages(tensor: Tensor) -> None:
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
