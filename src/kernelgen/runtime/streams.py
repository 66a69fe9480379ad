"""Orders the use of tensors that outlive a call, and so may be met again on another stream."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from kernelgen.runtime.devices import is_capturing
from kernelgen.torch_compat.cuda import stream_handle_getter


@cache
def stream_getter(device: torch.device) -> Callable[[], torch.Stream | None]:
    """Gives the current stream, as the same object each time, or None if the device has none."""
    if device.type in ("cpu", "meta"):
        return type(None)
    current_stream, known = torch.get_device_module(device).current_stream, {}
    is_cuda = device.type == "cuda"
    key = stream_handle_getter(device) if is_cuda else lambda: current_stream(device)

    def current() -> torch.Stream:
        if (found := key()) not in known:
            known[found] = current_stream(device)
        stream: torch.Stream = known[found]
        return stream

    return current


def take_over(tensors: Iterable[Tensor], source: torch.Stream, target: torch.Stream) -> None:
    """Make `target` wait for the tensors, and keep `source` from reusing their memory too soon."""
    target.wait_stream(source)
    for tensor in tensors:
        tensor.record_stream(target)


def keep_for_this_stream(saved: Iterable[Tensor], device: torch.device) -> None:
    """Autograd frees saved tensors once backward is queued, and another stream may own them."""
    stream = stream_getter(device)()
    assert stream is not None
    for tensor in saved:
        tensor.record_stream(stream)


class StreamOrder:
    """A context, for use under a lock, whose turns run on the device in order on any streams.

    A graph's capture is left alone: it begins on an idle device, and may wait for nothing outside.
    """

    def __init__(self) -> None:
        self.follow(torch.device("cpu"))

    def follow(self, device: torch.device) -> None:
        self._device, self._current_stream = device, stream_getter(device)
        self._seen: list[torch.Stream] = []  # the latest is last

    def __enter__(self) -> None:
        stream, seen = self._current_stream(), self._seen
        if (
            stream is not None
            and not (seen and seen[-1] is stream)
            and not is_capturing(self._device)
        ):
            if seen:
                stream.wait_stream(seen[-1])
            self._seen = [*(other for other in seen if other is not stream), stream]

    def __exit__(self, *_: object) -> None:
        # Memory that this turn freed goes back to the stream that allocated it.
        if len(self._seen) > 1 and not is_capturing(self._device):
            for other in self._seen[:-1]:
                other.wait_stream(self._seen[-1])
