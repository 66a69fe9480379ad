"""State dicts that name a commit in place of holding a table's rows.

The name is a tensor of fixed size, the id's characters, so that any checkpoint format can hold it.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.virtual.row_cache import RowCache
from kernelgen.virtual.rows.virtual import VirtualRows

COMMIT = "commit"
_ID_SHAPE = (16,)


def save(cache: RowCache | None) -> dict[str, Tensor]:
    """The entry of each table with `checkpoint="commit"`, by its name. Commits first if need be."""
    tables = [rows for rows in _tables(cache).values() if rows.table.checkpoint == COMMIT]
    commits = cache.saving.name_commits(tables) if cache and tables else []
    return {
        rows.name: torch.tensor(list(commit.encode()), dtype=torch.uint8, device="cpu")
        for rows, commit in zip(tables, commits, strict=True)
    }


def key_of(table: str, prefix: str) -> str:
    return f"{prefix}{table}.{COMMIT}"


def keys_of(cache: RowCache | None, saved: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """By name, for the tables that `saved` gives a commit of, or should.

    A table loads either kind of state dict, whichever kind it saves.
    """
    return {
        name: key_of(name, prefix)
        for name, rows in _tables(cache).items()
        if key_of(name, prefix) in saved
        or (rows.table.checkpoint == COMMIT and f"{prefix}{name}.ids" not in saved)
    }


def take(
    keys: Mapping[str, str], saved: MutableMapping[str, Any], missing: list[str]
) -> dict[str, Any]:
    """Remove those entries from `saved`, and give them by table name."""
    missing += [key for key in keys.values() if key not in saved]
    return {name: saved.pop(key) for name, key in keys.items() if key in saved}


def checked_load(
    cache: RowCache | None, entries: Mapping[str, object], drop_gradients: Callable[[], None]
) -> Callable[[], None]:
    """Raises unless the commits can be opened. Changes nothing until the result is called."""
    wanted = {name: _decode(_tables(cache).get(name), name, each) for name, each in entries.items()}
    if cache is None or not wanted:
        return lambda: None
    cache.saving.check_checkout(wanted)
    return lambda: cache.saving.checkout(wanted, drop_gradients)


def _decode(rows: VirtualRows | None, name: str, entry: Any) -> str:
    problems = []
    if rows is None or rows.durable is None:
        problems.append(f"it names a commit of table {name!r}, which has no path or url here")
    if not isinstance(entry, Tensor) or (entry.dtype, entry.shape) != (torch.uint8, _ID_SHAPE):
        problems.append(f"the commit of table {name!r} is not {_ID_SHAPE[0]} uint8 values")
    refuse_checkpoint(problems, RuntimeError)
    return bytes(entry.tolist()).decode("ascii", "replace")


def _tables(cache: RowCache | None) -> dict[str, VirtualRows]:
    return {rows.name: rows for rows in cache.virtual.values()} if cache else {}
