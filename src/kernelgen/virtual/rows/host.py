"""A dense table in host memory, behind the device's cache."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.stores.dense import DenseStore, Zeros
from kernelgen.stores.records import WEIGHTS, Columns, Field, RecordLayout
from kernelgen.tables.table import HostTable
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.turns import Turns, exclusive


class HostRows(CachedRows):
    table: HostTable

    def __init__(self, table: HostTable, turns: Turns, zeros: Zeros | None) -> None:
        layout = RecordLayout(Field(WEIGHTS, table.dtype, (table.dim,)))
        self.store = DenseStore(table.rows, layout, zeros)
        super().__init__(table, self.store, turns)
        member, rows = self.cache.member, table.cache_rows
        member.behind, member.limit = (
            self.store,
            table.rows // 5 if rows is None else min(rows, table.rows),
        )

    def __len__(self) -> int:
        return self.table.rows

    @exclusive
    def expose(self) -> Columns:
        """The whole table, up to date. No row stays resident, so what is written to it counts."""
        self.turns.owed.finish()
        self._cache.flush()
        if not is_capturing(self.cache.device):  # it may still be writing through a mapped view
            synchronize(self.cache.device)
        return self.store.columns

    def expose_if_replaced(self, parameter: Tensor | None) -> None:
        """A parameter that has been replaced is about to be copied to the table."""
        if parameter is not None and parameter.data_ptr() != self.store.columns[WEIGHTS].data_ptr():
            self.expose()

    def set_states(self, states: Sequence[Field]) -> None:
        """After `expose`. As for any dense table, a new optimizer starts from zeros."""
        super().set_states(())
        super().set_states(states)

    def convert(self, table: HostTable) -> None:
        """After `expose`."""
        self.table, layout = table, self.cache.layout
        self.cache.set_layout(replace(layout, weights=layout.weights._replace(dtype=table.dtype)))
