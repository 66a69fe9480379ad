"""Brings the rows of a batch into their slabs, for all of a module's tables at once."""

import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import MOVE, PLENTY, Home, Purpose
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.faults import FaultRecord
from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.runtime.memory import allocate, drain
from kernelgen.stores.background import on_one_thread
from kernelgen.stores.manifest import StoreError
from kernelgen.virtual import transfers
from kernelgen.virtual.aside import Aside
from kernelgen.virtual.room import Room, unprepared_graph
from kernelgen.virtual.slab import Slab
from kernelgen.virtual.slabs import Slabs

_TURNS_TO_SHRINK = 64
_MOST_DEPARTURES = 1 << 18  # in one call, unless a batch has had more ids
_WORTH_ORDERING, STASH_BYTES = 2048, 128 << 20  # see templates/simt/virtual/link.h.j2
_stamps = itertools.count(1)


class Ids(NamedTuple):
    """A batch. Feature f starts at `offsets[first_bags[f]]`, or else at `offsets[f * bags]`."""

    indices: Tensor
    offsets: Tensor
    feature_tables: Tensor
    first_bags: Tensor | None = None
    bags: int = 1

    @staticmethod
    def copy_of(ids: Mapping[int, Tensor]) -> Tensor:
        """Such a copy as `Cache.resolve` gives, of some ids for each of some tables."""
        features = [0, *itertools.accumulate(map(len, ids.values())), *ids]
        return torch.cat([*ids.values(), next(iter(ids.values())).new_tensor(features)])

    @staticmethod
    def joined_copy(batches: Sequence["Ids"]) -> Tensor:
        """One copy for several that `of_copy` has read. Their features follow each other."""
        firsts = itertools.accumulate((len(each.indices) for each in batches), initial=0)
        ends = [each.offsets[1:] + first for each, first in zip(batches, firsts, strict=False)]
        ids, tables = [each.indices for each in batches], [each.feature_tables for each in batches]
        return torch.cat([*ids, batches[0].offsets[:1], *ends, *tables])

    @classmethod
    def of_copy(cls, copy: Tensor, count: int) -> "Ids":
        """From the copy that `Cache.resolve` gave, of `count` ids."""
        features = (len(copy) - count) // 2
        ids, starts, tables = torch.split(copy, [count, features + 1, features])
        return cls(ids, starts, tables)


