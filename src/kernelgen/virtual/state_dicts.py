"""Virtual tables in the state dicts of a module and of its optimizer. Either may load first."""

import math
import struct
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelgen.runtime.interrupts import finishing
from kernelgen.runtime.memory import total_memory
from kernelgen.stores.records import HISTORY, UPDATED_AT, WEIGHTS, Columns, Field, microseconds
from kernelgen.stores.tensors import distinct
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_shapes
from kernelgen.tables.first_weights import Distribution
from kernelgen.torch_compat.storage import with_own_storage
from kernelgen.virtual import sightings
from kernelgen.virtual.owed import Change
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.slab import IDS
from kernelgen.virtual.turns import exclusive

# The seed of first weights, then their distribution. As int64, no cast of a checkpoint rounds it.
# Up to 0.3.0 it was the seed alone.
_SEED, _SEED_FORM, _WORDS_FORM = "seed", struct.Struct("<qddq"), struct.Struct("<4q")
_PARTS = (IDS, WEIGHTS, HISTORY, _SEED)
SIGHTINGS = "sightings"  # only a table with `admit_after` saves them, and none needs them to load


def keys_of(tables: Sequence[VirtualRows], saved: Mapping[str, Any], prefix: str) -> list[str]:
    """Those that `saved` should have."""
    return [key for rows in tables for key in _keys_by_part(rows, saved, prefix).values()]


def keys_saved(tables: Sequence[VirtualRows], prefix: str) -> list[str]:
    """Those of `save_rows`, without reading any rows."""
    counted = [rows.name for rows in tables if rows.cache.member.sightings is not None]
    return keys_of(tables, dict.fromkeys(f"{prefix}{name}.{SIGHTINGS}" for name in counted), prefix)


def key_paths(tables: Sequence[VirtualRows]) -> SimpleNamespace:
    """An attribute for each key, since `torch.distributed.checkpoint` looks every key up as one."""
    parts = SimpleNamespace(**dict.fromkeys((*_PARTS, SIGHTINGS)))
    return SimpleNamespace(**{rows.name: parts for rows in tables})


def save_rows(tables: Sequence[VirtualRows], prefix: str) -> dict[str, Tensor]:
    saved: dict[str, Tensor] = {}
    for rows in tables:
        parts = _export(rows, rows.cache.layout.fields[:2])
        words = _WORDS_FORM.unpack(_SEED_FORM.pack(rows.seed, *rows.distribution))
        parts[_SEED] = torch.tensor(words, device="cpu")
        if counts := rows.cache.sightings:
            parts[SIGHTINGS] = sightings.to_tensor(counts)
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
        shapes |= {
            own + IDS: (count,),
            own + _SEED: () if _count(saved.get(own + _SEED)) == 1 else (4,),
        }
    refuse_checkpoint(wrong_shapes(shapes, saved), RuntimeError)
    taken = []
    for rows in tables:
        keys = _keys_by_part(rows, saved, prefix)
        absent = [key for key in keys.values() if key not in saved]
        missing += absent
        if len(absent) < len(keys):
            refuse_checkpoint([f"{key} is missing" for key in absent], RuntimeError)
            ids = saved[keys[IDS]]
            _check_ids(rows, ids)
            _check_seed(rows, saved[keys[_SEED]])
            if SIGHTINGS in keys:
                _check_sightings(rows, saved[keys[SIGHTINGS]])
            rows.check_columns(ids, {name: saved[keys[name]] for name in (WEIGHTS, HISTORY)})
            taken.append((rows, {part: saved.pop(key) for part, key in keys.items()}))
    return taken


def load_together(tables: Sequence[VirtualRows], loads: Callable[[], object], rest: Change) -> None:
    """Make one change of `rest`, and of the calls of `load_rows` and `load_states` in `loads`."""
    if not tables:
        return finishing(rest)

    def calls() -> None:
        tables[0].turns.owed.perform([], rest)
        loads()

    exclusive(lambda rows: rows.turns.owed.together(calls))(tables[0])


@exclusive
def load_rows(rows: VirtualRows, parts: Columns) -> None:
    """A row that is here already keeps its optimizer state."""
    rows.finish_owed()
    ids, downtime = parts[IDS].cpu(), rows.downtime
    seed, distribution = _parse_seed(parts[_SEED])
    counts = sightings.from_tensor(parts[SIGHTINGS]) if SIGHTINGS in parts else b""
    if len(ids):  # a state dict does not say when it was saved
        newest = int(parts[HISTORY][:, UPDATED_AT].max())
        downtime = replace(downtime, first_end=None).resumed(newest, microseconds(rows.clock))

    def begin() -> None:
        rows.set_first_weights(seed, distribution or rows.distribution)
        rows.set_sightings(counts)
        rows.downtime, rows.turns.was_loaded_last = downtime, True

    columns = {name: parts[name] for name in (WEIGHTS, HISTORY)}
    rows.turns.owed.perform([rows.erasing_others(ids), rows.assigning(ids, columns)], begin)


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
    if fields:
        columns = {field.name: parts[field.name] for field in fields}
        tasks = [rows.zeroing_other_states(ids), rows.assigning(ids, columns)]
        rows.turns.owed.perform(tasks, rows.note_change)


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


def _keys_by_part(rows: VirtualRows, saved: Mapping[str, Any], prefix: str) -> dict[str, str]:
    keys = {part: f"{prefix}{rows.name}.{part}" for part in (*_PARTS, SIGHTINGS)}
    return {part: key for part, key in keys.items() if part in _PARTS or key in saved}


def _count(ids: object) -> int:
    return ids.numel() if isinstance(ids, Tensor) else 0


def _parse_seed(words: Tensor) -> tuple[int, Distribution | None]:
    if not words.ndim:
        return int(words), None
    seed, center, scale, is_uniform = _SEED_FORM.unpack(_WORDS_FORM.pack(*words.tolist()))
    return seed, Distribution(center, scale, bool(is_uniform))


def _check_seed(rows: VirtualRows, words: Tensor) -> None:
    if words.dtype != torch.int64:
        refuse_checkpoint([f"the seed of table {rows.name!r} is {words.dtype}, not int64"])
    seed, distribution = _parse_seed(words)
    if not all(map(math.isfinite, distribution or ())):
        refuse_checkpoint([f"the first weights of table {rows.name!r} are not finite"])
    if rows.durable is not None and rows.table.seed not in (None, seed):
        # The store would then refuse the table that wrote it.
        refuse_checkpoint([f"the seed of table {rows.name!r} is {seed}, not {rows.table.seed}"])


def _check_sightings(rows: VirtualRows, counters: object) -> None:
    try:
        sightings.check_tensor(counters)
    except ValueError as error:
        refuse_checkpoint([f"in table {rows.name!r}, {error}"])


def _check_ids(rows: VirtualRows, ids: Tensor) -> None:
    rows.check_writable(_count(ids))
    if ids.dtype != torch.int64 or ids.ndim != 1 or len(distinct(ids)) != len(ids):
        refuse_checkpoint([f"the ids of table {rows.name!r} are not distinct int64 values"])
