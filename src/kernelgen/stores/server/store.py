"""The working rows of a table on a server, and the steps that change its history."""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from kernelgen.stores.base import CommitView, DurableStore
from kernelgen.stores.encoding import decode_records
from kernelgen.stores.manifest import Manifest, StoreError
from kernelgen.stores.server import scripts
from kernelgen.stores.server.connection import Connection
from kernelgen.stores.server.history import History, log_of, starting
from kernelgen.stores.server.keys import (
    BUCKETS,
    ROWS_PER_COMMAND,
    Keys,
    buckets_between,
    ids_of,
    runs,
)
from kernelgen.stores.server.owner import Owner
from kernelgen.stores.server.persistence import persist
from kernelgen.stores.server.reader import Reader, View
from kernelgen.stores.tensors import pieces


class ServerStore(DurableStore):
    """Any call may fail at any point and be made again."""

    def __init__(self, url: str, table: str, read_only: bool = False) -> None:
        self._server, self._keys = Connection(url, table), Keys(table)
        self.place = self._server.place
        self._lock: Owner | None = None
        self._next: Manifest | None = None  # what was prepared, with its sightings
        self._is_unsure = False  # whether the server has a history that it did not confirm
        try:
            if not read_only:
                self._lock = Owner(self._server, self._keys)
            send = self._server.pipeline if self._lock is None else self._lock.read
            self._reader = Reader(self._server, self._keys, send)
            self.refresh()
            if not self.history and self._server.call("EXISTS", *self._keys.all_rows()):
                self.refresh()  # a writer may just have made it
                if not self.history:
                    raise StoreError(f"{self.place} is damaged: it has rows and no manifest")
            if read_only and not self.history:
                raise StoreError(f"{self.place} does not exist, so it cannot be opened to read")
        except BaseException:
            self.close()
            raise

    def refresh(self) -> None:
        history = self._reader.refresh()
        self.history = list(history.commits)
        self.prepared = None if self._lock is None else history.prepared
        if self._next is not None and self._next.commit == self.history[-1].commit:
            self.current, self._next = self._next, None
        self._is_unsure = False

    def open(self, manifest: Manifest, commit: str | None = None) -> None:
        if not self.history:
            self._save(History(commits=(starting(0, manifest),)))
        commit = self.history[-1].commit if commit is None else commit
        if self.prepared is not None:
            self.verify(commit)  # before anything changes
            self._save(replace(self._history, prepared=None))
        self.checkout(commit)
        self.layout = self.current.layout

    def checkout(self, commit: str) -> None:
        manifest = self._reader.verify(commit)
        if self._lock is None:
            self.refresh()
        else:
            if self._history.prepared is None:
                self._discard()
                self._check_count(self.history[-1])
            if self._history.prepared is not None or commit != self.history[-1].commit:
                self._play_back(manifest, even_if_full=False)
                self._check_count(manifest)
        self.current = manifest

    def _discard(self) -> None:
        """Go back to the last commit, and free the logs that have been written since."""
        last = self._history.commits[-1]
        spent = self._keys.all_logs(self._history.logs_from(last))
        if self._server.call("EXISTS", *spent):
            self._play_back(last, even_if_full=True)
            logs = tuple(log for log in self._history.logs if log <= log_of(last))
            self._save(replace(self._history, logs=logs, epoch=uuid.uuid4().hex), deleted=spent)
        if self._history.is_stored:
            self._merge_logs()

    def _play_back(self, manifest: Manifest, even_if_full: bool) -> None:
        """These writes are logged like any others, so every commit stays as it is."""
        keys, head = self._keys, self._head()
        for log in self._history.logs_from(manifest):
            hashes = [[keys.rows(at), keys.log(head, at), keys.log(log, at)] for at in BUCKETS]
            self._owner.scan([(scripts.PLAY_BACK, each, [even_if_full]) for each in hashes])

    def _check_count(self, manifest: Manifest) -> None:
        self._reader.check_rows(self._reader.count(self._keys.all_rows()), manifest)

    def get(self, ids: Tensor) -> Tensor:
        if self._lock is None:
            return self.view(self.current.commit).get(ids, self.layout)
        return decode_records(self._reader.working_values(ids), self.layout, self.place)

    def put(self, ids: Tensor, records: Tensor) -> None:
        keys, head = self._keys, self._head()
        calls: list[tuple[str, list[str], list[object]]] = []
        room = 0
        for bucket, run in runs(ids, records):  # small ones share a call
            if (count := len(run.frames)) > room:
                calls.append((scripts.WRITE, [], []))
                room = ROWS_PER_COMMAND
            calls[-1][1].extend((keys.rows(bucket), keys.log(head, bucket)))
            calls[-1][2].extend((count, run))
            room -= count
        self._owner.run(calls)

    def erase(self, ids: Tensor) -> None:
        self.put(ids, torch.empty(len(ids), 0, dtype=torch.uint8, device="cpu"))

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        if self._lock is None:
            yield from self.view(self.current.commit).ids(first, last)
            return
        for bucket in buckets_between(first, last):
            ids = ids_of(self._lock.scan([(scripts.LIST_IDS, [self._keys.rows(bucket)], [])]))
            yield from pieces(ids[(ids >= first) & (ids <= last)], self.chunk_rows)

    def prepare(self, manifest: Manifest) -> None:
        self._check_count(manifest)
        log = self._head() + 1
        prepared = starting(log, manifest)
        self._next = replace(prepared, sightings=manifest.sightings)
        history = replace(self._history, prepared=prepared, logs=(*self._history.logs, log))
        self._save(history, sightings=manifest.sightings)
        self._merge_logs()
        if manifest.peers:  # one of them may publish first
            persist(self._server)

    def publish(self) -> None:
        if (history := self._history).prepared is not None:  # unless an earlier try got this far
            self._verify_prepared(history.prepared)
            self._save(replace(history, commits=history.manifests, prepared=None))
        persist(self._server)
        self._owner.read([])  # what was saved was this table, and not an emptied server

    def _verify_prepared(self, prepared: Manifest) -> None:
        """It may have lain there since a crash."""
        reader = self._reader
        prepared.with_sightings(reader.sightings(prepared), self.place)
        rows = reader.count(self._keys.all_rows())
        if not reader.count(self._keys.all_logs(self._history.logs_from(prepared))):
            reader.check_rows(rows, prepared)

    def drop(self, commits: Collection[str]) -> None:
        *older, last = self._history.commits
        kept = tuple(manifest for manifest in older if manifest.commit not in commits)
        if len(kept) < len(older):
            self._save(replace(self._history, commits=(*kept, last)))
        self._merge_logs()

    def _merge_logs(self) -> None:
        """Leave one log for each commit."""
        keys = self._keys
        while True:
            history = self._history
            started = set(map(log_of, history.manifests))
            pair = next((each for each in pairwise(history.logs) if each[1] not in started), None)
            if pair is None:
                return
            older, newer = pair
            hashes = [[keys.log(newer, at), keys.log(older, at)] for at in BUCKETS]
            self._owner.scan([(scripts.MERGE, each, []) for each in hashes])
            self._save(replace(history, logs=tuple(log for log in history.logs if log != newer)))

    def _save(
        self, history: History, sightings: bytes = b"", deleted: Collection[str] = ()
    ) -> None:
        """In one atomic step, which deletes whatever the new history has no use for."""
        keys, earlier = self._keys, self._history
        history = replace(history, logs=tuple(reversed(history.logs_from(history.commits[0]))))
        values = {
            keys("version"): uuid.uuid4().hex.encode(),
            keys("history"): history.encode(),
            keys("manifest"): history.commits[-1].encode(),
        }
        if sightings:
            values[keys("sightings", history.logs[-1])] = sightings
        dropped = set(map(log_of, earlier.manifests)) - set(map(log_of, history.manifests))
        unused = [keys("prepared"), *(keys("sightings", log) for log in dropped)]
        unused += keys.all_logs(set(earlier.logs) - set(history.logs))
        self._is_unsure = True
        self._owner.run([(scripts.SAVE, [*values, *unused, *deleted], list(values.values()))])
        self.refresh()

    @property
    def _history(self) -> History:
        if self._is_unsure:
            self.refresh()
        return self._reader.history

    def _head(self) -> int:
        """The log for new writes. Older releases must refuse the table from the first of them."""
        if not self._history.is_stored:
            self._save(self._history)
        return self._history.logs[-1]

    @property
    def _owner(self) -> Owner:
        if self._lock is None:
            raise StoreError(f"{self.place} was opened only to read")
        return self._lock

    def verify(self, commit: str) -> None:
        self._reader.verify(commit)

    def view(self, commit: str) -> CommitView:
        self._reader.find(commit)
        return View(self._reader, commit)

    def changed_ids(self, since: str, until: str) -> Iterator[Tensor]:
        for commit in (since, until):
            self._reader.verify(commit)
        return self._reader.changed_ids(since, until)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._server.close()

    @property
    def is_lost(self) -> bool:
        return self._server.failure is not None

    @property
    def stored_bytes(self) -> int:
        keys = self._keys.all_rows() + self._keys.all_logs(self._history.logs)
        return sum(filter(None, self._server.pipeline([("MEMORY", "USAGE", key) for key in keys])))
