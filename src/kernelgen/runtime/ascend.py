"""What rendered Ascend kernels ask of the chip."""

from functools import cache
from importlib import import_module

import torch


@cache
def core_count(device: torch.device, cube: bool = False) -> int:
    """The vector cores that Triton may use, or the cube cores, which run kernels with `tl.dot`."""
    properties = import_module("triton").runtime.driver.active.utils.get_device_properties(device)
    return int(properties["num_aicore" if cube else "num_vectorcore"])


def absent(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What a kernel is given in place of an optional tensor. It reads none of it."""
    return torch.empty(1, dtype=dtype, device=device)
