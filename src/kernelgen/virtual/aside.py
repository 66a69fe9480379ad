"""Runs one launch beside the caller's work: on another stream of a GPU, or another thread."""

from collections.abc import Callable
from threading import Thread

import torch


class Aside:
    def __init__(self, device: torch.device, is_asynchronous: bool) -> None:
        self._device, self._is_asynchronous = device, is_asynchronous
        self._stream: torch.cuda.Stream | None = None
        self._thread: Thread | None = None
        self.is_busy = False

    def start(self, launch: Callable[[], None]) -> None:
        self.is_busy = True
        if self._device.type == "cuda":
            # It goes first, since it needs few processors and much time.
            self._stream = self._stream or torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                launch()
        elif self._is_asynchronous:  # an emulated device, which has no streams
            launch()
        else:
            thread = Thread(target=launch, name="kernelgen-prefetch")
            thread.start()
            self._thread = thread

    def join(self) -> None:
        """What the caller does next comes after the launch."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if self._thread is not None:
            self._thread.join()
        self.is_busy = False
