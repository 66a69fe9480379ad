"""Rows on one device, each in a slot, with the hash index that finds them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import CELL, Index
from kernelgen.runtime.interrupts import finishing
from kernelgen.runtime.loader import load
from kernelgen.runtime.memory import allocate
from kernelgen.stores.records import HISTORY, UPDATES, Columns, RecordLayout
from kernelgen.stores.tensors import where

IDS = "ids"
_VACANT = -1


class Slab:
    """`used` holds the stamp of each row's last use, and `dirty` whether its store is behind."""

    def __init__(self, layout: RecordLayout) -> None:
        self.layout = layout
        self.device = torch.device("cpu")
        self.capacity = 0
        self.columns: Columns = {}
        self.used = self._free = torch.empty(0, dtype=torch.int64, device="cpu")
        self.dirty = self.used.bool()
        self.cells = self.used.view(0, len(CELL.fields))
        self._cells_taken = 0
        self.move(1, self.device, {})

    def move(self, capacity: int, device: torch.device, lent: Mapping[str, Tensor]) -> None:
        """Keep the rows in their slots, in other memory: the `lent` columns, or else its own."""
        kept = min(capacity, self.capacity)

        def moved(old: Tensor | None, new: Tensor) -> Tensor:
            if old is None or not _is_like(old, new.dtype, new.shape[1:]):
                new[:kept] = 0
            elif old.data_ptr() != new.data_ptr():
                new[:kept] = old[:kept]
            return new

        columns = {}
        for name, dtype, shape in ((IDS, torch.int64, ()), *self.layout.fields):
            new = lent.get(name)
            if new is None or not _is_like(new, dtype, shape):
                new = allocate((capacity, *shape), dtype, device)
            columns[name] = moved(self.columns.get(name), new)
        columns[HISTORY][kept:] = 0
        self.columns = columns
        if (capacity, device) == (self.capacity, self.device):
            return
        used = moved(self.used, allocate((capacity,), torch.int64, device).fill_(_VACANT))
        dirty = moved(self.dirty, torch.zeros(capacity, dtype=torch.bool, device=device))
        cells = allocate((2 * capacity + 8, len(CELL.fields)), torch.int64, device)

        def switch() -> None:
            self.used, self.dirty, self.cells = used, dirty, cells
            self.capacity, self.device, self._free = capacity, device, where(used == _VACANT)
            vars(self).pop("kernels", None)
            self._reindex()

        finishing(switch)

    @cached_property
    def kernels(self) -> ModuleType:
        return load(Index(), self.device)

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    @property
    def ids(self) -> Tensor:
        return self.columns[IDS]

    @property
    def updates(self) -> Tensor:
        return self.columns[HISTORY][:, UPDATES]

    @property
    def occupied(self) -> Tensor:
        return self.used != _VACANT

    @property
    def needed_capacity(self) -> int:
        """The least that leaves every row in its slot."""
        return int(where(self.occupied)[-1]) + 1 if len(self) else 1

    @property
    def bytes(self) -> int:
        own = (self.used, self.dirty, self.cells, self._free, *self.columns.values())
        return sum(tensor.nbytes for tensor in own)

    def find(self, ids: Tensor) -> Tensor:
        """The slot of each id, or -1."""
        slots: Tensor = self.kernels.find(self.cells, ids.to(self.device).contiguous())
        return slots

    def occupy(self, ids: Tensor, stamp: int) -> Tensor:
        """Give free slots to ids that are distinct and absent."""
        if 10 * (self._cells_taken + len(ids)) > 7 * len(self.cells):
            self._reindex()
        ids = ids.to(self.device).contiguous()
        slots, self._free = self._free[: len(ids)], self._free[len(ids) :]
        self.kernels.insert(self.cells, ids, slots)
        self._cells_taken += len(ids)
        self.ids.index_copy_(0, slots, ids)
        self.used.index_fill_(0, slots, stamp)
        return slots

    def vacate(self, slots: Tensor) -> None:
        ids, free = self.ids.index_select(0, slots), torch.cat([slots, self._free])

        def forget() -> None:
            self.kernels.erase(self.cells, ids)
            self.used.index_fill_(0, slots, _VACANT)
            self.dirty.index_fill_(0, slots, False)
            self._free = free

        finishing(forget)

    def read(self, slots: Tensor) -> Tensor:
        return self.layout.gather(self.columns, slots)

    def write(self, slots: Tensor, records: Tensor) -> None:
        self.layout.scatter(records, self.columns, slots)

    def clear(self, slots: Tensor) -> None:
        for field in self.layout.fields:
            self.columns[field.name].index_fill_(0, slots, 0)

    def _reindex(self) -> None:
        """Erased cells are not reused, so from time to time the index is built anew."""
        slots = where(self.occupied)
        self.cells.zero_()
        if len(slots):
            self.kernels.insert(self.cells, self.ids.index_select(0, slots), slots)
        self._cells_taken = len(slots)


def _is_like(column: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return column.dtype == dtype and column.shape[1:] == tuple(shape)
