"""Sends CPU tensors to another backend's kernels, for as long as a simulated device is in use."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch

from kernelgen.runtime.devices import RUNTIMES
from kernelgen.runtime.launch import Library

# What these keep does not depend on which backend a device has.
_DEVICE_FREE = ("kernelgen.genscript", "kernelgen.build", "kernelgen.runtime")


def forget_chosen_kernels():
    """Empty the caches that are keyed by device, since "cpu" is about to mean something else."""
    for name, module in list(sys.modules.items()):
        if name.startswith("kernelgen") and not name.startswith(_DEVICE_FREE):
            for value in vars(module).values():
                if isinstance(value, Library):
                    for launchers in value.launchers.values():
                        launchers.clear()
                elif callable(value) and hasattr(value, "cache_clear"):
                    value.cache_clear()


@contextmanager
def standing_in(runtime):
    """Make `runtime` the one that serves CPU tensors. A CPU kernel that is called then raises."""
    with (
        patch.dict(RUNTIMES, {runtime.backend.name: runtime}),
        patch.object(RUNTIMES["cpu"], "serves", lambda device: False),
        patch.object(runtime, "serves", lambda device: device.type == "cpu"),
    ):
        forget_chosen_kernels()
        try:
            yield torch.device("cpu")
        finally:
            forget_chosen_kernels()
