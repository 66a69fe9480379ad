"""The current device and stream as plain numbers. torch's public forms take a microsecond each."""

from collections.abc import Callable
from functools import partial

import torch


def stream_handle_getter(device: torch.device) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, device.index)


def device_index_getter() -> Callable[[], int]:
    return torch._C._cuda_getDevice
