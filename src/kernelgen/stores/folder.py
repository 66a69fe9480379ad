"""A table's folder: its lock, its manifests, and the immutable files of each commit.

manifest.json   names the last commit, and lists its files
prepared.json   the next manifest, until it is renamed
commit-<name>/  a RocksDB checkpoint, which is never opened
work/           the live database; it starts as hard links to the last commit
"""

import fcntl
import os
import re
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

from kernelgen.stores.manifest import Manifest, StoreError, StoreInUse

_MANIFEST, _PREPARED, _UNFINISHED = "manifest.json", "prepared.json", "unfinished.json"
_CHECKPOINT = re.compile(r"commit-[0-9a-f]{16}(\.tmp)?")  # RocksDB adds the suffix as it writes one


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"
        path.mkdir(parents=True, exist_ok=True)
        self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._handle)
            raise StoreInUse(
                f"{path} is in use by another table or process; each table needs its own folder"
            ) from None

    def unlock(self) -> None:
        fcntl.flock(self._handle, fcntl.LOCK_UN)  # a forked child would otherwise keep it
        os.close(self._handle)

    def manifests(self) -> tuple[Manifest | None, Manifest | None]:
        """The committed one, and the prepared one."""
        names = set(os.listdir(self.path)) - {_UNFINISHED, "lost+found"}
        if names and _MANIFEST not in names:
            raise StoreError(
                f"{self.path} is not empty and has no {_MANIFEST}: it is damaged, or it is not "
                "a virtual table's folder"
            )
        committed, prepared = (
            Manifest.decode((self.path / name).read_bytes(), self.path) if name in names else None
            for name in (_MANIFEST, _PREPARED)
        )
        return committed, prepared

    def checkpoint_of(self, manifest: Manifest) -> Path:
        return self.path / f"commit-{manifest.commit}"

    def verify(self, manifest: Manifest) -> None:
        for name, expected in manifest.contents.items():
            file = self.checkpoint_of(manifest) / name
            if not file.is_file() or _fingerprint(file) != expected:
                raise StoreError(f"{self.path} is damaged: {file} is missing or has changed")

    def create(self, manifest: Manifest) -> None:
        self._write(_MANIFEST, manifest)
        sync(self.path.parent)

    def restart_work(self, manifest: Manifest) -> None:
        (self.path / _PREPARED).unlink(missing_ok=True)
        self.remove_other_commits(manifest)
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        for name in manifest.contents:
            source = self.checkpoint_of(manifest) / name
            try:
                (os.link if source.suffix == ".sst" else shutil.copy)(source, self.work / name)
            except OSError:  # a file system without hard links
                shutil.copy(source, self.work / name)

    def prepare(self, manifest: Manifest) -> Manifest:
        """Seal the checkpoint that was made for `manifest`."""
        files = sorted(self.checkpoint_of(manifest).iterdir())
        manifest = replace(manifest, contents={file.name: _fingerprint(file) for file in files})
        self._write(_PREPARED, manifest)
        return manifest

    def publish(self, manifest: Manifest) -> None:
        if (self.path / _PREPARED).exists():  # unless an earlier try got this far
            os.replace(self.path / _PREPARED, self.path / _MANIFEST)
        os.fsync(self._handle)
        self.remove_other_commits(manifest)

    def remove_other_commits(self, manifest: Manifest) -> None:
        for folder in set(self.path.iterdir()) - {self.checkpoint_of(manifest)}:
            if _CHECKPOINT.fullmatch(folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, name: str, manifest: Manifest) -> None:
        unfinished = self.path / _UNFINISHED
        unfinished.write_bytes(manifest.encode())
        sync(unfinished)
        os.replace(unfinished, self.path / name)
        os.fsync(self._handle)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _fingerprint(file: Path) -> list[int]:
    """RocksDB checks each block of a table file as it reads it, so those are only measured."""
    return [file.stat().st_size, 0 if file.suffix == ".sst" else zlib.crc32(file.read_bytes())]
