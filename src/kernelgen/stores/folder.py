"""A table's folder: its manifests, and the immutable files of each commit.

manifest.json   the last commit's manifest, with those of the earlier ones inside it
spare.json      a copy of that, in case it is damaged
prepared.json   the next manifest, until it is renamed
commit-<name>/  a RocksDB checkpoint, which is never opened in place, and the sightings
changes/        runs of ids: each manifest lists those that changed since the commit before it
work/           the writer's database; it starts as hard links to a commit
lock            held by the writer
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelgen.stores.folder_lock import LOCK_FILE
from kernelgen.stores.manifest import Manifest, StoreError, advice_on_damage

_MANIFEST, _SPARE = "manifest.json", "spare.json"
_PREPARED, _UNFINISHED = "prepared.json", "unfinished.json"
_SIGHTINGS = "sightings"
_CHECKPOINT = re.compile(r"commit-[0-9a-f]{16}(\.tmp)?")  # RocksDB adds the suffix as it writes one
# rocksdict writes this without a sync and never needs it. Versions 1 and 2 listed it all the same.
_UNNEEDED = "rocksdict-config.json"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.work, self.changes = path, path / "work", path / "changes"

    def make(self) -> None:
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for each in missing:
            sync(each.parent)

    def history(self, may_use_spare: bool) -> list[Manifest]:
        """Empty if there is no store here."""
        names = set(os.listdir(self.path) if self.path.exists() else ())
        if names <= {_UNFINISHED, LOCK_FILE, "lost+found"}:
            return []
        try:
            return self._read(_MANIFEST)
        except FileNotFoundError:
            problem = (
                f"{self.path} is not empty and has no {_MANIFEST}: it is damaged, or it is not "
                "a virtual table's folder"
            )
        except StoreError as error:
            if "is damaged" not in (problem := str(error)):
                raise
        try:
            spare = self._read(_SPARE)
        except OSError:
            raise StoreError(problem) from None
        if not may_use_spare:
            raise StoreError(problem + advice_on_damage(spare))
        return spare

    def prepared(self, may_be_damaged: bool) -> Manifest | None:
        with suppress(OSError if may_be_damaged else FileNotFoundError):
            return self._read(_PREPARED)[-1]
        return None

    def checkpoint_of(self, manifest: Manifest) -> Path:
        return self.path / f"commit-{manifest.commit}"

    def files_of(self, manifest: Manifest) -> list[Path]:
        """Those that RocksDB needs."""
        return [self.checkpoint_of(manifest) / name for name in manifest.contents["files"]]

    def verify(self, manifest: Manifest) -> Manifest:
        """Returns it with its sightings."""
        for file in self.files_of(manifest):
            if not file.is_file() or _fingerprint(file) != manifest.contents["files"][file.name]:
                raise StoreError(f"{self.path} is damaged: {file} is missing or has changed")
        file = self.checkpoint_of(manifest) / _SIGHTINGS
        return manifest.with_sightings(file.read_bytes() if file.exists() else b"", self.path)

    def restart_work(self, manifest: Manifest) -> None:
        (self.path / _PREPARED).unlink(missing_ok=True)
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        self.changes.mkdir(exist_ok=True)
        for source in self.files_of(manifest):
            try:
                (os.link if source.suffix == ".sst" else shutil.copy)(
                    source, self.work / source.name
                )
            except OSError:  # a file system without hard links
                shutil.copy(source, self.work / source.name)

    def seal(self, manifest: Manifest) -> dict[str, list[int]]:
        """Make the checkpoint that was written for `manifest` durable, and describe its files."""
        checkpoint = self.checkpoint_of(manifest)
        (checkpoint / _UNNEEDED).unlink(missing_ok=True)
        files = {file.name: _fingerprint(file) for file in sorted(checkpoint.iterdir())}
        if manifest.sightings:
            (checkpoint / _SIGHTINGS).write_bytes(manifest.sightings)
        for path in (*checkpoint.iterdir(), checkpoint, self.path):
            sync(path)
        return files

    def sync_changes(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):  # that is an error only to one who asks for changes
                sync(self.changes / name)
        sync(self.changes)

    def prepare(self, history: Sequence[Manifest]) -> None:
        self._write(_PREPARED, history)

    def publish(self, history: Sequence[Manifest]) -> None:
        if (self.path / _PREPARED).exists():
            os.replace(self.path / _PREPARED, self.path / _MANIFEST)
            sync(self.path)
            self._write_spare(history)
        else:  # an earlier try got this far
            self.record(history)

    def record(self, history: Sequence[Manifest]) -> None:
        self._write(_MANIFEST, history)
        self._write_spare(history)

    def remove_other_commits(self, history: Sequence[Manifest]) -> None:
        for folder in set(self.path.iterdir()) - set(map(self.checkpoint_of, history)):
            if _CHECKPOINT.fullmatch(folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    def _read(self, name: str) -> list[Manifest]:
        last = Manifest.decode((self.path / name).read_bytes(), self.path)
        if "files" not in last.contents:  # versions 1 and 2 had nothing else
            files = {key: value for key, value in last.contents.items() if key != _UNNEEDED}
            return [replace(last, contents={"files": files, "changed": []})]
        earlier = map(json.dumps, last.contents.pop("earlier"))
        return [*(Manifest.decode(text.encode(), self.path) for text in earlier), last]

    def _write(self, name: str, history: Sequence[Manifest]) -> None:
        unfinished = self.path / _UNFINISHED
        unfinished.write_bytes(_encode(history))
        sync(unfinished)
        os.replace(unfinished, self.path / name)
        sync(self.path)

    def _write_spare(self, history: Sequence[Manifest]) -> None:
        with suppress(OSError):  # no commit depends on it
            (self.path / _SPARE).write_bytes(_encode(history))


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _encode(history: Sequence[Manifest]) -> bytes:
    earlier = [json.loads(each.encode()) for each in history[:-1]]
    return replace(history[-1], contents=history[-1].contents | {"earlier": earlier}).encode()


def _fingerprint(file: Path) -> list[int]:
    """RocksDB checks each block of a table file as it reads it, so those are only measured."""
    return [file.stat().st_size, 0 if file.suffix == ".sst" else zlib.crc32(file.read_bytes())]
