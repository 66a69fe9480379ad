"""A second cache, in host memory, between a device's slab and a store."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelgen.stores.base import Store
from kernelgen.stores.records import exists
from kernelgen.stores.tensors import where
from kernelgen.tables.table import MAX_SLOTS
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.member import Member
from kernelgen.virtual.slabs import Slabs
from kernelgen.virtual.table_cache import TableCache


class HostCache(TableCache):
    """It keeps what is read through it and what is written to it: `limit` rows, or else all."""

    def __init__(self, store: Store, limit: int | None) -> None:
        super().__init__(Member(store.layout, store, limit, reads_zeros=True))
        self._store = store
        slabs = Slabs({0: self.member}, [((0,), MAX_SLOTS)], 1, torch.device("cpu"), None)
        cache = Cache(slabs)
        self.current_cache, self.on_change = cache.ready, cache.reload

    def start_fetch(self, ids: Tensor) -> Callable[[], Tensor]:
        slab = self._slab()
        assert slab is not None
        slots = slab.directory.locate(0, ids)
        hits, misses = where(slots >= 0), where(slots < 0)
        finish = self._store.start_fetch(ids[misses]) if len(misses) else None

        def assemble() -> Tensor:
            records = slab.read(slots.clamp(min=0))
            if finish is not None:
                records[misses] = finish()
            used = torch.cat([hits, misses[exists(records)[misses]]])
            self.put(ids[used], records[used], is_dirty=False)
            return records

        return assemble

    def fetch(self, ids: Tensor) -> Tensor:
        return self.start_fetch(ids)()
