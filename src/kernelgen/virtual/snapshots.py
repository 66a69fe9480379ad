"""Copies of virtual tables that belong to no tier: a ZIP file, written and read in chunks.

The folder `<n>/` of the n-th table holds `manifest.json`, any `sightings`, and numbered chunks of
little-endian int64 words: a row's id, then its record.
"""

import errno
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import MOST_SKETCH_BYTES
from kernelgen.stores.folder import sync
from kernelgen.stores.manifest import Manifest, StoreError, StoreFull
from kernelgen.stores.records import UPDATED_AT, WORD, Field, RecordLayout, exists
from kernelgen.tables.table import FIRST_ID
from kernelgen.virtual import sightings
from kernelgen.virtual.owed import Change, Steps, Task
from kernelgen.virtual.rows import trained_by
from kernelgen.virtual.rows.virtual import VirtualRows

_LARGEST_MEMBER = 256 << 20  # far above any that is written, so that a damaged size is not read


def save(tables: Sequence[VirtualRows], path: Path) -> None:
    """The file appears whole, or not at all."""
    unfinished = path.with_name(f".{uuid.uuid4().hex[:16]}.unfinished")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            for number, rows in enumerate(tables):
                chunks = 0
                for chunks, (ids, records) in enumerate(rows.chunks(), 1):
                    words = torch.cat([ids[:, None], records], dim=1)
                    data = bytearray(words.nbytes)
                    _words(data, rows.cache.layout).copy_(words)
                    archive.writestr(f"{number}/{chunks}", data)
                contents = {"chunks": chunks, "tables": len(tables)}
                manifest = replace(rows.manifest(), contents=contents)
                if manifest.sightings:
                    archive.writestr(f"{number}/sightings", manifest.sightings)
                archive.writestr(f"{number}/manifest.json", manifest.encode())
        sync(unfinished)
        os.replace(unfinished, path)
        sync(path.parent)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreFull(f"cannot write {path}: {error.strerror}") from error
        if error.filename == str(unfinished):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        unfinished.unlink(missing_ok=True)


def restore(
    tables: Sequence[VirtualRows],
    path: Path,
    states: Mapping[str, list[Field] | None],
    drop_gradients: Change,
    resume: Change,
) -> None:
    """All is checked before any change. `resume` gives the tables' progress to the optimizer.

    `states` gives those that the attached optimizer needs.
    """
    snapshot = _Snapshot(path)
    if snapshot.tables.keys() != (names := {rows.name for rows in tables}):
        found = sorted(snapshot.tables)
        raise ValueError(f"{path} holds the virtual tables {found}, not {sorted(names)}")
    emptyings, layouts, fillings, manifests = [], [], [], []
    for rows in tables:
        (folder, manifest), needed = snapshot.tables[rows.name], states[rows.name]
        rows.check_writable(manifest.rows)
        manifest.check(rows.table, path)
        layout = manifest.layout
        if needed is not None and layout.states not in (None, tuple(needed)):
            raise ValueError(f"{path} holds table {rows.name!r} with another optimizer layout")
        if rows.rule is not None and layout.states and manifest.rows:
            sample = snapshot.chunk(folder, manifest, 0)[:, 1:]
            trained_by.check(rows.rule, manifest, sample, f"the rows of {rows.name!r} in {path}")
        layout = layout if needed is None else replace(layout, states=tuple(needed))
        emptyings.append(rows.erasing_others(torch.empty(0, dtype=torch.int64, device="cpu")))
        layouts.append(Task(rows, partial(_laying_out, rows, layout), None))
        fillings.append(Task(rows, partial(_filling, rows, snapshot, folder, manifest, layout), 0))
        manifests.append(manifest)

    def begin() -> None:
        drop_gradients()
        tables[0].turns.was_loaded_last = True
        for rows, manifest in zip(tables, manifests, strict=True):
            rows.take_description(manifest)
            rows.set_seed(manifest.seed)
        resume()

    # Tables of one layout may share a slab. A use of the cache between two changes of layout
    # would rebuild it, with all its rows.
    tables[0].turns.owed.perform([*emptyings, *layouts, *fillings], begin)


