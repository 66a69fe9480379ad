"""Where each table lies in memory and among the keys, and where each feature's output goes."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from kernelgen.genscript.arguments import Record
from kernelgen.genscript.operators.embedding import MAX_KEYS, NO_PADDING, SEGMENT, TABLE
from kernelgen.runtime.checks import FLOAT_TYPES
from kernelgen.runtime.memory import allocator
from kernelgen.runtime.streams import stream_getter
from kernelgen.tables.table import Table

CACHE_LINE = 32  # in elements


@dataclass(frozen=True)
class StoredTable:
    """A table as the kernels see it. Of a cached table they see its slab, a row for each slot."""

    segment: ClassVar[Record] = SEGMENT  # describes one of its features to the lookup kernel
    spare_elements: ClassVar[int] = 0  # how far a kernel may read past the last row

    name: str
    rows: int
    dim: int
    dtype: torch.dtype
    padding_id: int | None
    slab: int | None = None  # of a cached table: the first of the tables that share its rows

    @classmethod
    def of(cls, table: Table) -> "StoredTable":
        return cls(str(table.name), table.rows, table.dim, table.dtype, table.padding_id)

    @property
    def is_slab(self) -> bool:
        return self.slab is not None

    @property
    def kind(self) -> Hashable:
        """Tables of one kind share a flat tensor. Slabs change size, so they lie apart."""
        return self.dtype, self.is_slab

    @property
    def row_stride(self) -> int:
        """The elements from one row to the next."""
        return self.dim

    @property
    def key_count(self) -> int:
        """The last key stands for the table's absent ids."""
        return self.rows + 1

    @property
    def fields(self) -> dict[str, int]:
        padding_id = NO_PADDING if self.padding_id is None else self.padding_id
        return {"rows": self.rows, "width": self.dim, "padding_id": padding_id}

    def has_strides_of(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()


class EmptyTable(StoredTable):
    """It has no rows, and takes no room.

    A kernel may read a row for an absent id. So it is told that the group's first elements are this
    table's one row, and that the id of that row is padding.
    """

    key_count = 2

    @property
    def fields(self) -> dict[str, int]:
        return {"rows": 1, "width": self.dim, "padding_id": 0, "first_weight": 0}


@dataclass(frozen=True)
class Place:
    """A table within its group's flat tensors."""

    index: int
    table: StoredTable
    first_key: int
    first_weight: int
    first_row: int

    def elements(self, flat: Tensor) -> Tensor:
        rows, stride = self.table.rows, self.table.row_stride
        return flat[self.first_weight : self.first_weight + rows * stride].view(rows, stride)

    def rows(self, flat: Tensor) -> Tensor:
        return flat[self.first_row : self.first_row + self.table.rows]

    @property
    def fields(self) -> dict[str, int]:
        """What the kernels' records say of a table."""
        return {
            "index": self.index,
            "table": self.index,
            "first_key": self.first_key,
            "first_weight": self.first_weight,
            "first_row": self.first_row,
            **self.table.fields,
        }


class Group:
    """Tables of one kind. They share a flat tensor, and one launch serves them all."""

    def __init__(
        self, tables: Mapping[int, StoredTable], first_keys: list[int], table_alignment: int
    ) -> None:
        self.members = tuple(tables.items())
        first = next(iter(tables.values()))
        self.dtype, self.holds_slabs = first.dtype, first.is_slab
        self.widest = max(table.dim for table in tables.values())
        self.places: dict[int, Place] = {}
        self.weight_count = self.row_count = 0
        for index, table in tables.items():
            first_key = first_keys[index]
            if table.slab in self.places:
                shared = self.places[table.slab]
                self.places[index] = replace(shared, index=index, table=table, first_key=first_key)
                continue
            self.weight_count += -self.weight_count % table_alignment
            self.places[index] = Place(index, table, first_key, self.weight_count, self.row_count)
            self.weight_count += table.rows * table.row_stride
            self.row_count += table.rows
        borrowed = [table.dim for table in tables.values() if isinstance(table, EmptyTable)]
        self.weight_count = max([self.weight_count, *borrowed]) + first.spare_elements

    def flat_behind(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The flat tensor of which these, one for each table of the module, are already views."""
        first = tensors[min(self.places)].detach()
        size = first.element_size()
        end = (first.storage_offset() + self.weight_count) * size
        if first.dtype != self.dtype or first.is_meta or end > first.untyped_storage().nbytes():
            return None
        for index, place in self.places.items():
            tensor = tensors[index]
            is_placed = tensor.data_ptr() == first.data_ptr() + place.first_weight * size
            is_placed &= tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
            if not (
                is_placed and place.table.has_strides_of(tensor) and tensor.dtype == self.dtype
            ):
                return None
        return first.as_strided((self.weight_count,), (1,))


class Layout:
    """The tables of a module on one device, and the records that describe them to kernels.

    `groups` lists the tables that share each flat tensor: by default, all those of one kind. There
    each table starts at a multiple of `table_alignment` elements.
    """

    def __init__(
        self,
        tables: Sequence[StoredTable],
        feature_tables: Sequence[int],
        device: torch.device,
        table_alignment: int = CACHE_LINE,
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.tables, self.feature_tables = tuple(tables), tuple(feature_tables)
        self.device, self.table_alignment = device, table_alignment
        self.current_stream = stream_getter(device)
        self.first_keys = first_keys = [0, *accumulate(table.key_count for table in tables)]
        if (last_key := first_keys[-1] - 1) > MAX_KEYS:
            raise ValueError(
                f"a module holds at most {MAX_KEYS + 1 - len(tables):,} rows in {len(tables):,} "
                f"tables, got {last_key + 1 - len(tables):,}"
            )
        self.key_bits = last_key.bit_length()
        self.groups = [
            Group({index: tables[index] for index in group}, first_keys, table_alignment)
            for group in groups or _by_kind(tables, range(len(tables)))
        ]
        groups_at = enumerate(self.groups)
        self._places = {i: (at, place) for at, g in groups_at for i, place in g.places.items()}
        self.feature_widths = [tables[index].dim for index in feature_tables]
        self.output_width = sum(self.feature_widths)
        self.alignment = math.gcd(256, *self.feature_widths)
        # Whatever is made from this layout. Nothing is dropped, since a CUDA graph may hold it.
        self.cache: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.tables)

    def of_only(
        self,
        kept: Collection[int],
        dtype: torch.dtype | None = None,
        rows: Sequence[int] | None = None,
    ) -> "Layout":
        """A layout with room for only some of the tables, which may take another type or size."""
        tables = [
            replace(
                table,
                dtype=dtype or table.dtype,
                rows=rows[index] if rows else table.rows,
                slab=None,
            )
            for index, table in enumerate(self.tables)
        ]
        groups = _by_kind(tables, sorted(kept))
        return Layout(tables, self.feature_tables, self.device, self.table_alignment, groups)

    def locate(self, index: int) -> tuple[int, Place]:
        """A table's group, and its place there."""
        return self._places[index]

    def rows_of(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each key's table and row, and whether it names a row at all."""
        first_keys = self._first_keys_on_device
        tables = torch.searchsorted(first_keys[1:-1], keys, right=True)
        return tables, keys - first_keys[tables], keys + 1 < first_keys[tables + 1]

    def keys_for(self, tables: Tensor, rows: Tensor, is_present: Tensor) -> Tensor:
        """Undoes `rows_of`."""
        first_keys = self._first_keys_on_device
        return torch.where(is_present, first_keys[tables] + rows, first_keys[tables + 1] - 1)

    @cached_property
    def _first_keys_on_device(self) -> Tensor:
        return torch.tensor(self.first_keys, device=self.device)

    @cached_property
    def allocators(self) -> dict[torch.dtype, Callable[..., Tensor]]:
        """They are kept here, since an exported program makes a new `Storage` on each call."""
        kinds = (*FLOAT_TYPES, torch.int64, torch.int32)
        return {dtype: allocator(dtype, self.device) for dtype in kinds}

    @cached_property
    def cuts(self) -> Tensor:
        """The keys at which the entries of a lookup are already partitioned, being by feature."""
        features = self.feature_tables
        lowest_after = [*accumulate(reversed(features), min, initial=len(self))][::-1]
        highest_before = accumulate(features, max, initial=-1)
        pairs = zip(highest_before, lowest_after, strict=True)
        keys = [self.first_keys[lowest] for highest, lowest in pairs if highest < lowest]
        return torch.tensor(keys, device=self.device)

    def table_records(self, tables: frozenset[int], group: Group | None = None) -> Tensor:
        """The `TABLE` records of those of `tables` that are in `group`, or in any group."""
        if (key := (TABLE.name, tables, group)) not in self.cache:
            chosen = sorted(tables if group is None else tables & group.places.keys())
            rows = [TABLE.row(**self.locate(index)[1].fields) for index in chosen]
            records = torch.tensor(rows, dtype=torch.int64, device=self.device)
            self.cache[key] = records.view(-1, len(TABLE.fields))
        found: Tensor = self.cache[key]
        return found

    @cached_property
    def segments(self) -> list[Tensor]:
        """Each group's `SEGMENT` records, for a batch in which every feature has as many bags."""
        return [torch.tensor(self.segment_rows(group), device=self.device) for group in self.groups]

    def segment_rows(self, group: Group) -> list[list[int]]:
        columns = [0, *accumulate(self.feature_widths)]
        return [
            self.tables[index].segment.row(
                **group.places[index].fields,
                first_bag=feature,
                bag_count=1,
                first_output=columns[feature],
                output_stride=self.output_width,
            )
            for feature, index in enumerate(self.feature_tables)
            if index in group.places
        ]


def _by_kind(tables: Sequence[StoredTable], indices: Sequence[int]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index in indices:
        groups.setdefault(tables[index].kind, []).append(index)
    return list(groups.values())
