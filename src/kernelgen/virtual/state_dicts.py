"""Virtual tables in the state dicts of a module and of its optimizer. Either may load first."""

from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelgen.runtime.memory import total_memory
from kernelgen.stores.records import HISTORY, WEIGHTS, Columns, Field
from kernelgen.stores.tensors import distinct
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_shapes
from kernelgen.torch_compat.storage import with_own_storage
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.slab import IDS
from kernelgen.virtual.turns import exclusive

_SEED = "seed"
_PARTS = (IDS, WEIGHTS, HISTORY, _SEED)


def keys_of(tables: Sequence[VirtualRows], prefix: str) -> list[str]:
    return [f"{prefix}{rows.name}.{part}" for rows in tables for part in _PARTS]


def key_paths(tables: Sequence[VirtualRows]) -> SimpleNamespace:
    """An attribute for each key, since `torch.distributed.checkpoint` looks every key up as one."""
    parts = SimpleNamespace(**dict.fromkeys(_PARTS))
    return SimpleNamespace(**{rows.name: parts for rows in tables})


def save_rows(tables: Sequence[VirtualRows], prefix: str) -> dict[str, Tensor]:
    saved: dict[str, Tensor] = {}
    for rows in tables:
        parts = _export(rows, rows.cache.layout.fields[:2])
        parts[_SEED] = torch.tensor(rows.seed, device="cpu")
        saved |= {f"{prefix}{rows.name}.{part}": values for part, values in parts.items()}
    return saved


def take_rows(
    tables: Sequence[VirtualRows], saved: MutableMapping[str, Any], prefix: str, missing: list[str]
) -> list[tuple[VirtualRows, Columns]]:
    """Check the entries of `save_rows`, and remove them from `saved`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for rows in tables:
        own, count = f"{prefix}{rows.name}.", _count(saved.get(f"{prefix}{rows.name}.{IDS}"))
        shapes |= {own + name: (count, *shape) for name, _, shape in rows.cache.layout.fields[:2]}
        shapes |= {own + IDS: (count,), own + _SEED: ()}
    refuse_checkpoint(wrong_shapes(shapes, saved), RuntimeError)
    taken = []
    for rows in tables:
        keys = dict(zip(_PARTS, keys_of([rows], prefix), strict=True))
        absent = [key for key in keys.values() if key not in saved]
        missing += absent
        if len(absent) < len(keys):
            refuse_checkpoint([f"{key} is missing" for key in absent], RuntimeError)
            _check_ids(rows, saved[keys[IDS]])
            taken.append((rows, {part: saved.pop(key) for part, key in keys.items()}))
    return taken


@exclusive
def load_rows(rows: VirtualRows, parts: Columns) -> None:
    """A row that is here already keeps its optimizer state."""
    ids = parts[IDS].cpu()
    with rows.changing():
        rows.set_seed(int(parts[_SEED]))
        rows.keep_only(ids)
        rows.assign(ids, {name: parts[name] for name in (WEIGHTS, HISTORY)})


def save_states(rows: VirtualRows) -> Columns:
    return _export(rows, rows.cache.layout.states or ())


def check_states(tables: Sequence[VirtualRows], saved: Mapping[str, Columns]) -> None:
    if sorted(saved) != (names := sorted(rows.name for rows in tables)):
        refuse_checkpoint([f"it has the virtual tables {sorted(saved)}, not {names}"])
    for rows in tables:
        parts, fields = saved[rows.name], rows.cache.layout.states or ()
        if parts.keys() != (wanted := {IDS, *(field.name for field in fields)}):
            refuse_checkpoint([f"table {rows.name!r} has {sorted(parts)}, not {sorted(wanted)}"])
        _check_ids(rows, parts[IDS])
        rows.check_columns(parts[IDS], {field.name: parts[field.name] for field in fields})


@exclusive
def load_states(rows: VirtualRows, parts: Columns) -> None:
    ids, fields = parts[IDS].cpu(), rows.cache.layout.states or ()
    if not fields:
        return
    with rows.changing():
        for others in rows.others(ids):
            zeros = {name: torch.zeros(len(others), *shape) for name, _, shape in fields}
            rows.assign(others, zeros)
        rows.assign(ids, {field.name: parts[field.name] for field in fields})


@exclusive
def _export(rows: VirtualRows, fields: Sequence[Field]) -> Columns:
    count, layout = len(rows), rows.cache.layout
    if count * layout.bytes > total_memory(torch.device("cpu")) // 2:
        raise MemoryError(
            f"table {rows.name!r} has {count * layout.bytes / 2**30:,.1f} GiB of rows, too many "
            "for a state dict in memory. Save it with commit() or snapshot()"
        )
    parts = {
        name: torch.empty(count, *shape, dtype=dtype, device="cpu")
        for name, dtype, shape in (Field(IDS, torch.int64, ()), *fields)
    }
    start = 0
    for ids, records in rows.chunks():
        views = layout.split(records) | {IDS: ids}
        for name, values in parts.items():
            values[start : start + len(ids)] = views[name]
        start += len(ids)
    assert start == count
    return parts if count else {name: with_own_storage(each) for name, each in parts.items()}


def _count(ids: object) -> int:
    return ids.numel() if isinstance(ids, Tensor) else 0


def _check_ids(rows: VirtualRows, ids: Tensor) -> None:
    if ids.dtype != torch.int64 or ids.ndim != 1 or len(distinct(ids)) != len(ids):
        refuse_checkpoint([f"the ids of table {rows.name!r} are not distinct int64 values"])
