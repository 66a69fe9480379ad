"""Runs a prefetch beside the caller's work: on another stream of a GPU, or another thread."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from threading import Thread

import torch

from kernelgen.runtime.interrupts import uninterrupted


class Aside:
    def __init__(self, device: torch.device, is_asynchronous: bool) -> None:
        self._device, self._is_asynchronous = device, is_asynchronous
        self._stream: torch.cuda.Stream | None = None
        self._thread: Thread | None = None
        self.is_busy = False

    def start(self, work: Callable[[], None], needs_thread: bool) -> None:
        """`work` must leave no trace if it fails. Its error is dropped: the lookup will meet it.

        It must wait for any kernel that reads a tensor which only it holds.
        """
        self.is_busy = True
        if self._device.type == "cuda":
            # It goes first, since it needs few processors and much time.
            self._stream = self._stream or torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        is_emulated = self._is_asynchronous and self._stream is None
        if not self._is_asynchronous or (needs_thread and not is_emulated):
            self._start_thread(work)
        else:
            self._run(work, Exception)

    def join(self) -> None:
        """What the caller does next comes after the work."""
        if self._thread is not None:
            self._join_thread(self._thread)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self.is_busy = False

    @uninterrupted
    def _start_thread(self, work: Callable[[], None]) -> None:
        thread = Thread(target=self._run, args=(work, BaseException), name="kernelgen-prefetch")
        thread.start()
        self._thread = thread

    @uninterrupted
    def _join_thread(self, thread: Thread) -> None:
        """Before Python 3.13, a thread passes for finished once a signal has ended a `join`."""
        thread.join()
        self._thread = None

    def _run(self, work: Callable[[], None], dropped: type[BaseException]) -> None:
        with (
            suppress(dropped),
            nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
        ):
            work()
