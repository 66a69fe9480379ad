"""Keeps a module's cache on the module's device, in the memory that its kernels work on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from kernelgen.genscript.operators.virtual import MAX_TABLES, OPERATOR, TALLY, Home
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.stores.records import WEIGHTS, Columns, RecordLayout, state_column
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import FIRST_ID, LAST_ID, Table
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.member import Member
from kernelgen.virtual.sharing import Group, share_slabs
from kernelgen.virtual.slab import IDS
from kernelgen.virtual.slabs import Loan, Slabs
from kernelgen.virtual.table_cache import TableCache


class Lender:
    """Gives slabs their place among the module's weights and optimizer states."""

    def __init__(self, store: TableStore) -> None:
        self.store = store
        self.state: OptimizerState | None = None

    def __call__(self, slabs: Sequence[tuple[tuple[int, ...], int]]) -> Loan:
        self.store.resize_slabs({at: (tables[0], rows) for tables, rows in slabs for at in tables})
        storage, state = self.store.storage, self.state
        if state is not None and state.layout is not storage.layout:
            state.follow(storage.layout)
        lent: list[Columns] = []
        for (index, *_), _ in slabs:
            group, place = storage.layout.locate(index)
            ids = storage.row_ids[group]
            assert ids is not None
            lent.append({IDS: place.rows(ids), WEIGHTS: storage.table(index)})
            if state is not None:
                lent[-1] |= {state_column(name): s for name, s in state.of_rows(index).items()}
        return Loan(lent, storage.layout)


class Placement:
    """A change of device or of layout is only noted. The next use of the cache follows it."""

    def __init__(self, store: TableStore, members: Mapping[int, Member]) -> None:
        if len(store.tables) > MAX_TABLES:
            raise ValueError(f"a module with cached tables has at most {MAX_TABLES:,} tables")
        self.lender, self._members = Lender(store), members
        self._cache: Cache | None = None
        self._is_outdated, self._is_closed = True, False
        self._in_graphs: list[Slabs] = []

    def note_change(self) -> None:
        self._is_outdated = True

    def cache(self) -> Cache | None:
        """Up to date, and with no prefetch under way."""
        cache = self.running_cache()
        return cache and cache.ready()

    def running_cache(self) -> Cache | None:
        if self._is_outdated and not self._is_closed and self._is_placed():
            self._update()
        return self._cache

    @atomic_no_grad
    def vacate(self) -> None:
        """Take every row out of the cache, and drop that. Nothing changes if this fails."""
        if (cache := self._cache) is None:
            return
        held = {}
        for table, slab in cache.ready().slabs.of.items():
            # The slab's own layout, since the member may have a new one already.
            view = _view(cache, table, replace(self._members[table], layout=slab.layout))
            if slab.home in (Home.NONE, Home.ARENA):
                held[table] = [
                    (ids, view.get(ids), slab.layout) for ids in view.ids(FIRST_ID, LAST_ID)
                ]
            else:
                view.flush()
        self._drop(cache)
        for table, rows in held.items():
            self._members[table].unplaced += rows

    def close(self) -> None:
        if self._cache is not None:
            cache = self._cache.ready()
            for slab in cache.slabs.all:
                if slab.home is Home.DENSE:  # the weights stay in the module's parameter
                    cache.empty(slab)
            self._drop(cache)
        self._is_closed = True

    def _drop(self, cache: Cache) -> None:
        tallies = cache.slabs.tallies.tolist()
        if cache.slabs.was_captured:
            cache.slabs.outdate()
            self._in_graphs.append(cache.slabs)
        self._cache, self._is_outdated = None, True
        for table, member in self._members.items():
            member.earlier_tallies.update(dict(zip(TALLY.fields, tallies[table], strict=True)))

    @atomic_no_grad
    def _update(self) -> None:
        store, groups = self.lender.store, self._groups()
        if self._cache is not None and self._cache.slabs.groups != groups:
            self.vacate()
        if self._cache is None:
            slabs = Slabs(self._members, groups, len(store.tables), store.device, self.lender)
            self._cache = Cache(slabs)
        cache = self._cache
        cache.reload()
        for table, member in self._members.items():
            while member.unplaced:
                ids, records, layout = member.unplaced[-1]
                _view(cache, table, member).put(ids, _converted(records, layout, member.layout))
                member.unplaced.pop()
        self._is_outdated = False

    def _is_placed(self) -> bool:
        store = self.lender.store
        return hasattr(store, "storage") and store.device.type != "meta"

    def _groups(self) -> list[Group]:
        store = self.lender.store
        backend = backend_for(store.device)
        plain = (each for at, each in enumerate(store.tables) if at not in self._members)
        other_keys = sum(table.rows + 1 for table in plain if isinstance(table, Table))
        runs_ahead = backend.is_asynchronous and backend in OPERATOR.backends
        return share_slabs(self._members, other_keys, runs_ahead)


def _view(cache: Cache, table: int, member: Member) -> TableCache:
    view = TableCache(member)
    view.table, view.current_cache = table, cache.ready
    return view


def _converted(records: Tensor, old: RecordLayout, new: RecordLayout) -> Tensor:
    """The states of another optimizer start as zeros."""
    if old == new:
        return records
    converted, kept = new.blank(len(records)), RecordLayout(new.weights).words
    converted[:, :kept] = records[:, :kept]
    return converted
