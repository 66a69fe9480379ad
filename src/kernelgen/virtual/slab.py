"""The resident rows of one or more tables: a column for each field, and a row to a slot."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import WEIGHTS_TYPES, DType
from kernelgen.genscript.operators.virtual import COLUMN, PLENTY, SLAB, Home
from kernelgen.runtime.memory import allocate, reach
from kernelgen.stores.dense import DenseStore
from kernelgen.stores.records import HISTORY, UPDATES, WORD, Columns, Field
from kernelgen.stores.tensors import put_rows, where
from kernelgen.virtual.arena import Arena, too_many_rows
from kernelgen.virtual.directory import Directory
from kernelgen.virtual.member import Member

IDS = "ids"


class Slab:
    """Its members have one layout and one kind of home, and their limits add up.

    `most` is the capacity that it cannot pass. Where the cache's kernels cannot reach the device,
    they work on columns on the host, and `mirror` has the device's copies.
    """

    def __init__(
        self, members: Mapping[int, Member], most: int, kernels: ModuleType, device: torch.device
    ) -> None:
        self.members, self._kernels, self.device = dict(members), kernels, device
        self._first = next(iter(members.values()))
        self.home, self.layout = self._first.home, self._first.layout
        self.all_rows = sum(member.id_limit or PLENTY for member in members.values())
        self.most = min(most, self.all_rows)
        limits = [member.limit for member in members.values()]
        self.limit = PLENTY if None in limits else min(sum(filter(None, limits)), self.most)
        self.directory, self.arena = (
            Directory(0, kernels, device),
            Arena(self.layout, kernels, device),
        )
        self.columns: Columns = {}
        self.mirror: Columns = {}
        self.emptied_at = -1  # the cache's count of calls, when it last held no row

    @property
    def capacity(self) -> int:
        return self.directory.capacity

    @property
    def first_capacity(self) -> int:
        """A host table's cache never grows to its limit, so that a graph can hold it."""
        return max(self.limit, 1) if self.home is Home.DENSE else 1

    @property
    def is_growing(self) -> bool:
        """Then no row is evicted to make room."""
        return self.capacity < self.limit

    @property
    def existing(self) -> Tensor:
        """Whether each slot has a row that was ever trained or written."""
        return self.directory.occupied & (self.columns[HISTORY][:, UPDATES] > 0)

    @property
    def bytes(self) -> int:
        columns = sum(column.nbytes for column in self.columns.values())
        return columns + self.directory.bytes + self.arena.bytes

    def capacity_for(self, entering: int, together: int) -> int:
        """The size at which `entering` more rows can enter, and `together` be resident at once."""
        capacity, needed = self.capacity, len(self.directory) + entering
        if self.is_growing and 8 * needed > 7 * capacity:
            # The last move comes early, while the old and new slabs together are not too large.
            capacity = max(needed + needed // 4, 2 * capacity)
            capacity = capacity if 2 * capacity < self.limit else self.limit
        if together > capacity:
            capacity = together + together // 4
        needed = min(needed if self.limit > self.most else together, self.all_rows)
        if needed > self.most:
            raise too_many_rows(needed, self.most)
        return min(capacity, self.most)

    def move(self, capacity: int, lent: Mapping[str, Tensor], is_mirrored: bool) -> None:
        """Keep the rows in their slots, in other memory: the `lent` columns, or else its own."""
        layout, kept, columns = self._first.layout, min(capacity, self.capacity), {}
        for name, dtype, shape in (Field(IDS, torch.int64, ()), *layout.fields):
            rows = 0 if name == HISTORY and self.home is Home.DENSE else capacity
            old, new = self.columns.get(name), None if is_mirrored else lent.get(name)
            if old is not None and not _is_like(old, dtype, shape):
                old = None
            if new is None or not _is_like(new, dtype, shape):
                is_kept = old is not None and len(old) == rows
                new = old if is_kept else allocate((rows, *shape), dtype, self.device)
            assert new is not None
            if old is None:
                new[:kept] = 0
            elif old.data_ptr() != new.data_ptr():
                new[:kept] = old[:kept]
            columns[name] = new
        directory, arena = self.directory, self.arena
        if capacity != self.capacity:
            directory = Directory(capacity, self._kernels, self.device, directory)
        if layout != arena.layout:
            arena = arena.converted(layout)
        mirror = {
            name: values
            for name, values in lent.items()
            if is_mirrored and name in columns and values.dtype == columns[name].dtype
        }
        vars(self).update(
            layout=layout, columns=columns, directory=directory, arena=arena, mirror=mirror
        )
        if mirror:
            self.push(where(directory.occupied))

    def read(self, slots: Tensor) -> Tensor:
        return self.layout.gather(self.columns, slots)

    def write(self, slots: Tensor, records: Tensor) -> None:
        self.layout.scatter(records, self.columns, slots)
        self.push(slots)

    def push(self, slots: Tensor) -> None:
        """Copy rows to the mirror, if there is one."""
        for name, copy in self.mirror.items():
            put_rows(copy, slots.to(copy.device), self.columns[name][slots].to(copy.device))

    def pull(self, slots: Tensor) -> None:
        for name, copy in self.mirror.items():
            self.columns[name][slots] = copy.index_select(0, slots.to(copy.device)).cpu()

    def record(self) -> list[int]:
        weights = self.layout.weights
        return SLAB.row(
            home=self.home,
            capacity=self.capacity,
            most=self.most,
            limit=self.limit,
            row_ids=self.columns[IDS].data_ptr(),
            table=next(iter(self.members)),
            column_count=len(self.layout.fields),
            width=weights.length,
            weights_type=WEIGHTS_TYPES.index(DType.parse(weights.dtype)),
            **self.arena.fields,
        )

    def column_records(self, table: int) -> list[list[int]]:
        behind, offset, records = self.members[table].behind, 0, []
        for field in self.layout.fields:
            home, offset = offset, offset + field.words * WORD
            if isinstance(behind, DenseStore) and field.name in behind.columns:
                home = reach(behind.columns[field.name], self.device)
            values, size = self.columns[field.name].data_ptr(), field.length * field.dtype.itemsize
            records.append(COLUMN.row(values=values, bytes=size, home=home))
        return records


def _is_like(column: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return column.dtype == dtype and column.shape[1:] == tuple(shape)
