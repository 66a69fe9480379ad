"""Gives a store a thread of its own, so that writes overlap with compute."""

import _thread
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelgen.runtime.memory import allocate
from kernelgen.stores.base import CHUNK_BYTES, Store
from kernelgen.stores.records import RecordLayout
from kernelgen.stores.tensors import locate, where

_Result = TypeVar("_Result")
_MOST_QUEUED = 8  # writes, each of which counts as one more for every chunk of its size
_on_store_thread = threading.local()
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


@dataclass
class _Write:
    number: int
    ids: Tensor
    records: Tensor | None  # an erase has none
    weight: int
    first_try: Future[None] | None = None


class Background(Store):
    """Calls reach the store in order. A write that failed stays queued, and is tried again before
    anything later, so a read never overtakes it. One thread at a time may call."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.process = os.getpid()
        self.layout = store.layout
        self._thread = ThreadPoolExecutor(
            1, "kernelgen-store", setattr, (_on_store_thread, "is_set", True)
        )
        self._in_use = threading.Lock()
        self._is_stopped = False
        self._writes = 0
        self._queued: deque[_Write] = deque()

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return self._submit(function, *arguments).result()

    def put(self, ids: Tensor, records: Tensor) -> None:
        """Only queues, and keeps both tensors. It never waits or raises."""
        self._queue(ids, records)

    def erase(self, ids: Tensor) -> None:
        """Only queues, as `put` does."""
        self._queue(ids, None)

    def wait_for_room(self) -> None:
        """Call it before the change in memory that `put` or `erase` is to follow.

        It waits while too much is queued, and raises the store's error if that cannot be written.
        """
        self._refuse_fork()
        while _weight(queued := tuple(self._queued)) >= _MOST_QUEUED:
            oldest = queued[0]
            wait([oldest.first_try] if oldest.first_try else [])
            if any(each is oldest for each in tuple(self._queued)):
                self.call(_nothing)

    def start_fetch(self, ids: Tensor) -> Callable[[], Tensor]:
        """Never waits. The store is asked only for ids that no queued write holds."""
        parts: list[tuple[Tensor, _Write, Tensor]] = []
        rest, positions = ids, torch.arange(len(ids), device="cpu")
        for write in reversed(tuple(self._queued)):
            is_held, places = locate(rest, write.ids)
            if len(held := where(is_held)):
                parts.append((positions[held], write, places[held]))
                rest, positions = rest[~is_held], positions[~is_held]
        late = self._submit(self.store.fetch, rest) if len(rest) else None
        if late is not None and not parts:
            return late.result

        def assemble() -> Tensor:
            records = allocate((len(ids), self.layout.words), torch.int64, ids.device)
            for at, write, places in parts:
                if write.records is None:
                    records.index_fill_(0, at, 0)
                else:
                    records.index_copy_(0, at, write.records.index_select(0, places))
            return records if late is None else records.index_copy_(0, positions, late.result())

        return assemble

    def fetch(self, ids: Tensor) -> Tensor:
        return self.start_fetch(ids)()

    def get(self, ids: Tensor) -> Tensor:
        return self.call(self.store.get, ids)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        chunks = self.call(self.store.ids, first, last)
        while (chunk := self.call(next, chunks, None)) is not None:
            yield chunk

    def flush(self) -> None:
        self.call(self.store.flush)

    def forget(self) -> None:
        with self._in_use:
            self._queued.clear()
        self.call(self.store.forget)

    def set_layout(self, layout: RecordLayout) -> None:
        self.call(self.store.set_layout, layout)
        self.layout = layout

    @property
    def memory_bytes(self) -> int:
        return self.call(lambda: self.store.memory_bytes)

    def stop(self, finish: Callable[[], None]) -> None:
        """Abandon what is queued, and call `finish` once the store is idle."""
        if getattr(_on_store_thread, "is_set", False):  # the garbage collector can run anywhere
            _thread.start_new_thread(self.stop, (finish,))  # `submit` may hold its own lock
        else:
            # Even inside `threading`, under a lock that joining the thread would wait for.
            self._is_stopped = True
            self._thread.shutdown(wait=False, cancel_futures=True)
            with self._in_use:
                finish()

    def _queue(self, ids: Tensor, records: Tensor | None) -> None:
        if not len(ids):
            return
        self._writes += 1
        size = (ids if records is None else records).nbytes
        write = _Write(self._writes, ids, records, 1 + size // CHUNK_BYTES)
        self._queued.append(write)
        with suppress(RuntimeError):  # there is no thread, so the next call writes it
            write.first_try = self._thread.submit(self._run, self._writes, _nothing)

    def _submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        self._refuse_fork()
        with suppress(RuntimeError):
            return self._thread.submit(self._run, self._writes, function, *arguments)
        # Python stops its executors before it runs the hooks of `atexit`, which may commit.
        done: Future[_Result] = Future()
        done.set_result(self._run(self._writes, function, *arguments))
        return done

    def _run(self, last_write: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
        with self._in_use:
            if self._is_stopped:
                raise CancelledError
            while self._queued and (write := self._queued[0]).number <= last_write:
                if write.records is None:
                    self.store.erase(write.ids)
                else:
                    self.store.put(write.ids, write.records)
                self._queued.popleft()
            return function(*arguments)

    def _refuse_fork(self) -> None:
        if os.getpid() != self.process:
            raise RuntimeError("a forked process cannot use its parent's virtual or host tables")


def _weight(writes: Sequence[_Write]) -> int:
    return sum(write.weight for write in writes)


def _nothing() -> None:
    pass


@contextmanager
def on_one_thread() -> Iterator[None]:
    """While a store's threads are busy, torch's would wait for each other at every small copy.

    `torch.set_num_threads` is slow, and would reach other threads too.
    """
    threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(threads)
