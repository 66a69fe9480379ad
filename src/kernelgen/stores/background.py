"""Gives a store a thread of its own, so that write-back and prefetching overlap with compute."""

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

from kernelgen.stores.base import CHUNK_BYTES, Store
from kernelgen.stores.records import RecordLayout
from kernelgen.stores.tensors import is_among, where

_Result = TypeVar("_Result")
_MOST_PREFETCHES = 4
_MOST_QUEUED = 8  # writes, each of which counts as one more for every chunk of its size
_MOST_RECENT = 32  # counted alike
_on_store_thread = threading.local()
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


@dataclass
class _Write:
    number: int
    ids: Tensor
    records: Tensor | None  # an erase has none
    weight: int
    first_try: Future[None] | None = None


@dataclass
class _Prefetch:
    after: int  # the number of the last write that it has seen
    ids: Tensor
    records: Future[Tensor]
    unused: int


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
        self._prefetches: list[_Prefetch] = []
        self._recent: list[_Write] = []  # every write since the oldest prefetch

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

    def prefetch(self, ids: Tensor) -> None:
        for earlier in self._prefetches:
            ids = ids[~is_among(ids, earlier.ids)]
        if len(ids):
            records = self._submit(self.store.fetch, ids)
            self._prefetches.append(_Prefetch(self._writes, ids, records, len(ids)))
            self._retire()

    def start_fetch(self, ids: Tensor) -> Callable[[], Tensor]:
        """Never waits. The store is asked only for ids that no prefetch or recent write holds."""
        writes = self._recent if self._prefetches else tuple(self._queued)
        if not writes and not self._prefetches:
            return self._submit(self.store.fetch, ids).result
        sources: list[_Write | _Prefetch] = [*reversed(writes), *self._prefetches]
        parts: list[tuple[Tensor, _Write | _Prefetch, Tensor | None]] = []
        rest, positions = ids, torch.arange(len(ids), device="cpu")
        for source in sources:
            if isinstance(source, _Prefetch) and torch.equal(source.ids, rest):
                parts.append((positions, source, None))
                source.unused, rest = 0, rest[:0]
            elif len(rest):
                is_held, places = _match(source.ids, rest)
                if len(held := where(is_held)):
                    parts.append((positions[held], source, places[held]))
                    others = where(~is_held)
                    rest, positions = rest[others], positions[others]
                    if isinstance(source, _Prefetch):
                        source.unused -= len(held)
        self._retire()
        late = self._submit(self.store.fetch, rest) if len(rest) else None

        def assemble() -> Tensor:
            pieces = [(at, self._take(source, places)) for at, source, places in parts]
            pieces += [] if late is None else [(positions, late.result())]
            if len(pieces) == 1:
                return pieces[0][1]
            records = torch.empty(len(ids), self.layout.words, dtype=torch.int64, device="cpu")
            for at, piece in pieces:
                records.index_copy_(0, at, piece)
            return records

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
        self._prefetches, self._recent = [], []
        self.call(self.store.flush)

    def forget(self) -> None:
        self._prefetches, self._recent = [], []
        with self._in_use:
            self._queued.clear()
        self.call(self.store.forget)

    def set_layout(self, layout: RecordLayout) -> None:
        self._prefetches, self._recent = [], []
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
        if self._prefetches:
            self._recent.append(write)
            self._retire()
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

    def _take(self, source: _Write | _Prefetch, places: Tensor | None) -> Tensor:
        """Some of a source's records, or else all. The caller may change them."""
        ids = source.ids if places is None else source.ids[places]
        if source.records is None:
            return self.layout.blank(len(ids))
        if isinstance(source.records, Tensor):
            records = source.records
        elif source.records.exception() is None:
            records = source.records.result()
        else:  # the cause may have passed
            return self.call(self.store.fetch, ids)
        return records if places is None else records.index_select(0, places)

    def _retire(self) -> None:
        """Drop the prefetches that are used up or too old, and the writes kept for their sake."""
        prefetches = [each for each in self._prefetches if each.unused > 0][-_MOST_PREFETCHES:]
        recent: list[_Write] = []
        while prefetches:
            recent = [each for each in self._recent if each.number > prefetches[0].after]
            if _weight(recent) <= _MOST_RECENT:
                break
            del prefetches[0]
        self._prefetches, self._recent = prefetches, recent if prefetches else []


def _weight(writes: Sequence[_Write]) -> int:
    return sum(write.weight for write in writes)


def _match(held: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each id is among the ascending `held`, and if so where."""
    places = torch.searchsorted(held, ids).clamp_(max=len(held) - 1)
    return held.index_select(0, places) == ids, places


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