class _Snapshot:
    """A file that has been read through and found whole. It stays open while this lives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.tables: dict[str, tuple[str, Manifest]] = {}
        path.open("rb").close()  # a file that is not there is not damaged
        with self._reporting("is damaged, or is not a snapshot"):
            self._archive = zipfile.ZipFile(path)
            members = [name for name in self._archive.namelist() if not name.endswith("/")]
            folders = [name.split("/")[0] for name in members if name.endswith("/manifest.json")]
            if not folders:
                raise ValueError("it has no manifest")
        with self._reporting("is damaged"):
            for folder in folders:
                manifest = self._verified(folder)
                if manifest.table in self.tables:
                    raise ValueError(f"it has table {manifest.table!r} twice")
                if manifest.contents.get("tables", len(folders)) != len(folders):
                    raise ValueError("it lacks some of its tables")
                self.tables[manifest.table] = folder, manifest
            for name in members:
                if (folder := name.split("/")[0]).isdigit() and folder not in folders:
                    raise ValueError(f"{name} has no manifest")

    def chunk(self, folder: str, manifest: Manifest, number: int) -> Tensor:
        with self._reporting("is damaged"):
            return _words(bytearray(self._read(f"{folder}/{number + 1}")), manifest.layout)

    def _verified(self, folder: str) -> Manifest:
        manifest = Manifest.decode(self._read(f"{folder}/manifest.json"), self._path)
        _check_values(manifest)
        if manifest.sightings_checksum:
            data = self._read(f"{folder}/sightings", MOST_SKETCH_BYTES)
            manifest = manifest.with_sightings(data, self._path)
            sightings.decompress(data)
        count, last, newest = 0, FIRST_ID - 1, FIRST_ID
        for number in range(manifest.contents["chunks"]):
            if not len(words := self.chunk(folder, manifest, number)):
                continue
            ids, records = words[:, 0], words[:, 1:]
            if int(ids[0]) <= last or (ids[1:] <= ids[:-1]).any() or not exists(records).all():
                raise ValueError(f"{folder}/{number + 1} does not hold rows in order")
            count, last = count + len(ids), int(ids[-1])
            newest = max(newest, int(records[:, UPDATED_AT].max()))
        if count != manifest.rows:
            raise ValueError(f"table {manifest.table!r} has {count} of {manifest.rows} rows")
        return replace(manifest, saved_at=newest) if manifest.saved_at is None else manifest

    def _read(self, name: str, most: int = _LARGEST_MEMBER) -> bytes:
        if (size := self._archive.getinfo(name).file_size) > most:
            raise ValueError(f"{name} claims {size:,} bytes")
        with self._archive.open(name) as member:
            return member.read(size + 1)

    @contextmanager
    def _reporting(self, problem: str) -> Iterator[None]:
        """zipfile and its decompressors raise errors of a dozen types."""
        try:
            yield
        except (StoreError, MemoryError):
            raise
        except Exception as error:
            raise StoreError(f"{self._path} {problem}: {error}") from error


def _check_values(manifest: Manifest) -> None:
    """A checksum only shows that they are those which some program wrote."""
    integers = [manifest.seed, manifest.rows, manifest.contents["chunks"]]
    integers += [
        each for each in (manifest.saved_at, manifest.undated_downtime) if each is not None
    ]
    integers += [time for start, end in manifest.downtime for time in (start, end)]
    numbers: list[float] = []
    names = [manifest.table]
    if (progress := manifest.progress) is not None:
        integers += [progress["step"], progress["seed"], progress["swept"]]
        numbers += progress["states"].values()
    if manifest.distribution is not None:
        center, scale, is_uniform = manifest.distribution
        numbers += [center, scale, is_uniform]
    if manifest.trained_by is not None:
        names += [manifest.trained_by["optimizer"], *manifest.trained_by["states"].values()]
    for name, dtype, shape in manifest.layout.fields:
        names.append(name)
        integers += shape
        if not isinstance(dtype, torch.dtype) or len(shape) > 1 or min(shape, default=1) < 1:
            raise ValueError(f"its {name} has no valid type and shape")
    if not (
        all(isinstance(each, int) and -(2**63) <= each < 2**63 for each in integers)
        and all(isinstance(each, int | float) for each in numbers)
        and all(isinstance(each, str) for each in names)
    ):
        raise ValueError("its manifest has a value of the wrong type")


def _laying_out(rows: VirtualRows, layout: RecordLayout, _: None) -> Steps:
    if layout != rows.cache.layout:
        yield partial(rows.cache.set_layout, layout), None


def _filling(
    rows: VirtualRows,
    snapshot: _Snapshot,
    folder: str,
    manifest: Manifest,
    layout: RecordLayout,
    first: int,
) -> Steps:
    """For a table that is empty, and has `layout`."""
    for number in range(first, manifest.contents["chunks"]):
        if len(words := snapshot.chunk(folder, manifest, number)):
            records = layout.blank(len(words))
            records[:, : manifest.layout.words] = words[:, 1:]
            is_new = torch.ones(len(words), dtype=torch.bool, device="cpu")
            yield rows.writing(words[:, 0].contiguous(), records, is_new), number + 1


def _words(data: bytearray, layout: RecordLayout) -> Tensor:
    if not data:
        return torch.empty(0, 1 + layout.words, dtype=torch.int64, device="cpu")
    if len(data) % (WORD + layout.bytes):
        raise ValueError("a chunk ends inside a row")
    return torch.frombuffer(data, dtype=torch.int64).view(-1, 1 + layout.words)
