"""What virtual and host tables share: a cache whose slab the embedding kernels work on."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.stores.background import Background
from kernelgen.stores.base import Store
from kernelgen.stores.records import Field
from kernelgen.tables.table import FIRST_ID, LAST_ID, HostTable
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual.member import Member
from kernelgen.virtual.placement import Placement
from kernelgen.virtual.rows import Statistics
from kernelgen.virtual.table_cache import TableCache
from kernelgen.virtual.turns import Turns, exclusive


class CachedRows:
    """The rows of one table of a module."""

    def __init__(self, table: VirtualTable | HostTable, store: Store, turns: Turns) -> None:
        self.table, self.turns = table, turns
        self.name = str(table.name)
        self.background = Background(store)
        self._cache = TableCache(Member(store.layout, None, padding_id=table.padding_id))
        self._placement: Placement | None = None
        self.evicted = 0
        self.clock = table.clock if isinstance(table, VirtualTable) else time.time
        self._finish: list[Callable[[], None]] = []
        self._release = weakref.finalize(self, _stop, self.background, self._finish)

    @property
    def cache(self) -> TableCache:
        if not self._release.alive:
            raise RuntimeError(f"table {self.name!r} is closed")
        return self._cache

    def join(self, placement: Placement, index: int) -> None:
        """Become table `index` of a module."""
        self._placement, self._cache.table = placement, index
        self._cache.current_cache, self._cache.on_change = placement.cache, placement.note_change

    def close(self) -> None:
        """A module's tables are closed together."""
        if self._placement is not None:
            self._placement.close()
        self._release()
        self._cache.member.behind = self._cache.member.sightings = None

    def __len__(self) -> int:
        raise NotImplementedError

    @exclusive
    def statistics(self) -> Statistics:
        """Waits for the device."""
        cache = self.cache
        return Statistics(
            hits=cache.tally("looked_up") - cache.tally("misses"),
            misses=cache.tally("misses"),
            rows=len(self),
            resident_rows=cache.resident_rows,
            rows_read=cache.tally("read"),
            rows_written=cache.tally("written"),
            rows_evicted=self.evicted,
            row_bytes=cache.layout.bytes,
            memory_bytes=cache.memory_bytes,
            stored_bytes=self._stored_bytes(),
        )

    def _stored_bytes(self) -> int:
        return 0

    def move_to(self, device: torch.device) -> None:
        """Choose the caches and their limits for the module's device."""
        self._cache.device = device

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
