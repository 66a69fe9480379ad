"""Reads the arguments that the training and the quantized module have in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import UnionType
from typing import TypeVar

from kernelgen.runtime.checks import integer
from kernelgen.tables.table import Table
from kernelgen.tables.virtual_table import VirtualTable

AnyTable = Table | VirtualTable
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
    feature_tables: Sequence[int | str] | None, tables: Sequence[AnyTable], pooling: str
) -> tuple[int, ...]:
    """Each feature's table, by index."""
    given = range(len(tables)) if feature_tables is None else feature_tables
    indices = indices_by_name(tables)
    features = tuple(index_of(table, indices) for table in given)
    if unused := set(range(len(tables))) - set(features):
        raise ValueError(f"feature_tables gives {tables[min(unused)].name!r} no feature")
    if pooling == "none" and len(dims := {table.dim for table in tables}) > 1:
        raise ValueError(f'pooling="none" needs tables of one dim, got {sorted(dims)}')
    return features


def indices_by_name(tables: Sequence[AnyTable]) -> dict[str, int]:
    """Of tables that `named_tables` has passed."""
    return {str(table.name): index for index, table in enumerate(tables)}


def index_of(table: int | str, indices: Mapping[str, int]) -> int:
    if not isinstance(table, str) and 0 <= integer("a table's index", table) < len(indices):
        return int(table)
    if isinstance(table, str) and table in indices:
        return indices[table]
    raise ValueError(f"there is no table {table!r} among {[*indices]}")
