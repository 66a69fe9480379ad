"""The part of an embedding module that keeps its virtual and host tables' rows resident."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from threading import RLock
from typing import Any, SupportsIndex, TypeVar
from weakref import proxy

import torch
from torch import Tensor, nn

from kernelgen.runtime.devices import is_capturing
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.stores.records import WEIGHTS, state_column
from kernelgen.tables.forward import ForwardPass, Reader
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.options import AnyTable
from kernelgen.tables.parameter import HostParameter
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.tables.storage import Storage
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import MAX_SLOTS, HostTable
from kernelgen.tables.variable_batch import BatchSizes, flatten
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torch_compat.modules import parameters_of
from kernelgen.virtual.commits import open_tables
from kernelgen.virtual.evictions import Evictions
from kernelgen.virtual.pinning import Pinning
from kernelgen.virtual.resolver import Resolver
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.rows.host import HostRows
from kernelgen.virtual.saving import Saving, state_fields
from kernelgen.virtual.slab import IDS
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
            self.host = {at: HostRows(each, self.turns) for at, each in host.items()}
            virtual = {at: each for at, each in tables.items() if isinstance(each, VirtualTable)}
            opened = open_tables(list(virtual.values()), self.turns)
            self.virtual = dict(zip(virtual, opened, strict=True))
        self.tables: dict[int, CachedRows] = dict(sorted({**self.host, **self.virtual}.items()))
        self._pinning = Pinning()
        self._evictions = Evictions(self.virtual.values(), self.turns)
        self.saving = Saving(self.tables, self.turns, partial(RowCache.make_ready, proxy(self)))
        self._state: OptimizerState | None = None
        self._resolver: Resolver | None = None  # there is none on the meta device
        self._is_moving = self._may_exceed_limits = self.speculates = False
        self._missed = True
        for index, rows in self.tables.items():
            rows.cache.pins = self._pinning.pins
            rows.cache.lender = partial(self._resize, index)

    @exclusive
    def exclusively(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return function(*arguments)

    # Moves

    @exclusive
    def prepare_move(self, tables: Sequence[AnyTable], device: torch.device) -> dict[int, Tensor]:
        """Size the slabs for `device`. Returns what each cached table's parameter is to show."""
        for index, rows in self.virtual.items():
            if tables[index].dtype != rows.table.dtype:
                raise TypeError(
                    f"virtual table {rows.name!r} keeps its type, {rows.table.dtype}. To convert "
                    "it, load its state_dict() into a table of the other type"
                )
        if not self._store.slab_rows or (tuple(tables), device) != (
            self._store.tables,
            self._store.device,
        ):
            self._size_slabs(tables, device)
        parameters = parameters_of(self._store.holder)
        shown = {at: rows.weights_for(parameters.get(rows.name)) for at, rows in self.host.items()}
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
        if store.device.type == "meta" or self.saving.is_closed:
            self._resolver = None
            return
        if self._resolver is None or self._resolver.device != store.device:
            if self._resolver is None:
                self.saving.resume()  # the meta device kept none of it
            self._resolver = Resolver(self.tables, store.feature_tables, store.device)
            self.turns.streams.follow(store.device)
            # A second try would count a skipped id twice.
            self.speculates = store.device.type == "cuda" and self._forward.bad_ids != "skip"
        self._bind_slabs()

    @exclusive
    def attach(self, state: OptimizerState) -> None:
        """Virtual rows keep their states, so the optimizer takes over their step count too."""
        for rows in self.tables.values():
            rows.check_states(state_fields(state, rows))
        self.saving.store_progress()
        for virtual in self.virtual.values():
            virtual.check_rule(state.rule)
        for rows in self.tables.values():
            rows.set_states(state_fields(state, rows))
        for virtual in self.virtual.values():
            virtual.rule = state.rule
        self._state = self.saving.state = state
        self._pinning.held.clear()
        self.saving.resume()
        self._bind_slabs()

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
        resolver, first_bags = self._begin(indices, offsets, batch_sizes)
        with self.turns.streams:
            offsets, stamp = offsets.contiguous(), self._pinning.begin_lookup()
            self._may_exceed_limits = True
            found = resolver.find(indices.contiguous(), offsets, first_bags, stamp)
            batch = found.slots, offsets, sample_weights, batch_sizes, output_dtype, saves, reader
            # After a batch of hits, a GPU starts on the next before the host knows of any miss.
            is_early = self.speculates and not self._missed
            result = self._forward.run(self._store.storage, *batch) if is_early else None
            self._missed = resolver.complete(found)
            if result is None or self._missed:
                result = self._forward.run(self._store.storage, *batch)
            if result[1] is None:
                self._trim()
            else:
                self._pinning.await_backward(result[1], stamp)
            return result

    def prefetch(self, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None) -> None:
        with self.turns.lock, self.turns.streams:
            resolver, first_bags = self._begin(indices, offsets, batch_sizes)
            self._pinning.settle()
            batch = indices.contiguous(), offsets.contiguous(), first_bags
            resolver.prefetch(resolver.find(*batch, self._pinning.pins.stamp, counted=False))

    # Training

    def reach_backward(self, saved: SavedLookup) -> None:
        """Raises if the lookup's rows may have left their slots."""
        with self.turns.lock:
            self._pinning.reach_backward(saved)

    def hold(self, saved: SavedLookup) -> None:
        """Keep a lookup's rows in their slots until `release`."""
        self._pinning.reach_backward(saved)
        self._pinning.held.append(saved.stamp)

    def release(self) -> None:
        """No gradient is waiting any more."""
        if self._may_exceed_limits or self._pinning.held:
            self._pinning.held.clear()
            self._trim()

    def refuse_gradients(self, tables: Collection[int]) -> None:
        if cached := self.tables.keys() & tables:
            raise RuntimeError(
                f"table {self.tables[min(cached)].name!r} has no gradient tensor, so it takes no "
                "gradient hook, and only a fused optimizer can train it. Attach one from "
                "kernelgen.optim, or freeze the table with requires_grad_(False)"
            )

    def make_ready(self) -> None:
        """Bring the slabs up to date, before a kernel uses them."""
        if self.saving.is_closed:
            raise RuntimeError("these tables are closed")
        if self._is_moving:  # it ran out of memory half way
            self.exclusively(self._bind_slabs)
        for rows in self.host.values():
            if rows.is_exposed:
                rows.refresh()
        if self.turns.owed:
            self.exclusively(self.turns.owed.finish)

    @exclusive
    def sweep(self, trained: Collection[int], fault: Tensor) -> None:
        assert self._state is not None
        self.make_ready()
        tables = {index: rows for index, rows in self.tables.items() if index in trained}
        sweep_where_due(self._state, tables, fault)

    def mark(self, entries: Tensor, trained: Collection[int], fault: Tensor) -> object:
        """Note that the rows of these sorted entries have changed."""
        assert self._resolver is not None
        self.saving.note_step()
        return self._resolver.mark(entries, trained, fault)

    @uninterrupted
    def step(self, update: Callable[[], bool], applied: SavedLookup) -> None:
        """`update` changes the slabs, and says whether other gradients are still waiting."""
        with self.turns.streams:
            self.make_ready()
            is_waiting = update()
            self._pinning.count_step(applied)
            if not is_waiting:
                self.release()
        assert self._state is not None
        self._evictions.after_step(self._state, applied.entries.numel())

    # Views and saving

    def flush(self) -> None:
        for rows in () if self.saving.is_closed else self.host.values():
            rows.expose()

    def guarded(self, views: list[Tensor]) -> list[Tensor]:
        """The list that `bags.weights` gives."""
        return _Weights(views, {index: rows.name for index, rows in self.virtual.items()})

    def row_states(self, index: int) -> dict[str, Tensor]:
        """Current, writable views of a host table's states."""
        assert self._state is not None
        columns = self.host[index].expose()
        return {each.name: columns[state_column(each.name)] for each in self._state.rule.states}

    def _begin(
        self, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None
    ) -> tuple[Resolver, Sequence[int] | int]:
        """Also gives each feature's first bag, or else the batch size that all features share."""
        layout = self._store.storage.layout
        if is_capturing(layout.device):  # first, since a wait for another stream would fail
            raise RuntimeError("a CUDA graph cannot hold cached tables: the host serves misses")
        self._forward.faults.record(layout.device).poll()
        self.make_ready()
        if self._resolver is None:
            raise RuntimeError("tables on the meta device have no rows; call to_empty() first")
        _, _, batch, _ = self._forward.plan(layout, indices.numel(), offsets, batch_sizes)
        if batch_sizes is None:
            return self._resolver, batch
        sizes = flatten(batch_sizes, len(layout.feature_tables))
        return self._resolver, [0, *accumulate(sizes)][: -1 : len(sizes) // len(batch_sizes)]

    def _trim(self) -> None:
        """Unpin the lookups that are done with, and bring each cache back within its limit."""
        if self._may_exceed_limits and not self.saving.is_closed:
            self._pinning.settle()
            for rows in self.tables.values():
                if rows.cache.is_oversized:
                    rows.trim()
            self._may_exceed_limits = self._pinning.pins.floor < self._pinning.pins.stamp

    def _size_slabs(self, tables: Sequence[AnyTable], device: torch.device) -> None:
        if device.type == "meta" and any(len(rows.cache.slab) for rows in self.tables.values()):
            raise ValueError("cached tables that hold rows cannot move to the meta device")
        for index, host in self.host.items():
            if isinstance(table := tables[index], HostTable) and table != host.table:
                host.convert(table)
        self._pinning.forget_awaited()
        self._pinning.settle()
        for rows in self.tables.values():
            rows.move_to(device)
        needed = {index: rows.cache.slab.needed_capacity for index, rows in self.tables.items()}
        self._store.slab_rows = needed

    def _resize(self, index: int, capacity: int) -> None:
        """Slabs of one type move together, so the others that will soon grow do it now."""
        if self._resolver is None:
            raise RuntimeError("tables on the meta device take no rows; call to_empty() first")
        capacities, is_growing = {}, capacity > self.tables[index].cache.slab.capacity
        for other, rows in self.tables.items():
            slab, limit = rows.cache.slab, rows.cache.limit
            is_filling = is_growing and 4 * len(slab) > 3 * slab.capacity
            has_room = 4 * slab.capacity < (MAX_SLOTS if limit is None else limit)
            capacities[other] = slab.capacity * (2 if is_filling and has_room else 1)
        self._pinning.pins.horizon = self._pinning.pins.stamp
        self._is_moving = True  # so that the next call finishes the move, if this one is cut short
        self._store.resize_slabs(capacities | {index: capacity})
        self._bind_slabs()

    def _bind_slabs(self) -> None:
        """Move each slab's rows to where the kernels look for them."""
        if self._resolver is None:
            return
        self._is_moving, storage, state = True, self._store.storage, self._state
        if state is not None and state.layout is not storage.layout:
            state.follow(storage.layout)
        for index, rows in self.tables.items():
            group, place = storage.layout.locate(index)
            ids = storage.row_ids[group]
            assert ids is not None
            columns = {IDS: place.rows(ids), WEIGHTS: storage.table(index)}
            if state is not None:
                columns |= {state_column(name): each for name, each in state.of_rows(index).items()}
            rows.cache.slab.move(place.table.rows, storage.layout.device, columns)
        self._resolver.follow(storage.layout)
        self._is_moving = False


class _Weights(list[Tensor]):
    """A virtual table's place is held by an empty tensor, so that loops pass over it."""

    def __init__(self, views: list[Tensor], virtual: dict[int, str]) -> None:
        super().__init__(views)
        self._virtual = virtual

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(index, SupportsIndex) and (name := self._virtual.get(int(index) % len(self))):
            raise TypeError(f"a virtual table has no dense view; use bags.virtual_table({name!r})")
        return found
