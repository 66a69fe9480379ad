"""Measures and bounds what is allocated, without a mode that a kernel's caller could notice."""

import ctypes
import resource
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def allocating_less_than(limit, device):
    """On a CPU a larger allocation fails. Load the kernels first, as a compiler would fail too."""
    if device.type != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield
        assert torch.cuda.max_memory_allocated(device) - before < limit
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("first_four", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("next_two", ctypes.c_size_t * 2),
        ("on_the_heap", ctypes.c_size_t),
        ("last_two", ctypes.c_size_t * 2),
    )


def bytes_in_use(device):
    """Resident memory would not do, since the C library keeps some of what is freed."""
    if device.type != "cpu":
        return torch.cuda.memory_allocated(device)
    report = ctypes.CDLL(None).mallinfo2
    report.restype = _MallocInfo
    info = report()
    return info.mapped + info.on_the_heap
