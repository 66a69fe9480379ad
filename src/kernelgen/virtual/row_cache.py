"""The part of an embedding module that keeps its virtual and host tables' rows resident."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from threading import RLock
from typing import TypeVar
from weakref import proxy

import torch
from torch import Tensor, nn

from kernelgen.runtime.devices import is_capturing
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.stores.pages import SharedPages
from kernelgen.stores.records import WEIGHTS, state_column
from kernelgen.tables.forward import ForwardPass, Reader
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.options import AnyTable
from kernelgen.tables.parameter import HostParameter
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.tables.storage import Storage
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import HostTable
from kernelgen.tables.variable_batch import BatchSizes, flatten
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torch_compat.modules import parameters_of
from kernelgen.virtual.cache import Cache, Ids
from kernelgen.virtual.commits import open_tables
from kernelgen.virtual.evictions import Evictions
from kernelgen.virtual.marking import Marking
from kernelgen.virtual.placement import Placement
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.rows.host import HostRows
from kernelgen.virtual.saving import Saving, state_fields
from kernelgen.virtual.sweeps import sweep_where_due
from kernelgen.virtual.turns import Turns, exclusive

_Result = TypeVar("_Result")


class RowCache:
    """The kernels see each cached table as a dense one, its slab, and each id as a slot there."""

    def __init__(self, store: TableStore, forward: ForwardPass, lock: RLock) -> None:
        self._store, self._forward, self.turns = store, forward, Turns(lock)
        tables = dict(enumerate(store.tables))
        with torch.inference_mode(False):
            host = {at: each for at, each in tables.items() if isinstance(each, HostTable)}
            zeros = SharedPages([(each.rows, each.dim) for each in host.values()]).zeros
            self.host = {
                at: HostRows(each, self.turns, partial(zeros, number) if store.is_packed else None)
                for number, (at, each) in enumerate(host.items())
            }
            virtual = {at: each for at, each in tables.items() if isinstance(each, VirtualTable)}
            opened = open_tables(list(virtual.values()), self.turns)
            self.virtual = dict(zip(virtual, opened, strict=True))
        self.tables: dict[int, CachedRows] = dict(sorted({**self.host, **self.virtual}.items()))
        self._placement = Placement(
            store, {at: rows.cache.member for at, rows in self.tables.items()}
        )
        for index, rows in self.tables.items():
            rows.join(self._placement, index)
        self._marking = Marking(self.tables, len(tables))
        self._evictions = Evictions(self.virtual.values(), self.turns)
        self.saving = Saving(self.tables, self.turns, partial(RowCache.make_ready, proxy(self)))
        self._feature_tables: Tensor | None = None  # on the cache's device
        self._last_starts: tuple[tuple[int, ...], Tensor] | None = None
        self._trained: dict[frozenset[int], dict[int, CachedRows]] = {}  # the cached among each set
        self._device: torch.device | None = None
        self._has_uncached = any(table.cache_rows == 0 for table in host.values())
        self._awaits_step = False  # rows beyond the limits are kept for one

    @exclusive
    def exclusively(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return function(*arguments)

    # Moves

    @exclusive
    def prepare_move(self, tables: Sequence[AnyTable], device: torch.device) -> dict[int, Tensor]:
        """Take the rows out, if the tables change. Returns what each one's parameter is to show."""
        parameters = parameters_of(self._store.holder)
        for each in self.host.values():
            each.expose_if_replaced(parameters.get(each.name))
        if (tuple(tables), device) != (self._store.tables, self._device):
            self._vacate(tables, device)
        shown = {at: rows.store.columns[WEIGHTS] for at, rows in self.host.items()}
        for index, rows in self.virtual.items():  # it is empty, but can be frozen
            shown[index] = torch.empty(0, rows.table.dim, dtype=rows.table.dtype, device=device)
        return shown

    @exclusive
    def follow(self) -> None:
        """After the store has placed the tables, and the optimizer's state has followed."""
        store, parameters = self._store, parameters_of(self._store.holder)
        for rows in self.host.values():
            if isinstance(parameters[rows.name], nn.Parameter):  # torch.func swaps in plain tensors
                HostParameter.convert(parameters[rows.name]).before_use = rows.expose
        for virtual in self.virtual.values():
            virtual.follow(parameters[virtual.name])
        if store.device != self._device:
            if self._device is not None and self._device.type == "meta":
                self.saving.resume()  # the meta device kept none of it
            self.turns.streams.follow(store.device)
            self._device, self._feature_tables, self._last_starts = store.device, None, None
        if self._feature_tables is None and (cache := self._placement.cache()) is not None:
            self._feature_tables = torch.tensor(store.feature_tables, device=cache.device)

    @exclusive
    def attach(self, state: OptimizerState) -> None:
        """Virtual rows keep their states, so the optimizer takes over their step count too."""
        self._placement.cache()  # a prefetch must end before its store changes layout
        for rows in self.tables.values():
            rows.check_states(state_fields(state, rows))
        self.saving.store_progress()
        for virtual in self.virtual.values():
            virtual.check_rule(state.rule)
        self.flush()
        for rows in self.tables.values():
            rows.set_states(state_fields(state, rows))
        for virtual in self.virtual.values():
            virtual.rule = state.rule
        self._placement.lender.state = self.saving.state = state
        self._placement.note_change()
        self._marking.counted = []  # each optimizer numbers its own steps
        self.saving.resume()
        self._placement.cache()

    # Lookups

    def run(
        self,
        storage: Storage,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        batch_sizes: BatchSizes | None,
        output_dtype: torch.dtype,
        saves: bool,
        reader: Reader | None,
    ) -> tuple[Tensor, SavedLookup | None]:
        """`ForwardPass.run`, once the rows are resident. Bringing them in may replace `storage`."""
        forward, device = self._forward, storage.layout.device
        self._refuse_capture(device)
        with self.turns.streams:
            faults = forward.faults.record(device)
            faults.poll()
            cache = self._cache()
            batch = self._batch(cache, indices, offsets, batch_sizes)
            if self._has_uncached and self._awaits_step:  # they would hide writes to their table
                cache.trim()
            self._awaits_step = saves
            ((slots, ids),) = cache.resolve([batch], faults, True, forward.bad_ids == "skip")
            if cache.slabs.is_mirrored:
                slots, ids = slots.to(device), ids.to(device)
            output, saved = forward.run(
                self._store.storage,
                slots,
                offsets,
                sample_weights,
                batch_sizes,
                output_dtype,
                saves,
                reader,
            )
            if saved is None:
                cache.trim()
            else:
                saved.ids, saved.stamp = ids, cache.stamp
            return output, saved

    def prefetch(self, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None) -> None:
        self._refuse_capture(self._store.device)
        with self.turns.lock, self.turns.streams:
            self._forward.faults.record(self._store.device).poll()
            cache = self._cache()
            cache.prefetch(self._batch(cache, indices, offsets, batch_sizes))

    def bring_back(self, lookups: Sequence[SavedLookup]) -> None:
        """Make the rows of these lookups resident together, and point their entries at them."""
        with self.turns.lock, self.turns.streams:
            cache = self._cache()
            own = {saved: saved.ids for saved in lookups if saved.ids is not None}
            if all(cache.holds(saved.stamp) for saved in own):
                return
            device = self._store.device
            batches = [Ids.of_copy(ids.to(cache.device), len(s.entries)) for s, ids in own.items()]
            found = cache.resolve(batches, self._forward.faults.record(device))
            layout = self._store.storage.layout
            for saved, (slots, ids) in zip(own, found, strict=True):
                if saved.layout.device != device:
                    self._forward.follow(saved, layout)
                entries = cache.rekey(saved.entries.to(cache.device), slots, ids[len(slots) :])
                saved.entries, saved.layout, saved.stamp = entries.to(device), layout, cache.stamp

    # Training

    def trim(self) -> None:
        """No gradient is waiting any more."""
        if not self.saving.is_closed and (cache := self._placement.running_cache()) is not None:
            with self.turns.streams:
                cache.trim()

    def refuse_gradients(self, tables: Collection[int]) -> None:
        if cached := self.tables.keys() & tables:
            raise RuntimeError(
                f"table {self.tables[min(cached)].name!r} has no gradient tensor, so it takes no "
                "gradient hook, and only a fused optimizer can train it. Attach one from "
                "kernelgen.optim, or freeze the table with requires_grad_(False)"
            )

    def make_ready(self) -> None:
        """Raise if the tables are closed, and finish what a failed call left."""
        if self.saving.is_closed:
            raise RuntimeError("these tables are closed")
        if self.turns.owed:
            self.exclusively(self.turns.owed.finish)

    @exclusive
    def sweep(self, trained: frozenset[int], fault: Tensor) -> None:
        assert self.saving.state is not None
        if is_capturing(self._store.device):
            raise RuntimeError("a CUDA graph cannot hold the sweep of a host table's optimizer")
        self.make_ready()
        if trained not in self._trained:
            self._trained[trained] = {at: rows for at, rows in self.tables.items() if at in trained}
        sweep_where_due(self.saving.state, self._trained[trained], fault)

    @property
    def screens(self) -> bool:
        """Whether a step's entries must pass through `screen`."""
        return self._marking.screens

    def screen(
        self, saved: SavedLookup, occurrences: Tensor | None, trained: frozenset[int], step: int
    ) -> Tensor:
        """Count the ids that have no row, and leave out those that are not admitted yet.

        An entry stands for so many `occurrences`, or one. A `step` that comes again counts nothing.
        """
        self.saving.note_step()
        screen = partial(self._marking.screen, self._cache(), trained, saved.faults.tensor, step)
        if occurrences is None:
            return screen(saved.entries)
        return screen(saved.entries.repeat_interleave(occurrences))[occurrences.cumsum(0) - 1]

    def drop_unborn(self) -> None:
        """After a step failed. `screen` may have drawn rows that must still read as zeros."""
        for rows in self.virtual.values():
            rows.cache.drop_unborn()

    def mark(self, entries: Tensor, trained: frozenset[int], fault: Tensor) -> object:
        """Note that the rows of these sorted entries have changed."""
        self.saving.note_step()
        return self._marking.mark(self._cache(), entries, trained, fault)

    @uninterrupted
    def step(self, update: Callable[[], bool], id_count: int) -> None:
        """`update` changes the slabs, and says whether other gradients are still waiting."""
        self._refuse_capture(self._store.device)
        self._marking.read_clocks()
        with self.turns.streams:
            if not update():
                self._cache().trim()
                self._awaits_step = False
        assert self.saving.state is not None
        self._evictions.after_step(self.saving.state, id_count)

    # Views

    def flush(self) -> None:
        for rows in () if self.saving.is_closed else self.host.values():
            rows.expose()

    def row_states(self, index: int) -> dict[str, Tensor]:
        """Current, writable views of a host table's states."""
        assert self.saving.state is not None
        columns, states = self.host[index].expose(), self.saving.state.rule.states
        return {each.name: columns[state_column(each.name)] for each in states}

    def _cache(self) -> Cache:
        self.make_ready()
        if (cache := self._placement.running_cache()) is None:
            raise RuntimeError("tables on the meta device have no rows; call to_empty() first")
        return cache

    def _refuse_capture(self, device: torch.device) -> None:
        if self.virtual and is_capturing(device):
            raise RuntimeError(
                "a CUDA graph cannot hold virtual tables, which the host must enlarge and date. "
                "It can hold a HostTable"
            )

    def _batch(
        self, cache: Cache, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None
    ) -> Ids:
        layout, first_bags = self._store.storage.layout, None
        _, _, bags, _ = self._forward.plan(layout, indices.numel(), offsets, batch_sizes)
        if batch_sizes is not None:
            sizes = flatten(batch_sizes, len(layout.feature_tables))
            starts = [0, *accumulate(sizes)][: -1 : len(sizes) // len(batch_sizes)]
            first_bags = self._first_bags(cache, tuple(starts))
        if cache.slabs.is_mirrored:
            indices, offsets = indices.cpu(), offsets.cpu()
        assert self._feature_tables is not None
        return Ids(
            indices.contiguous(), offsets.contiguous(), self._feature_tables, first_bags, bags
        )

    def _first_bags(self, cache: Cache, starts: tuple[int, ...]) -> Tensor:
        """The last is kept, since a graph cannot capture the copy."""
        if self._last_starts is None or self._last_starts[0] != starts:
            copy = torch.tensor(starts, device="cpu").to(cache.device, non_blocking=True)
            self._last_starts = starts, copy
        if is_capturing(cache.device):
            cache.slabs.enter_graph(self._last_starts)
        return self._last_starts[1]

    def _vacate(self, tables: Sequence[AnyTable], device: torch.device) -> None:
        in_memory = (rows for rows in self.virtual.values() if rows.durable is None)
        if device.type == "meta" and any(map(len, in_memory)):
            raise ValueError("cached tables that hold rows cannot move to the meta device")
        if device.type == "meta":
            self.saving.store_progress()  # the optimizer is about to lose it
        self._placement.vacate()
        for index, host in self.host.items():
            if isinstance(table := tables[index], HostTable) and table != host.table:
                host.convert(table)
        for rows in self.tables.values():
            rows.move_to(device)
        self._store.slabs = {index: (index, 1) for index in self.tables}
