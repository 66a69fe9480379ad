"""Copies of virtual tables that belong to no tier: a ZIP file, written and read in chunks.

The folder `<n>/` of the n-th table holds `manifest.json`, and numbered chunks of little-endian
int64 words: a row's id, then its record.
"""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kernelgen.stores.folder import sync
from kernelgen.stores.manifest import Manifest, StoreError
from kernelgen.stores.records import WORD, Field, RecordLayout
from kernelgen.virtual.rows.virtual import VirtualRows


def save(tables: Sequence[VirtualRows], path: Path) -> None:
    """The file appears whole, or not at all."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.unfinished")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            for number, rows in enumerate(tables):
                chunks = 0
                for chunks, (ids, records) in enumerate(rows.chunks(), 1):
                    words = torch.cat([ids[:, None], records], dim=1)
                    data = bytearray(words.nbytes)
                    _words(data, rows.cache.layout).copy_(words)
                    archive.writestr(f"{number}/{chunks}", data)
                manifest = replace(rows.manifest(), contents={"chunks": chunks})
                archive.writestr(f"{number}/manifest.json", manifest.encode())
        sync(unfinished)
        os.replace(unfinished, path)
        sync(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def restore(
    tables: Sequence[VirtualRows], path: Path, states: Mapping[str, list[Field] | None]
) -> None:
    """`states` gives those that the attached optimizer needs. All is checked before any change."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise StoreError(f"{path} is damaged, or is not a snapshot: {error}") from None
    with archive:
        found = _manifests(archive, path)
        if found.keys() != (names := {rows.name for rows in tables}):
            raise ValueError(
                f"{path} holds the virtual tables {sorted(found)}, not {sorted(names)}"
            )
        for rows in tables:
            manifest, needed = found[rows.name][1], states[rows.name]
            manifest.check(rows.table, path)
            if needed is not None and manifest.layout.states not in (None, tuple(needed)):
                raise ValueError(f"{path} holds table {rows.name!r} with another optimizer layout")
        for rows in tables:
            with rows.changing():
                _load(rows, archive, *found[rows.name], states[rows.name])


def _manifests(archive: zipfile.ZipFile, path: Path) -> dict[str, tuple[str, Manifest]]:
    found = {}
    try:
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        for member in archive.namelist():
            if member.endswith("/manifest.json"):
                folder, manifest = member.split("/")[0], Manifest.decode(archive.read(member), path)
                chunks = (archive.getinfo(name) for name in _chunk_names(folder, manifest))
                size = manifest.rows * (WORD + manifest.layout.bytes)
                if sum(chunk.file_size for chunk in chunks) != size:
                    raise ValueError(f"table {manifest.table!r} lacks some of its rows")
                found[manifest.table] = folder, manifest
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise StoreError(f"{path} is damaged: {error}") from None
    return found


def _load(
    rows: VirtualRows,
    archive: zipfile.ZipFile,
    folder: str,
    manifest: Manifest,
    states: list[Field] | None,
) -> None:
    rows.keep_only(torch.empty(0, dtype=torch.int64, device="cpu"))
    layout = manifest.layout if states is None else replace(manifest.layout, states=tuple(states))
    if layout != rows.cache.layout:
        rows.cache.set_layout(layout)
    rows.set_seed(manifest.seed)
    rows.progress = manifest.progress
    for name in _chunk_names(folder, manifest):
        words = _words(bytearray(archive.read(name)), manifest.layout)
        records = layout.blank(len(words))
        records[:, : manifest.layout.words] = words[:, 1:]
        rows.put(words[:, 0].contiguous(), records, created=len(words))


def _chunk_names(folder: str, manifest: Manifest) -> list[str]:
    return [f"{folder}/{chunk + 1}" for chunk in range(manifest.contents["chunks"])]


def _words(data: bytearray, layout: RecordLayout) -> Tensor:
    return torch.frombuffer(data, dtype=torch.int64).view(-1, 1 + layout.words)
