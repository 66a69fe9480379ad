"""Sends CPU tensors to another backend's kernels, for as long as a simulated device is in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from kernelgen.runtime import kernel_cache
from kernelgen.runtime.devices import RUNTIMES, Runtime


def forget_chosen_kernels() -> None:
    """Call this when a device is about to mean something else."""
    kernel_cache.clear()


@contextmanager
def standing_in(runtime: Runtime) -> Iterator[torch.device]:
    """Make `runtime` the first to serve CPU tensors. A CPU kernel runs only if it is named."""
    others = {name: each for name, each in RUNTIMES.items() if name != runtime.backend.name}
    with (
        patch.dict(RUNTIMES, {runtime.backend.name: runtime} | others, clear=True),
        patch.object(runtime, "serves", lambda device: device.type == "cpu"),
    ):
        forget_chosen_kernels()
        try:
            yield torch.device("cpu")
        finally:
            forget_chosen_kernels()
