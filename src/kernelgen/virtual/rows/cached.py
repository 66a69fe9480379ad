"""What virtual and host tables share: a cache whose slab the embedding kernels work on."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import TALLY
from kernelgen.stores.background import Background
from kernelgen.stores.base import Store
from kernelgen.stores.records import Field
from kernelgen.tables.table import FIRST_ID, LAST_ID, HostTable
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.rows import Statistics
from kernelgen.virtual.slab import Slab
from kernelgen.virtual.turns import Turns, exclusive


class CachedRows:
    """The rows of one table of a module."""

    def __init__(
        self, table: VirtualTable | HostTable, store: Store, limit: int | None, turns: Turns
    ) -> None:
        self.table, self.turns = table, turns
        self.name = str(table.name)
        self.background = Background(store)
        self._cache = Cache(self.background, limit)
        self.tally = torch.zeros(len(TALLY.fields), dtype=torch.int64, device="cpu")
        self.misses = self.evicted = 0
        self.clock = table.clock if isinstance(table, VirtualTable) else time.time
        self._finish: list[Callable[[], None]] = []
        self._release = weakref.finalize(self, _stop, self.background, self._finish)

    @property
    def cache(self) -> Cache:
        if not self._release.alive:
            raise RuntimeError(f"table {self.name!r} is closed")
        return self._cache

    def close(self) -> None:
        self._release()
        self._cache.slab = Slab(self._cache.layout)

    def __len__(self) -> int:
        raise NotImplementedError

    @exclusive
    def statistics(self) -> Statistics:
        """Waits for the device."""
        cache = self.cache
        return Statistics(
            hits=self._tallied("looked_up") - self.misses,
            misses=self.misses,
            rows=len(self),
            resident_rows=len(cache.slab),
            rows_read=cache.rows_read,
            rows_written=cache.rows_written,
            rows_evicted=self.evicted,
            row_bytes=cache.layout.bytes,
            memory_bytes=cache.memory_bytes,
            stored_bytes=self._stored_bytes(),
        )

    def _stored_bytes(self) -> int:
        return 0

    def _tallied(self, field: str) -> int:
        return int(self.tally[TALLY.fields.index(field)])

    def admit(self, ids: Tensor) -> Tensor:
        """Slots for ids that are absent, distinct and ascending."""
        return self.cache.admit(ids)[0]

    def prefetch(self, ids: Tensor) -> None:
        self.background.prefetch(ids)

    @exclusive
    def trim(self) -> None:
        self.cache.trim()

    def move_to(self, device: torch.device) -> None:
        """Choose the caches and their limits for the module's device."""

    def check_states(self, states: Sequence[Field]) -> None:
        """Raise unless the rows can be trained by an optimizer with these states."""

    def set_states(self, states: Sequence[Field]) -> None:
        if self.cache.layout.states != tuple(states):
            self.cache.set_layout(replace(self.cache.layout, states=tuple(states)))

    def chunks(self, first: int = FIRST_ID, last: int = LAST_ID) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and records of the rows that exist, in order."""
        for ids in self.cache.ids(first, last):
            yield ids, self.cache.get(ids)


def _stop(background: Background, steps: list[Callable[[], None]]) -> None:
    def finish() -> None:
        for step in steps:
            step()

    if os.getpid() == background.process:  # a forked child must leave its parent's store alone
        background.stop(finish)
