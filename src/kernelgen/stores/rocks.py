"""Rows in an embedded RocksDB. A commit is a checkpoint, so there is no write-ahead log."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kernelgen.stores.base import DurableStore, rows_per_chunk
from kernelgen.stores.changed_ids import ChangedIds, Run, RunFolder
from kernelgen.stores.database import Database, open_for_reading, open_for_writing, reporting
from kernelgen.stores.folder import Folder
from kernelgen.stores.folder_lock import FolderLock
from kernelgen.stores.manifest import Manifest, StoreError, StoreFull
from kernelgen.stores.tensors import pieces

_MOST_READERS = 8
_first_process: dict[str, int] = {}


class _RocksStore(DurableStore):
    """`may_use_spare` allows the copy of a damaged manifest, which may lack the last commit."""

    def __init__(self, path: Path, may_use_spare: bool) -> None:
        if _first_process.setdefault("id", os.getpid()) != os.getpid():
            raise StoreError(
                f"cannot open {path} in a fork of a process that has used RocksDB, whose threads "
                'do not survive a fork. Start this process with the "spawn" method'
            )
        self.place, self.prepared, self._may_use_spare = str(path), None, may_use_spare
        self._folder = Folder(path)
        self._runs = RunFolder(self._folder.changes)
        self._database: Database | None = None
        self._readers = ThreadPoolExecutor(
            min(_MOST_READERS, os.cpu_count() or 1), "kernelgen-read"
        )

    @property
    def _rows(self) -> Database:
        if self._database is None:
            raise StoreError(f"{self.place} is closed, or failed to check out a commit")
        return self._database

    def get(self, ids: Tensor) -> Tensor:
        return self._rows.get(ids, self.layout)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        """Each chunk is sought anew, since a checkout between two replaces the database."""
        while first <= last:
            self._rows.chunk_rows = self.chunk_rows
            if (chunk := next(self._rows.ids(first, last), None)) is None:
                return
            yield chunk
            first = int(chunk[-1]) + 1

    def view(self, commit: str) -> Database:
        with self._using("read", commit):
            return self._open_commit(self.find(commit))[0]

    def _open_commit(
        self, manifest: Manifest, holds_files: bool = True
    ) -> tuple[Database, Manifest]:
        """Also gives the manifest with its sightings."""
        self._folder.verify(manifest)
        handle = open_for_reading(self._folder.files_of(manifest), holds_files)
        database = Database(handle, self.place, self._readers, rows_per_chunk(manifest.layout))
        # Again, since RocksDB passes over some files that go missing as it opens them.
        return database, self._folder.verify(manifest)

    def changed_ids(self, since: str, until: str) -> Iterator[Tensor]:
        with self._using("compare the commits of", since, until):
            while True:
                runs = self._runs_between(since, until)
                try:
                    block = next(blocks := self._runs.union(runs), None)
                    break
                except FileNotFoundError:  # the writer may have merged it into another
                    self.refresh()
                    if self._runs_between(since, until) == runs:
                        raise
            while block is not None:
                yield from pieces(torch.from_numpy(block), self.chunk_rows)
                block = next(blocks, None)

    def _runs_between(self, one: str, other: str) -> list[Run]:
        start, stop = sorted(self.history.index(self.find(each)) for each in (one, other))
        return _runs_of(self.history[start + 1 : stop + 1])

    @contextmanager
    def _using(self, action: str, *commits: str) -> Iterator[None]:
        """Tells a commit that the writer has dropped from one that is damaged."""
        try:
            with reporting(action, self.place):
                yield
        except StoreError:
            self.refresh()
            for commit in commits:
                self.find(commit)
            raise

    def _replace_database(self, database: Database | None) -> None:
        earlier, self._database = self._database, database
        if earlier is not None:
            earlier.close()

    def close(self) -> None:
        self._readers.shutdown(wait=False)
        self._replace_database(None)

    @property
    def memory_bytes(self) -> int:
        return self._rows.total("size-all-mem-tables", "estimate-table-readers-mem")

    @property
    def stored_bytes(self) -> int:
        return self._rows.total("total-sst-files-size")


class RocksReader(_RocksStore):
    """It holds its commit's files open, so it does not miss them when the writer removes them."""

    def __init__(self, path: Path, may_use_spare: bool) -> None:
        super().__init__(path, may_use_spare)
        self._verified: tuple[Database, Manifest] | None = None
        self.refresh()

    def refresh(self) -> None:
        with reporting("open", self.place):
            history = self._folder.history(self._may_use_spare)
        if not history:
            raise StoreError(f"there is no virtual table to read in {self.place}")
        self.history = history

    def open(self, manifest: Manifest, commit: str | None = None) -> None:
        self.checkout(self.history[-1].commit if commit is None else commit)
        self.layout = self.current.layout

    def verify(self, commit: str) -> None:
        """It stays open, so that a checkout of several tables cannot fail half way."""
        is_verified = self._verified is not None and self._verified[1].commit == commit
        if not is_verified and not self._is_at(commit):
            with self._using("open", commit):
                self._verified = self._open_commit(self.find(commit))

    def checkout(self, commit: str) -> None:
        if not self._is_at(commit):
            self.verify(commit)
            assert self._verified is not None
            (database, self.current), self._verified = self._verified, None
            self._replace_database(database)

    def _is_at(self, commit: str) -> bool:
        return self._database is not None and self.current.commit == commit

    def close(self) -> None:
        self._verified = None
        super().close()

    def _refuse(self, *arguments: object) -> None:
        raise StoreError(f"{self.place} is open read-only")

    put = erase = prepare = publish = drop = _refuse  # type: ignore[assignment]


