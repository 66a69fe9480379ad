"""Gives a store a thread of its own, so that write-back and prefetching overlap with compute."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelgen.stores.base import Store
from kernelgen.stores.records import RecordLayout
from kernelgen.stores.tensors import where

_Result = TypeVar("_Result")
_MOST_PREFETCHES = 4
_MOST_UNWRITTEN = 3
_on_store_thread = threading.local()
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


@dataclass
class _Prefetch:
    ids: Tensor
    current: Tensor  # whether each id's record is still the store's, and has not been handed over
    records: Future[Tensor]

    def match(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The positions, in `ids` and here, of the current ones."""
        here = torch.searchsorted(self.ids, ids).clamp_(max=len(self.ids) - 1)
        there = where((self.ids[here] == ids) & self.current[here])
        return there, here[there]


class Background(Store):
    """Calls reach the store in order. Rows whose write failed are kept, and tried again before
    anything else, so a read never overtakes them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.process = os.getpid()
        self.layout = store.layout
        self._thread = ThreadPoolExecutor(
            1, "kernelgen-store", setattr, (_on_store_thread, "is_set", True)
        )
        self._unwritten: deque[tuple[int, Tensor, Tensor]] = deque()
        self._in_use = threading.Lock()
        self._is_stopped = False
        self._puts = 0
        self._writes: deque[Future[None]] = deque(maxlen=_MOST_UNWRITTEN)
        self._prefetches: deque[_Prefetch] = deque(maxlen=_MOST_PREFETCHES)

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return self._submit(function, *arguments).result()

    def _submit(self, function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        if os.getpid() != self.process:
            raise RuntimeError("a forked process cannot use its parent's virtual or host tables")
        earlier_puts = self._puts

        def run() -> _Result:
            with self._in_use:
                if self._is_stopped:
                    raise CancelledError
                while self._unwritten and self._unwritten[0][0] <= earlier_puts:
                    self.store.put(*self._unwritten[0][1:])
                    self._unwritten.popleft()
                return function(*arguments)

        return self._thread.submit(run)

    def prefetch(self, ids: Tensor) -> None:
        for earlier in self._prefetches:
            ids = _without(ids, earlier.match(ids)[0])
        if len(ids):
            current = torch.ones_like(ids, dtype=torch.bool)
            self._prefetches.append(_Prefetch(ids, current, self._submit(self.store.fetch, ids)))

    def start_fetch(self, ids: Tensor) -> Callable[[], Tensor]:
        if not self._prefetches:
            return self._submit(self.store.fetch, ids).result
        parts = []
        rest = torch.arange(len(ids), device="cpu")
        for prefetch in self._prefetches:
            there, here = prefetch.match(ids[rest])
            # A read that failed is made again below, where its error can be raised.
            if len(there) and prefetch.records.exception() is None:
                records = prefetch.records.result()
                parts.append((rest[there], records if len(here) == len(records) else records[here]))
                rest = _without(rest, there)
        self._forget(ids)
        late = self._submit(self.store.fetch, ids[rest]) if len(rest) else None

        def assemble() -> Tensor:
            pieces = parts if late is None else [*parts, (rest, late.result())]
            if len(pieces) == 1:
                return pieces[0][1]
            records = self.layout.blank(len(ids))
            for positions, piece in pieces:
                records.index_copy_(0, positions, piece)
            return records

        return assemble

    def get(self, ids: Tensor) -> Tensor:
        return self.call(self.store.get, ids)

    def put(self, ids: Tensor, records: Tensor) -> None:
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            wait([self._writes[0]])
        if len(self._unwritten) >= _MOST_UNWRITTEN:
            self.call(_nothing)  # raises why, and the caller still has these rows
        self._forget(ids)
        self._puts += 1
        self._unwritten.append((self._puts, ids, records))
        self._writes.append(self._submit(_nothing))

    def erase(self, ids: Tensor) -> None:
        self._forget(ids)
        self.call(self.store.erase, ids)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        chunks = self.call(self.store.ids, first, last)
        while (chunk := self.call(next, chunks, None)) is not None:
            yield chunk

    def flush(self) -> None:
        self._prefetches.clear()
        self.call(self.store.flush)

    def forget(self) -> None:
        self._prefetches.clear()
        with self._in_use:
            self._unwritten.clear()
        self.call(self.store.forget)

    def set_layout(self, layout: RecordLayout) -> None:
        self._prefetches.clear()
        self.call(self.store.set_layout, layout)
        self.layout = layout

    @property
    def memory_bytes(self) -> int:
        return self.call(lambda: self.store.memory_bytes)

    def stop(self, finish: Callable[[], None]) -> None:
        """Abandon what is queued, and call `finish` once the store is idle."""
        if getattr(_on_store_thread, "is_set", False):  # the garbage collector can run anywhere
            self._thread.submit(finish)
            self._thread.shutdown(wait=False)
        else:
            # Even inside `threading`, under a lock that joining the thread would wait for.
            self._is_stopped = True
            self._thread.shutdown(wait=False, cancel_futures=True)
            with self._in_use:
                finish()

    def _forget(self, ids: Tensor) -> None:
        for prefetch in self._prefetches:
            prefetch.current[prefetch.match(ids)[1]] = False
        left = [prefetch for prefetch in self._prefetches if prefetch.current.any()]
        self._prefetches = deque(left, maxlen=_MOST_PREFETCHES)


def _without(values: Tensor, positions: Tensor) -> Tensor:
    return values[torch.ones_like(values, dtype=torch.bool).index_fill_(0, positions, False)]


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
