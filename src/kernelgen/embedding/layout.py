"""Where each table lies in memory and among the keys, and where each feature's output goes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kernelgen.embedding.table import SlabTable, Table
from kernelgen.genscript.operators.embedding import MAX_KEYS, NO_PADDING, SEGMENT, TABLE

_TABLE_ALIGNMENT = 32  # in elements, so that every table starts on a cache line


@dataclass(frozen=True)
class Place:
    """A table within its group's flat tensors."""

    index: int
    table: Table
    first_key: int
    first_weight: int
    first_row: int

    def elements(self, flat: Tensor) -> Tensor:
        rows, dim = self.table.rows, self.table.dim
        return flat[self.first_weight : self.first_weight + rows * dim].view(rows, dim)

    def rows(self, flat: Tensor) -> Tensor:
        return flat[self.first_row : self.first_row + self.table.rows]

    @property
    def fields(self) -> dict[str, int]:
        """What the kernels' records say of a table."""
        padding_id = self.table.padding_id
        return {
            "index": self.index,
            "table": self.index,
            "rows": self.table.rows,
            "width": self.table.dim,
            "padding_id": NO_PADDING if padding_id is None else padding_id,
            "first_key": self.first_key,
            "first_weight": self.first_weight,
            "first_row": self.first_row,
        }


class Group:
    """Tables of one type. They share a flat tensor, and one launch serves them all."""

    def __init__(self, tables: Mapping[int, Table], first_keys: list[int]) -> None:
        (self.dtype,) = {table.dtype for table in tables.values()}
        self.places: dict[int, Place] = {}
        self.weight_count = self.row_count = 0
        for index, table in tables.items():
            first_key = first_keys[index]
            self.weight_count += -self.weight_count % _TABLE_ALIGNMENT
            self.places[index] = Place(index, table, first_key, self.weight_count, self.row_count)
            self.weight_count += table.rows * table.dim
            self.row_count += table.rows
        self.widest = max(place.table.dim for place in self.places.values())
        self.holds_slabs = any(isinstance(table, SlabTable) for table in tables.values())

    def has_sizes_of(self, other: "Group") -> bool:
        return all(place.table == other.places[at].table for at, place in self.places.items())

    def flat_behind(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """The flat tensor of which these, one for each table of the module, are already views."""
        if self.holds_slabs:
            return None
        first = tensors[min(self.places)].detach()
        size = first.element_size()
        end = (first.storage_offset() + self.weight_count) * size
        if first.dtype != self.dtype or first.is_meta or end > first.untyped_storage().nbytes():
            return None
        for index, place in self.places.items():
            tensor = tensors[index]
            is_placed = tensor.data_ptr() == first.data_ptr() + place.first_weight * size
            is_placed &= tensor.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
            if not (is_placed and tensor.is_contiguous() and tensor.dtype == self.dtype):
                return None
        return first.as_strided((self.weight_count,), (1,))

    def table_records(self, trained: Collection[int], device: torch.device) -> Tensor:
        rows = [
            TABLE.row(**place.fields) for index, place in self.places.items() if index in trained
        ]
        return torch.tensor(rows, dtype=torch.int64, device=device).view(-1, len(TABLE.fields))


class Layout:
    """`groups` lists the tables that share each flat tensor: by default, all those of one type."""

    def __init__(
        self,
        tables: Sequence[Table],
        feature_tables: Sequence[int],
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.tables = tuple(tables)
        self.feature_tables = tuple(feature_tables)
        self.first_keys = first_keys = [0, *accumulate(table.rows for table in tables)]
        self.absent_key = first_keys[-1]
        if self.absent_key > MAX_KEYS:
            raise ValueError(f"a module holds at most {MAX_KEYS:,} rows, got {self.absent_key:,}")
        self.key_bits = self.absent_key.bit_length()
        if groups is None:
            # Slabs change size, which must not move the ordinary tables.
            kinds = [(table.dtype, isinstance(table, SlabTable)) for table in tables]
            groups = [
                [i for i, k in enumerate(kinds) if k == kind] for kind in dict.fromkeys(kinds)
            ]
        self.groups = [Group({i: tables[i] for i in group}, first_keys) for group in groups]
        self.feature_widths = [tables[index].dim for index in feature_tables]
        self.output_width = sum(self.feature_widths)
        self.alignment = math.gcd(256, *self.feature_widths)

    def __len__(self) -> int:
        return len(self.tables)

    def of_only(self, kept: Collection[int]) -> "Layout":
        """The same keys, with room for only some of the tables."""
        groups = ([index for index in group.places if index in kept] for group in self.groups)
        return Layout(self.tables, self.feature_tables, [group for group in groups if group])

    def locate(self, index: int) -> tuple[int, Place]:
        """A table's group, and its place there."""
        groups = enumerate(self.groups)
        return next((at, group.places[index]) for at, group in groups if index in group.places)

    def segments(self, group: Group) -> list[list[int]]:
        """For a batch in which every feature has the same number of bags."""
        columns = [0, *accumulate(self.feature_widths)]
        return [
            SEGMENT.row(
                **group.places[index].fields,
                first_bag=feature,
                bag_count=1,
                first_output=columns[feature],
                output_stride=self.output_width,
            )
            for feature, index in enumerate(self.feature_tables)
            if index in group.places
        ]
