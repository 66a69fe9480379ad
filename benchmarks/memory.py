"""How benchmarks measure memory. On the host it is the whole process's, as Linux reports it."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch

from kernelgen.runtime.memory import return_freed_memory


def resident_bytes(field: str = "VmRSS") -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def peak_of(job: Callable[[], object], device: torch.device) -> int:
    """The most bytes that the job holds at once on the device."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        job()
        return torch.accelerator.max_memory_allocated(device) - before
    return_freed_memory()  # or the job could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    job()
    return resident_bytes("VmHWM") - before
