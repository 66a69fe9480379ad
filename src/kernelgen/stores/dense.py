"""Rows in plain tensors on the host, which a `HostTable` lends out as its weights and states."""

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from kernelgen.stores.base import Store
from kernelgen.stores.records import HISTORY, Columns, RecordLayout


def _zeros_in_own_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory is pinned by the page, so it must share none with another tensor."""
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(
            f"the host has no room for {size / 2**30:,.1f} GiB of a HostTable's {shape[0]:,} rows. "
            "A VirtualTable holds only the rows that are trained, and can keep them on disk"
        ) from None
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class DenseStore(Store):
    """An id is a row number, and every row exists."""

    def __init__(self, rows: int, layout: RecordLayout) -> None:
        self.rows = rows
        self.columns: Columns = {}
        self.set_layout(layout)
        self.columns[HISTORY].fill_(1)

    def set_layout(self, layout: RecordLayout) -> None:
        old, columns = self.columns, {}
        for name, dtype, shape in layout.fields:
            if name in old and old[name].dtype == dtype:
                columns[name] = old[name]
            else:
                new = columns[name] = _zeros_in_own_pages((self.rows, *shape), dtype)
                if name in old:
                    new.copy_(old[name])
        self.columns, self.layout = columns, layout

    def get(self, ids: Tensor) -> Tensor:
        return self.layout.gather(self.columns, ids)

    def put(self, ids: Tensor, records: Tensor) -> None:
        self.layout.scatter(records, self.columns, ids)

    def erase(self, ids: Tensor) -> None:
        raise TypeError("a dense table's rows cannot be erased")

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        stop = min(last + 1, self.rows)
        for start in range(max(first, 0), stop, self.chunk_rows):
            yield torch.arange(start, min(start + self.chunk_rows, stop), device="cpu")

    @property
    def memory_bytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())