class Cache:
    """No row is pinned beyond its turn. `holds` says whether an earlier turn's slots stand."""

    def __init__(self, slabs: Slabs) -> None:
        self.slabs, self.device = slabs, slabs.device
        self._stores = {
            table: member.behind
            for table, member in slabs.members.items()
            if member.behind is not None and member.home is Home.STORE
        }
        self._room = Room(slabs, slabs.is_asynchronous and not self._stores)
        self._aside = Aside(self.device, slabs.is_asynchronous)
        self._outlook = self._room.outlook
        self._bound: object = None
        self._departures: Tensor | None = None  # rows that have yet to reach their stores' queues
        self._scratch: dict[str, Tensor] = {}
        self._most_ids = self._calls = self._turns = self._recent_ids = 0
        self.stamp = self._oldest_held = next(_stamps)
        self._was_short = True  # of room, at the last prefetch
        self._prefetched = 0  # the stamp of the last turn that had a prefetch
        if self.device.type == "cuda":  # before it frees the outlook, or what a prefetch is using
            weakref.finalize(self, drain, self.device, os.getpid()).atexit = False

    def holds(self, stamp: int) -> bool:
        """Whether the turn that ended with this stamp still has its slots. Replays are not seen."""
        return stamp >= self._oldest_held and not self.slabs.was_captured

    def forget_slots(self) -> None:
        self._oldest_held = self.stamp + 1

    def ready(self, id_count: int = 1) -> Self:
        """Before anything but a step touches the slabs."""
        if self._aside.is_busy:
            if is_capturing(self.device):  # a capture begins on an idle device
                self._aside.is_busy = False
            else:
                self._aside.join()
        if self._bound is not self.slabs.records or id_count > self._most_ids:
            self._bind(id_count)
        if self._departures is not None:
            self._send_departures()
        return self

    def reload(self) -> None:
        """After the members' layouts, or the lender's memory, have changed."""
        self._aside.join()
        self._room.forget()
        self.slabs.outdate()
        self.ready()

    def resolve(
        self,
        batches: Sequence[Ids],
        faults: FaultRecord | None = None,
        is_lookup: bool = False,
        skips_bad_ids: bool = False,
        is_write: bool = False,
    ) -> list[tuple[Tensor, Tensor]]:
        """One turn. Returns each batch's slots and a copy of it, with all the rows resident.

        Rows that are about to be written are not read from a store.
        """
        count = sum(batch.indices.numel() for batch in batches)
        waits = self._must_wait(count, count)
        self._recent_ids, found = max(self._recent_ids, count), []
        self.stamp = next(_stamps)  # the last turn's rows are unpinned, even if this one fails
        fault, call = None, 0
        if faults is not None and not self.slabs.is_mirrored:
            fault, call = faults.tensor, faults.calls + 1
        for number, batch in enumerate(batches):
            purpose = Purpose.SAME_TURN if number else Purpose.NEW_TURN
            slots, copy = self._find(
                *batch[:4],
                fault,
                call,
                batch.bags,
                purpose,
                is_lookup,
                skips_bad_ids,
                is_write,
                waits,
            )
            if waits and self._room.wait().is_short:
                self._make_room(self._room.make_for_moves, True)
            if self.slabs.may_evict and (not waits or self._outlook.move_count):
                self.forget_slots()
            self._room.sent += slots.numel()
            self._calls += 1
            self._carry_out(purpose, slots, slots.numel(), not is_write)
            found.append((slots, copy))
        self.stamp = next(_stamps)
        return found

    def prefetch(self, batch: Ids) -> None:
        """Start bringing in the rows that the batch lacks. Those of the last turn stay in place."""
        count, slabs = batch.indices.numel(), self.slabs
        waits = self._must_wait(count, 0)
        # Nothing that a graph or a mirror does would wait for another stream.
        is_aside = not (slabs.was_captured or slabs.is_mirrored)
        admit = partial(self._carry_out, Purpose.PREFETCH, None, count, is_aside=is_aside)
        if waits and is_aside and not self._was_short:
            own = batch._replace(indices=batch.indices.clone(), offsets=batch.offsets.clone())
            admit = partial(self._find_and_admit, own, admit)
        elif self._find_ahead(batch, waits):
            # A slab grows to hold the next batch beside the last, but not for those after it.
            must_fit = self._prefetched != self.stamp and not slabs.was_captured
            self._make_room(self._room.make_for_moves, must_fit)
        self._oldest_held, self._prefetched = max(self._oldest_held, self.stamp), self.stamp
        self._room.sent += count
        self._calls += 1
        if is_aside:
            self._aside.start(admit, needs_thread=waits)
        else:
            admit()

    def trim(self, waits_for_stores: bool = True) -> None:
        """Come back within the limits, and give up memory that only a larger batch needed."""
        if not self.slabs.surplus or self._aside.is_busy:  # the next prefetch will evict instead
            return
        self.ready(min(self.slabs.surplus, _MOST_DEPARTURES))
        with suppress(StoreError):  # the rows stay, and the next call that needs the store raises
            self._evict(self.slabs.limits, self.slabs.surplus, Purpose.TRIM, waits_for_stores)
            self._turns += waits_for_stores
            if self._turns >= _TURNS_TO_SHRINK and waits_for_stores and not self.slabs.was_captured:
                self._shrink()

    def empty(self, slab: Slab) -> None:
        """Send all its rows home."""
        if slab.emptied_at == self._calls and not self.slabs.was_captured:
            return
        self.ready(min(slab.capacity, _MOST_DEPARTURES))
        if slab.home is Home.ARENA:
            self.slabs.reserve_homes(
                [len(each.directory) * (each is slab) for each in self.slabs.all]
            )
            self.ready()
        limits = [0 if each is slab else PLENTY for each in self.slabs.all]
        self._evict(torch.tensor(limits, device=self.device), slab.capacity, Purpose.EMPTY, True)
        synchronize(self.device)
        slab.emptied_at = self._calls

    def _find_ahead(self, batch: Ids, waits: bool) -> bool:
        """Returns whether a slab is short of room."""
        self._find(*batch[:4], None, 0, batch.bags, Purpose.PREFETCH, False, False, False, waits)
        self._was_short = waits and bool(self._room.wait().is_short)
        return self._was_short

    def _find_and_admit(self, batch: Ids, admit: Callable[[], None]) -> None:
        """Only the caller's thread may move a slab, so the next prefetch makes any room."""
        with on_one_thread():
            if not self._find_ahead(batch, True):
                admit()

    def _must_wait(self, entering: int, together: int) -> bool:
        """Whether the host must see a call's misses before it can be sure of room for them."""
        self.ready(entering)
        room = self._room
        if not room.can_run_ahead:
            return True
        if is_capturing(self.device):
            if together > self.slabs.assured:
                raise unprepared_graph()
            self.slabs.enter_graph(self._scratch)
        elif not room.is_certain(entering, together):
            if not room.can_afford(entering, together):
                return True
            self._make_room(room.make_ahead, entering, together)
        return False

    @atomic_no_grad
    def _make_room(self, make: Callable[..., None], *arguments: int) -> None:
        self.forget_slots()
        make(*arguments)
        self.ready()

    @atomic_no_grad
    def _shrink(self) -> None:
        needed = self._recent_ids + self._recent_ids // 4
        self._recent_ids = self._turns = 0
        capacities = []
        for slab in self.slabs.all:
            wanted = max(slab.limit, needed, 1)
            if slab.capacity > 2 * wanted:
                self.empty(slab)
            capacities.append(wanted if slab.capacity > 2 * wanted else slab.capacity)
        if capacities != [slab.capacity for slab in self.slabs.all]:
            self.slabs.resize(capacities)
            self._bind(needed, shrinks=True)

    def _evict(self, limits: Tensor, most: int, purpose: Purpose, waits: bool) -> None:
        self.forget_slots()
        for _ in range(0, most, self._most_ids):
            self._plan_trim(limits, purpose)
            if not self._room.can_run_ahead and not self._room.wait().move_count:
                break
            for store in self._stores.values() if waits else ():
                store.wait_for_room()
            self._carry_out(purpose, None, min(most, self._most_ids), reads=False)

    def _carry_out(
        self,
        purpose: Purpose,
        slots: Tensor | None,
        most: int,
        reads: bool = True,
        is_aside: bool = False,
    ) -> None:
        """Of the moves that were listed last, which are `most` or fewer."""
        slabs, stash_rows = self.slabs, 0
        if slabs.crosses_link and most >= _WORTH_ORDERING:
            stash_rows = min(most, STASH_BYTES // slabs.stash_bytes)
        others = self._room.sent, stash_rows, purpose, is_aside
        try:
            if self._stores and self._outlook.move_count:
                self._carry_out_with_stores(slots, reads, others)
            else:
                self._admit(slots, None, *others)
            if slabs.is_mirrored and purpose < Purpose.TRIM:
                self._push_arrivals()
        except BaseException:
            if slabs.is_mirrored:  # it may lack rows that have arrived, so the next call sends all
                self.forget_slots()
                slabs.outdate()
            raise

    @atomic_no_grad
    def _carry_out_with_stores(
        self, slots: Tensor | None, reads: bool, others: tuple[int, ...]
    ) -> None:
        """All that can fail comes before the launch."""
        stores, moves = self._stores, self._moves()
        with on_one_thread():
            arrivals = transfers.read_arrivals(stores, moves) if reads else None
            if self.slabs.may_evict:
                self._departures = transfers.new_departures(stores, len(moves), self.device)
            self._admit(slots, self._departures, *others)
            del arrivals
            self._send_departures()

    def _send_departures(self) -> None:
        if self._departures is not None:
            transfers.write_departures(self._stores, self._departures)
            self._departures = None

    def _push_arrivals(self) -> None:
        moves = dict(zip(MOVE.fields, self._moves().T, strict=True))
        for table in moves["table"].unique().tolist():
            slots = moves["slot"][moves["table"] == table]
            self.slabs.of[table].push(slots[slots >= 0])

    def _moves(self) -> Tensor:
        return self._scratch["moves"][: self._outlook.move_count]

    @atomic_no_grad
    def _bind(self, id_count: int, shrinks: bool = False) -> None:
        """After the slabs have moved, or for a larger batch."""
        if is_capturing(self.device):
            raise unprepared_graph()
        slabs, device = self.slabs, self.device
        if not slabs.records:
            self.forget_slots()
            slabs.resize()
        if id_count > self._most_ids or shrinks:
            most = id_count + id_count // 4 + 1
            scratch = {
                "moves": allocate((most, len(MOVE.fields)), torch.int64, device),
                "leaders": allocate((most,), torch.int32, device),
                "seen": allocate((2 * most,), torch.int64, device).zero_(),
                "calls": torch.zeros(1, dtype=torch.int64, device=device),
            }
            self._bound, self._scratch, self._most_ids = None, scratch, most
        kernels, records = slabs.kernels, slabs.records
        self._find = kernels.prepare_find(**records, **self._scratch)
        self._plan_trim = kernels.prepare_plan_trim(**records, **self._scratch)
        self._admit = kernels.prepare_admit(
            **records, **self._scratch, widest=slabs.widest, stash_bytes=slabs.stash_bytes
        )
        self.rekey = kernels.prepare_rekey(records["members"])
        marked = ("members", "slabs", "columns", "directories", "tallies")
        self.mark = kernels.prepare_mark(*map(records.get, marked))
        self._bound = records
