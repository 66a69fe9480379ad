"""Reads the arguments that the training and the quantized module have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import UnionType
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor

from kernelgen.runtime.checks import float_type, integer
from kernelgen.tables.table import FP8, Table
from kernelgen.tables.virtual_table import VirtualTable

AnyTable = Table | VirtualTable
# Each feature's table, by index or name. The keys of a mapping name the features.
FeatureTables = Sequence[int | str] | Mapping[str, int | str] | None
_Table = TypeVar("_Table", bound=AnyTable)


def named_tables(tables: Sequence[_Table], kinds: type | UnionType = Table) -> tuple[_Table, ...]:
    if not isinstance(tables, Iterable) or not (tables := list(tables)):
        raise ValueError("tables must be a list of at least one Table")
    named: dict[str, _Table] = {}
    for index, table in enumerate(tables):
        if not isinstance(table, kinds):
            raise TypeError(f"tables[{index}] must be a Table, got {type(table).__name__}")
        name = table.name or f"table{index}"
        if name in named:
            raise ValueError(f"two tables are named {name!r}")
        named[name] = replace(table, name=name)
    return tuple(named.values())


def checked_features(
    feature_tables: FeatureTables, tables: Sequence[AnyTable], pooling: str
) -> tuple[int, ...]:
    """Each feature's table, by index."""
    given = range(len(tables)) if feature_tables is None else feature_tables
    indices = indices_by_name(tables)
    named = given.values() if isinstance(given, Mapping) else given
    features = tuple(index_of(table, indices) for table in named)
    if unused := set(range(len(tables))) - set(features):
        raise ValueError(f"feature_tables gives {tables[min(unused)].name!r} no feature")
    if pooling == "none" and len(dims := {table.dim for table in tables}) > 1:
        raise ValueError(f'pooling="none" needs tables of one dim, got {sorted(dims)}')
    return features


def given_names(feature_tables: FeatureTables) -> tuple[str, ...] | None:
    if not isinstance(feature_tables, Mapping):
        return None
    for name in feature_tables:
        if not isinstance(name, str):
            raise TypeError(f"the keys of feature_tables name the features, but one is {name!r}")
    return tuple(feature_tables)


def output_type(given: torch.dtype | None) -> torch.dtype:
    """`from_pretrained` gives a model its type by making it under that default."""
    if given is not None:
        return float_type("output_dtype", given)
    default = torch.get_default_dtype()
    return torch.float32 if default is torch.float64 else default


def converted_type(
    output_dtype: torch.dtype, convert: Callable[[Tensor], Tensor], device: torch.device
) -> torch.dtype:
    """What `.to()` or one of its kin makes of a module's output."""
    converted = convert(torch.empty(0, dtype=output_dtype, device=device))
    if converted.dtype is FP8:  # which only the tables can be
        return output_dtype
    return float_type("the output's dtype", converted.dtype)


def indices_by_name(tables: Sequence[AnyTable]) -> dict[str, int]:
    """Of tables that `named_tables` has passed."""
    return {str(table.name): index for index, table in enumerate(tables)}


def index_of(table: int | str, indices: Mapping[str, int]) -> int:
    if not isinstance(table, str) and 0 <= integer("a table's index", table) < len(indices):
        return int(table)
    if isinstance(table, str) and table in indices:
        return indices[table]
    raise ValueError(f"there is no table {table!r} among {[*indices]}")


class TableViews(list[Tensor]):
    """A tensor for each table, which the table's name finds too. A copy is a plain list.

    A `virtual` table's place is held by an empty tensor, so that loops pass over it.
    """

    def __init__(
        self,
        views: list[Tensor],
        indices: Mapping[str, int],
        virtual: Mapping[int, str] | None = None,
    ) -> None:
        super().__init__(views)
        self._indices, self._virtual = indices, virtual or {}

    def __getitem__(self, table: Any) -> Any:
        index = index_of(table, self._indices) if isinstance(table, str) else table
        found = super().__getitem__(index)
        if isinstance(index, SupportsIndex) and (name := self._virtual.get(int(index) % len(self))):
            raise TypeError(f"a virtual table has no dense view; use bags.virtual_table({name!r})")
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
