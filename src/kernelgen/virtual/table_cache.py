"""One table's rows as a store, whether each is resident or at home."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kernelgen.genscript.backends import CPU
from kernelgen.genscript.operators.virtual import TALLY, Caching, Home
from kernelgen.runtime.loader import load_for
from kernelgen.stores.base import NoStore, Store
from kernelgen.stores.records import Columns, RecordLayout
from kernelgen.stores.tensors import distinct, pieces, where
from kernelgen.tables.first_weights import FirstWeights
from kernelgen.virtual.arena import ArenaRows
from kernelgen.virtual.cache import Cache, Ids
from kernelgen.virtual.member import Member
from kernelgen.virtual.sightings import from_tensor, to_tensor
from kernelgen.virtual.slab import Slab


class TableCache(Store):
    """Changes reach a store through its queue, so they do not fail. `wait_for_room` comes first."""

    def __init__(self, member: Member) -> None:
        self.member, self.table = member, 0
        self.device = torch.device("cpu")  # of the module
        # Its owner sets these two. There is no cache on the meta device.
        self.current_cache: Callable[[], Cache | None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None

    @property
    def layout(self) -> RecordLayout:  # type: ignore[override]
        return self.member.layout

    def get(self, ids: Tensor) -> Tensor:
        if (slab := self._slab()) is None:
            return self._home(slab).get(ids)
        slots = slab.directory.locate(self.table, ids)
        absent = where(slots < 0).cpu()
        if len(absent) == len(ids):
            return self._home(slab).get(ids)
        records = slab.read(slots.clamp(min=0))
        if len(absent):
            records[absent] = self._home(slab).get(ids[absent])
        return records

    def absent(self, ids: Tensor) -> Tensor:
        """Those that are not resident."""
        slab = self._slab()
        return ids if slab is None else ids[slab.directory.locate(self.table, ids).cpu() < 0]

    def put(self, ids: Tensor, records: Tensor, is_dirty: bool = True) -> None:
        """Make the rows resident, though others may have to leave."""
        if (cache := self.current_cache()) is None:
            raise RuntimeError("tables on the meta device take no rows; call to_empty() first")
        size, slab = self.chunk_rows, cache.slabs.of[self.table]
        shape = torch.tensor([0, 0, self.table], device=cache.device)
        for part, values in zip(pieces(ids, size), pieces(records, size), strict=True):
            batch = Ids(part.to(cache.device).contiguous(), shape[:2], shape[2:])
            try:
                ((slots, _),) = cache.resolve([batch], is_write=True)
                slab.write(slots, values)
                if is_dirty:
                    slab.directory.dirty[slots] = True
            except BaseException:  # a slot that was not filled would hide the row in the store
                cache.forget_slots()
                slab.directory.vacate(where(slab.directory.occupied & ~slab.directory.dirty))
                raise
        cache.trim(waits_for_stores=False)

    def write(self, ids: Tensor, records: Tensor) -> None:
        """`put`, for rows that are not worth displacing others if they can go home directly."""
        slab, member = self._slab(), self.member
        if slab is None or member.behind is None or member.limit is None:
            return self.put(ids, records)
        slots = slab.directory.locate(self.table, ids)
        if (is_here := (slots >= 0).cpu()).any():
            slab.write(slots[slots >= 0], records[is_here])
            slab.directory.dirty[slots[slots >= 0]] = True
            ids, records = ids[~is_here], records[~is_here]
        if len(ids):
            member.behind.put(ids, records)

    def erase(self, ids: Tensor) -> None:
        slab = self._slab()
        self._home(slab).erase(ids)
        if slab is not None:
            slots = slab.directory.locate(self.table, ids)
            self._vacate(slab, slots[slots >= 0])

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        own = torch.empty(0, dtype=torch.int64, device="cpu")
        if (slab := self._slab()) is not None:
            own = slab.directory.ids[self._dirty_slots(slab)]  # its home has the clean ones
            own = own[(own >= first) & (own <= last)].sort().values.cpu()
        for chunk in self._home(slab).ids(first, last):
            taken = int(torch.searchsorted(own, chunk[-1], right=True))
            yield from pieces(distinct(torch.cat([own[:taken], chunk])), self.chunk_rows)
            own = own[taken:]
        yield from pieces(own, self.chunk_rows)

    def rewrite_resident(self, change: Callable[[Columns], None]) -> None:
        """Let `change` work in place on each resident row that exists, on the module's device."""
        if (slab := self._slab()) is None or slab.home is Home.DENSE:
            return
        for slots in pieces(
            where(slab.directory.owned_by(self.table) & slab.existing), self.chunk_rows
        ):
            rows = {name: column[slots].to(self.device) for name, column in slab.columns.items()}
            change(rows)
            for name, column in slab.columns.items():
                column[slots] = rows[name].to(slab.device)
            slab.directory.dirty[slots] = True
            slab.push(slots)

    def flush(self) -> None:
        slab, store, size = self._slab(), self.member.behind, self.chunk_rows
        if store is None:
            return
        if slab is not None and slab.home is Home.STORE:
            slots = self._dirty_slots(slab)
            ids, order = slab.directory.ids[slots].sort()
            for part, own in zip(pieces(ids.cpu(), size), pieces(slots[order], size), strict=True):
                store.wait_for_room()
                store.put(part, slab.read(own))
                slab.directory.dirty[own] = False
                self.member.earlier_tallies["written"] += len(part)
        store.flush()

    def forget(self) -> None:
        slab = self._slab()
        self._home(slab).forget()
        if slab is not None:
            self._vacate(slab, where(slab.directory.owned_by(self.table)))

    def wait_for_room(self) -> None:
        if self.member.behind is not None:
            self.member.behind.wait_for_room()

    def set_layout(self, layout: RecordLayout) -> None:
        """A host table must have been flushed."""
        if self.member.behind is not None:
            self.member.behind.set_layout(layout)
        self.member.layout = layout
        self.on_change()

    def set_first_weights(self, first_weights: FirstWeights) -> None:
        if first_weights == self.member.first_weights:
            return
        self.member.first_weights = first_weights
        if (cache := self.current_cache()) is not None:
            cache.slabs.redescribe(self.table)
            self.drop_unborn()

    def drop_unborn(self) -> None:
        """Free the slots of the ids that have only been read."""
        if (slab := self._slab()) is not None:
            self._vacate(slab, where(slab.directory.owned_by(self.table) & ~slab.existing))

    @property
    def sightings(self) -> bytes:
        """The counters by which ids are admitted, if there are any."""
        counters = self.member.sightings
        return b"" if counters is None else from_tensor(counters)

    def set_sightings(self, counts: bytes) -> None:
        self.member.sightings = to_tensor(counts)
        if (cache := self.current_cache()) is not None:
            cache.slabs.gates = None

    def draw(self, ids: Tensor) -> Tensor:
        """Their first weights, in fp32."""
        cache, width = self.current_cache(), self.layout.weights.length
        kernels = load_for(Caching(), CPU) if cache is None else cache.slabs.kernels
        ids = ids if cache is None else ids.to(cache.device)
        rows: Tensor = kernels.draw(ids.contiguous(), width, *self.member.first_weights)
        return rows

    def tally(self, name: str) -> int:
        """Waits for the device."""
        cache, earlier = self.current_cache(), self.member.earlier_tallies[name]
        if cache is None:
            return earlier
        return earlier + int(cache.slabs.tallies[self.table, TALLY.fields.index(name)])

    @property
    def resident_rows(self) -> int:
        cache = self.current_cache()
        return int(cache.slabs.of[self.table].directory.owned_by(self.table).sum()) if cache else 0

    @property
    def memory_bytes(self) -> int:
        """Tables that share a slab count equal parts of it."""
        cache, behind = self.current_cache(), self.member.behind
        slab = None if cache is None else cache.slabs.of[self.table]
        return (slab.bytes // len(slab.members) if slab else 0) + (
            behind.memory_bytes if behind else 0
        )

    def _slab(self) -> Slab | None:
        """A host table's is emptied, since its home can be read and written as it is."""
        if (cache := self.current_cache()) is None:
            return None
        slab = cache.slabs.of[self.table]
        if slab.home is Home.DENSE:
            cache.empty(slab)
        return slab

    def _home(self, slab: Slab | None) -> Store:
        if slab is not None and slab.home is Home.ARENA:
            return ArenaRows(slab.arena, self.table)
        return self.member.behind or NoStore(self.layout)

    def _dirty_slots(self, slab: Slab) -> Tensor:
        return where(slab.directory.owned_by(self.table) & slab.directory.dirty)

    def _vacate(self, slab: Slab, slots: Tensor) -> None:
        if len(slots) and (cache := self.current_cache()) is not None:
            cache.forget_slots()
            slab.directory.vacate(slots)
