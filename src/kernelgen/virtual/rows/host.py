"""A dense table in host memory, behind the device's cache."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.stores.dense import DenseStore
from kernelgen.stores.records import WEIGHTS, Columns, Field, RecordLayout
from kernelgen.stores.tensors import pieces, where
from kernelgen.tables.table import HostTable
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.turns import Turns, exclusive


class HostRows(CachedRows):
    table: HostTable

    def __init__(self, table: HostTable, turns: Turns) -> None:
        layout = RecordLayout(Field(WEIGHTS, table.dtype, (table.dim,)))
        self.store = DenseStore(table.rows, layout)
        limit = table.rows // 5 if table.cache_rows is None else min(table.cache_rows, table.rows)
        super().__init__(table, self.store, limit, turns)
        self.is_exposed = False
        self._pinned_address = 0

    def __len__(self) -> int:
        return self.table.rows

    @exclusive
    def expose(self) -> Columns:
        """The whole table, up to date. What is written to it counts until the next `refresh`."""
        if not self.is_exposed:
            self.cache.flush()
            self.is_exposed = True
        return self.store.columns

    @exclusive
    def refresh(self) -> None:
        cache = self.cache
        for slots in pieces(where(cache.slab.occupied), cache.chunk_rows):
            cache.slab.write(slots, cache.behind.get(cache.slab.ids[slots].cpu()))
        self.is_exposed = False

    def set_states(self, states: Sequence[Field]) -> None:
        """As for any dense table, a new optimizer starts from zeros."""
        self.expose()
        super().set_states(())
        super().set_states(states)

    def weights_for(self, parameter: Tensor | None) -> Tensor:
        """What the module's parameter is to be a view of. One that was replaced is copied there."""
        weights = self.store.columns[WEIGHTS]
        if parameter is not None and parameter.data_ptr() != weights.data_ptr():
            self.expose()
        return weights

    def close(self) -> None:
        """The weights stay in the module's parameter."""
        self.expose()
        super().close()

    def convert(self, table: HostTable) -> None:
        self.expose()
        self.table, layout = table, self.cache.layout
        self.cache.set_layout(replace(layout, weights=layout.weights._replace(dtype=table.dtype)))

    def move_to(self, device: torch.device) -> None:
        """Pins the weights in place: torch's allocator would round up to a power of two."""
        memory = self.store.columns[WEIGHTS].untyped_storage()
        if device.type == "cuda" and memory.data_ptr() != self._pinned_address:
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes(), 0))
            self._pinned_address = memory.data_ptr()
            weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
