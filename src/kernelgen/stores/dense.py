"""Rows in plain tensors on the host, which a `HostTable` lends out as its weights and states."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kernelgen.runtime.memory import zeros_in_own_pages
from kernelgen.stores.base import Store
from kernelgen.stores.records import HISTORY, Columns, Field, RecordLayout
from kernelgen.stores.tensors import put_rows

Zeros = Callable[[Field], Tensor]


class DenseStore(Store):
    """An id is a row number, and every row exists, so none has a history.

    `zeros` makes a column, if that is not to have pages of its own.
    """

    def __init__(self, rows: int, layout: RecordLayout, zeros: Zeros | None = None) -> None:
        self.rows, self._shared_zeros = rows, zeros
        self.columns: Columns = {}
        self.set_layout(layout)

    def set_layout(self, layout: RecordLayout) -> None:
        old, columns = self.columns, {}
        for name, dtype, shape in layout.fields[1:]:
            if name in old and old[name].dtype == dtype:
                columns[name] = old[name]
            else:
                new = columns[name] = self._zeros(Field(name, dtype, shape))
                if name in old:
                    new.copy_(old[name])
        self.columns, self.layout = columns, layout

    def get(self, ids: Tensor) -> Tensor:
        records = self.layout.blank(len(ids)).fill_(1)
        for name, view in self._stored_views(records):
            view.copy_(self.columns[name].index_select(0, ids))
        return records

    def put(self, ids: Tensor, records: Tensor) -> None:
        for name, view in self._stored_views(records):
            put_rows(self.columns[name], ids, view)

    def erase(self, ids: Tensor) -> None:
        raise TypeError("a dense table's rows cannot be erased")

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        stop = min(last + 1, self.rows)
        for start in range(max(first, 0), stop, self.chunk_rows):
            yield torch.arange(start, min(start + self.chunk_rows, stop), device="cpu")

    @property
    def memory_bytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def _stored_views(self, records: Tensor) -> list[tuple[str, Tensor]]:
        return [each for each in self.layout.split(records).items() if each[0] != HISTORY]

    def _zeros(self, field: Field) -> Tensor:
        try:
            if self._shared_zeros is not None:
                return self._shared_zeros(field)
            return zeros_in_own_pages((self.rows, *field.shape), field.dtype)
        except MemoryError as error:
            raise MemoryError(
                f"{error} of a HostTable's {self.rows:,} rows. A VirtualTable holds only the rows "
                "that are trained, and can keep them on disk"
            ) from None
