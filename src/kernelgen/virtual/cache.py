"""A write-back cache: a slab in front of a store. It is a store itself, so caches stack."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgen.stores.base import Store
from kernelgen.stores.records import Columns, RecordLayout, exists
from kernelgen.stores.tensors import distinct, pieces, where
from kernelgen.tables.table import MAX_SLOTS
from kernelgen.virtual.slab import Slab


@dataclass
class Pins:
    """Rows are stamped with `stamp` as they are used. Those stamped `floor` or later are pinned."""

    stamp: int = 1
    floor: int = 1
    # Slots that were given out under an earlier stamp than this may now hold other rows.
    horizon: int = 0


class Cache(Store):
    """Holds at most `limit` rows, besides pinned ones. With no limit, it keeps them all."""

    def __init__(self, behind: Store, limit: int | None) -> None:
        self.behind = behind
        self.limit = limit
        self.layout = behind.layout
        self.slab = Slab(self.layout)
        self.pins = Pins()
        self.rows_read = self.rows_written = 0
        # Set by an owner that lends the slab its memory, and so must be the one to resize it.
        self.lender: Callable[[int], None] | None = None
        # The next slots to free and their stamps, valid while the slab keeps this `used`.
        self._queue: tuple[weakref.ref[Tensor], Tensor, Tensor] | None = None

    def admit(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Bring in absent ids. Returns their slots, and those left blank."""
        finish_fetch = self.behind.start_fetch(ids)
        self._make_room(len(ids))
        records = finish_fetch()
        found = exists(records)
        stored, blank = where(found), where(~found)
        self.rows_read += len(stored)
        slots = self.slab.occupy(ids, self.pins.stamp)
        if not len(blank):
            self.slab.write(slots, records)
            return slots, slots[:0]
        if len(stored):
            self.slab.write(slots[stored], records.index_select(0, stored))
        self.slab.clear(blank_slots := slots[blank])
        return slots, blank_slots

    def get(self, ids: Tensor) -> Tensor:
        slots = self.slab.find(ids)
        absent = where(slots < 0).cpu()
        if len(absent) == len(ids):
            return self.behind.get(ids)
        records = self.slab.read(slots.clamp(min=0))
        if len(absent):
            records[absent] = self.behind.get(ids[absent])
        return records

    def fetch(self, ids: Tensor) -> Tensor:
        slots = self._begin_call(ids)
        records = self.get(ids)
        if len(kept := where((slots < 0) & exists(records))):
            self.slab.write(self._occupy(ids[kept]), records[kept])
        self._end_call()
        return records

    def put(self, ids: Tensor, records: Tensor) -> None:
        self._begin_call(ids)
        self._add(*self._replace(ids, records))
        self._end_call()

    def write(self, ids: Tensor, records: Tensor) -> None:
        """`put`, for rows that are not worth displacing others."""
        ids, records = self._replace(ids, records)
        if self.limit is None:
            self._add(ids, records)
        elif len(ids):
            self.behind.put(ids, records)

    def _replace(self, ids: Tensor, records: Tensor) -> tuple[Tensor, Tensor]:
        """Write the rows that are here, and return the others."""
        slots = self.slab.find(ids)
        is_here = (slots >= 0).cpu()
        if not is_here.any():
            return ids, records
        self._change(slots[slots >= 0], records[is_here])
        return ids[~is_here], records[~is_here]

    def _add(self, ids: Tensor, records: Tensor) -> None:
        self._change(self._occupy(ids), records)

    def _change(self, slots: Tensor, records: Tensor) -> None:
        self.slab.write(slots, records)
        self.slab.dirty.index_fill_(0, slots, True)

    def _begin_call(self, ids: Tensor) -> Tensor:
        """Behind another cache, this one keeps its own time."""
        self.pins.stamp = self.pins.floor
        slots = self.slab.find(ids)
        self.slab.used.index_fill_(0, slots[slots >= 0], self.pins.stamp)
        return slots

    def _end_call(self) -> None:
        self.pins.floor += 1
        self.trim()

    def erase(self, ids: Tensor) -> None:
        """A pinned row keeps its slot, as a blank."""
        self.behind.erase(ids)
        slots = self.slab.find(ids)
        slots = slots[slots >= 0]
        pinned = self.slab.used[slots] >= self.pins.floor
        self._vacate(slots[~pinned])
        self.slab.clear(slots[pinned])
        self.slab.dirty.index_fill_(0, slots[pinned], False)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        own = self.slab.ids[self.slab.dirty]  # the store has the clean ones
        own = own[(own >= first) & (own <= last)].sort().values.cpu()
        for chunk in self.behind.ids(first, last):
            taken = int(torch.searchsorted(own, chunk[-1], right=True))
            yield from pieces(distinct(torch.cat([own[:taken], chunk])), self.chunk_rows)
            own = own[taken:]
        yield from pieces(own, self.chunk_rows)

    @property
    def device(self) -> torch.device:
        return self.slab.device

    def absent(self, ids: Tensor) -> Tensor:
        """Those that are not resident."""
        return ids[self.slab.find(ids).cpu() < 0]

    def rewrite_resident(self, change: Callable[[Columns], None]) -> None:
        slab = self.slab
        for slots in pieces(where(slab.occupied & (slab.updates > 0)), self.chunk_rows):
            rows = {name: column.index_select(0, slots) for name, column in slab.columns.items()}
            change(rows)
            for name, column in slab.columns.items():
                column.index_copy_(0, slots, rows[name])
            slab.dirty.index_fill_(0, slots, True)

    def forget(self) -> None:
        """Let go of every row that the last store has not been given, and of all cached copies."""
        self.behind.forget()
        self.slab.vacate(where(self.slab.occupied))
        self.pins.horizon = self.pins.stamp

    def flush(self) -> None:
        self._write_back(where(self.slab.dirty))
        self.behind.flush()

    @property
    def is_oversized(self) -> bool:
        return self.limit is not None and self.slab.capacity > self.limit

    def trim(self) -> None:
        """Come back within the limit, and give up memory that only a larger batch needed."""
        if self.limit is None or not self.is_oversized:
            return
        in_use = len(self.slab)
        self._demote(self._victims(in_use - self.limit))
        fits = in_use <= self.limit
        wanted = self.limit if fits else 2 * in_use
        is_wasteful = fits or 2 * wanted < self.slab.capacity
        if wanted and is_wasteful and not (self.slab.used[wanted:] >= self.pins.floor).any():
            self._demote(where(self.slab.occupied[wanted:]) + wanted)
            self._resize(wanted)

    def drop(self) -> None:
        """Let every row go that is not pinned."""
        self._demote(where(self._unpinned()))

    def set_layout(self, layout: RecordLayout) -> None:
        self.behind.set_layout(layout)
        self.layout = self.slab.layout = layout
        self.slab.move(self.slab.capacity, self.slab.device, self.slab.columns)

    def _resize(self, capacity: int) -> None:
        capacity = min(capacity, MAX_SLOTS)
        if self.lender is None:
            self.slab.move(capacity, self.slab.device, {})
        else:
            self.lender(capacity)

    @property
    def memory_bytes(self) -> int:
        return self.slab.bytes + self.behind.memory_bytes

    def _occupy(self, ids: Tensor) -> Tensor:
        self._make_room(len(ids))
        return self.slab.occupy(ids, self.pins.stamp)

    def _make_room(self, count: int) -> None:
        slab, limit = self.slab, math.inf if self.limit is None else self.limit
        if len(slab) + count > limit:
            self._demote(self._victims(int(len(slab) + count - limit)))
        if len(slab) + count > slab.capacity:
            self._vacate(where(self._unpinned() & (slab.updates == 0)))  # they were only read
            if (needed := len(slab) + count) > MAX_SLOTS:
                raise ValueError(
                    f"a table keeps at most {MAX_SLOTS:,} rows in memory, and this needs "
                    f'{needed:,}. Use backend="dram_ssd" or "ps", or more tables'
                )
            if needed > limit and needed > slab.capacity:
                self._resize(needed + needed // 4)
            elif slab.capacity < min(limit, MAX_SLOTS) and needed > slab.capacity * 7 // 8:
                # The last move comes early, while the old and new slabs together are not too large.
                wanted = max(needed + needed // 4, 2 * slab.capacity)
                self._resize(wanted if 2 * wanted < limit else int(limit))

    def _unpinned(self) -> Tensor:
        return self.slab.occupied & (self.slab.used < self.pins.floor)

    def _victims(self, count: int) -> Tensor:
        """Up to `count` unpinned slots. Ranking reads the whole slab, so it serves many calls."""
        used = self.slab.used
        if count <= 0:
            return used[:0]
        slots = used[:0]
        if self._queue is not None and self._queue[0]() is used:
            _, slots, stamps = self._queue
            slots = slots[(used[slots] == stamps) & (stamps < self.pins.floor)]
        if len(slots) < count:
            slots = self._ranked(count)
        self._queue = weakref.ref(used), slots[count:], used[slots[count:]]
        return slots[:count]

    def _ranked(self, count: int) -> Tensor:
        """Lowest score first, where score = log2(1 + updates) x average residency - age."""
        slots = where(self._unpinned())
        if len(slots) <= count:
            return slots
        residency = len(self.slab) / count  # in calls, if all rows took turns
        age = (self.pins.floor - self.slab.used[slots]).float()
        score = residency * self.slab.updates[slots].float().log1p() / math.log(2) - age
        ranked = min(len(slots), max(count, len(self.slab) // 8))
        return slots[score.topk(ranked, largest=False, sorted=ranked > count).indices]

    def _demote(self, slots: Tensor) -> None:
        self._write_back(slots[self.slab.dirty[slots]])
        self._vacate(slots)

    def _write_back(self, slots: Tensor) -> None:
        ids, order = self.slab.ids[slots].sort()
        size = self.chunk_rows
        for part_ids, part in zip(pieces(ids.cpu(), size), pieces(slots[order], size), strict=True):
            self.behind.put(part_ids, self.slab.read(part))
            self.slab.dirty.index_fill_(0, part, False)
            self.rows_written += len(part)

    def _vacate(self, slots: Tensor) -> None:
        if len(slots):
            self.slab.vacate(slots)
            self.pins.horizon = max(self.pins.horizon, self.pins.floor)