class RocksWriter(_RocksStore):
    def __init__(self, path: Path, may_use_spare: bool, buffer_bytes: int) -> None:
        super().__init__(path, may_use_spare)
        self._buffer_bytes = buffer_bytes
        self._is_recorded = True  # whether the folder lists no more than `history`
        # Together, the ids whose working records may differ from those of the last commit.
        self._changed = ChangedIds(self._runs)
        self._sealed: list[Run] = []  # up to the last `prepare`
        with reporting("open", self.place):
            self._folder.make()
            self._lock = FolderLock(path)
            try:
                self._folder.history(may_use_spare)  # a folder of other files gets no lock file
                self._lock.exclude_other_hosts()
                self.history = self._folder.history(may_use_spare)
                self.prepared = self._folder.prepared(may_use_spare)
            except BaseException:
                self._lock.release()
                raise

    def open(self, manifest: Manifest, commit: str | None = None) -> None:
        if not self.history or self._may_use_spare:
            history = self.history or [replace(manifest, contents={"files": {}, "changed": []})]
            with reporting("open", self.place):
                self._folder.record(history)
            self.history = history
        self.checkout(self.history[-1].commit if commit is None else commit)
        self.layout = self.current.layout

    def verify(self, commit: str) -> None:
        self.view(commit).close()

    def checkout(self, commit: str) -> None:
        with reporting("open", self.place):
            manifest = self._folder.verify(self.find(commit))
            self._replace_database(None)
            self._folder.restart_work(manifest)
            self.prepared, self._sealed = None, []
            later = self._runs_between(commit, self.history[-1].commit)
            self._changed = ChangedIds(self._runs, later)
            self._clear_away()
            handle = open_for_writing(self._folder.work, self._buffer_bytes)
        self._database, self.current = Database(handle, self.place, self._readers, 1), manifest

    def put(self, ids: Tensor, records: Tensor) -> None:
        with reporting("write", self.place):
            self._begin_write(ids)
            self._rows.put(ids, records)

    def erase(self, ids: Tensor) -> None:
        with reporting("write", self.place):
            self._begin_write(ids)
            self._rows.erase(ids)

    def _begin_write(self, ids: Tensor) -> None:
        self._check_room(len(ids))
        is_compared = self.history[-1].commit or self.prepared  # the first has none before it
        if is_compared and self._changed.add(ids.numpy()):
            self._clear_away()

    def _check_room(self, more_rows: int) -> None:
        """Once RocksDB itself has met a full disk, it takes no writes for some time."""
        buffered = self._rows.total("num-entries-active-mem-table", "num-entries-imm-mem-tables")
        needed = (more_rows + buffered) * (self.layout.bytes + 64) + (256 << 10)
        if shutil.disk_usage(self._folder.work).free < needed:
            raise StoreFull(f"cannot write {self.place}: No space left on device")

    def prepare(self, manifest: Manifest) -> None:
        with reporting("commit to", self.place):
            self.prepared = None
            self._clear_away()
            self._check_room(0)
            self._changed.spill()
            self._sealed = self._runs.compact(self._sealed + self._changed.runs)
            self._changed.runs = []
            self._folder.sync_changes(run.name for run in self._sealed)
            self._rows.write_checkpoint(self._folder.checkpoint_of(manifest))
            contents = {"files": self._folder.seal(manifest), "changed": self._sealed}
            manifest = replace(manifest.without_sightings(), contents=contents)
            self._open_commit(manifest, holds_files=False)[0].close()
            self._folder.prepare([*self.history, manifest])
            self.prepared = manifest

    def publish(self) -> None:
        if self.prepared is None:  # an earlier try got this far
            return
        history = [*self.history, self.prepared]
        with reporting("commit to", self.place):
            current = self._folder.verify(self.prepared)
            self._folder.publish(history)
        self.history, self.current, self.prepared, self._sealed = history, current, None, []

    def drop(self, commits: Collection[str]) -> None:
        kept: list[Manifest] = []
        runs: list[Run] = []
        with reporting("drop commits of", self.place):
            for manifest in self.history:
                runs += _runs_of([manifest])  # those of a dropped commit pass to the next
                if manifest.commit not in commits:
                    runs = self._runs.compact(runs) if kept else []
                    kept.append(replace(manifest, contents=manifest.contents | {"changed": runs}))
                    runs = []
            if merged := set(_runs_of(kept)) - set(_runs_of(self.history)):
                self._folder.sync_changes(run.name for run in merged)
            self._is_recorded, self.history = False, kept
            self._clear_away()

    def _clear_away(self) -> None:
        """Remove the files that nothing refers to."""
        if not self._is_recorded:
            self._folder.record(self.history)
            self._is_recorded = True
        needed = self.history + ([self.prepared] if self.prepared else [])
        self._folder.remove_other_commits(needed)
        self._runs.remove_others(_runs_of(needed) + self._sealed + self._changed.runs)

    def close(self) -> None:
        was_open = self._database is not None
        super().close()
        if was_open:
            shutil.rmtree(self._folder.work, ignore_errors=True)
        self._lock.release()

    @property
    def is_lost(self) -> bool:
        return self._database is None or self._database.has_failed


def _runs_of(commits: Iterable[Manifest]) -> list[Run]:
    return [Run(*run) for manifest in commits for run in manifest.contents["changed"]]
