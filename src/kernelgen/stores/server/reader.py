"""Reads commits while another process writes, with no lock, script or transaction.

A read takes the working rows, then learns which logs there are, then reads those. A row that had
changed by the first step is in a log by the last.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any

import torch
from torch import Tensor

from kernelgen.stores.base import CommitView, rows_per_chunk
from kernelgen.stores.encoding import decode_records
from kernelgen.stores.manifest import Manifest, StoreError, find_commit
from kernelgen.stores.records import RecordLayout
from kernelgen.stores.server.connection import Arguments, Command, Connection, Refused
from kernelgen.stores.server.history import History, log_of
from kernelgen.stores.server.keys import BUCKETS, Keys, buckets_between, ids_of, runs
from kernelgen.stores.tensors import pieces


class Reader:
    def __init__(
        self, server: Connection, keys: Keys, send: Callable[[Sequence[Command]], list[Any]]
    ) -> None:
        self._send = send
        self.server, self.keys, self.place = server, keys, server.place
        self.history = History()
        # Writers of formats 1 and 2 change only the last two.
        self._watched = [keys("version"), keys("manifest"), keys("owner")]
        self._seen: list[bytes | None] | None = None
        self._rows = keys.all_rows()
        self._present: dict[str, int] = {}  # how many hashes each group had at its last lookup
        self._may_omit_values = True  # from a scan, which Redis allows since 7.4

    def refresh(self) -> History:
        self._read([])
        return self.history

    def _read(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands, and then bring `history` up to date."""
        *replies, watched = self._send([*commands, ("MGET", *self._watched)])
        if watched != self._seen:
            keys = [*self._watched, self.keys("history"), self.keys("prepared")]
            *watched, history, prepared = self._send([("MGET", *keys)])[0]
            self.history, self._seen = self._decode(*watched[1:], history, prepared), watched
            self._present.clear()
        return replies

    def _decode(self, *texts: bytes | None) -> History:
        manifest, owner, history, prepared = texts
        if manifest is None:
            if history is not None or (owner and self.history.commits):
                raise StoreError(f"{self.place} is damaged: its manifest is missing")
            return History()
        last = Manifest.decode(manifest, self.place)  # which refuses a newer format
        if history is not None:
            return History.decode(history, self.place)
        if last.contents:
            raise StoreError(f"{self.place} is damaged: its history is missing")
        following = None if prepared is None else Manifest.decode(prepared, self.place)
        return History.of_older_format(last, following, (owner or b"").hex())

    def find(self, commit: str) -> Manifest:
        return find_commit(self.history.commits, commit, self.place)

    def _at(
        self, commit: str, read_rows: Callable[[], Any], read_logs: Callable[[list[int]], Any]
    ) -> tuple[Any, Any]:
        """Each function must end with a `_read`."""
        while True:
            before = self.history.epoch, self.server.name
            rows = read_rows()
            logs = read_logs(self.history.logs_from(self.find(commit)))
            self.find(commit)
            if before == (self.history.epoch, self.server.name):
                return rows, logs

    def working_values(self, ids: Tensor) -> list[bytes | None]:
        return self._look_up([self._rows], list(runs(ids)))

    def _look_up(
        self, groups: Sequence[list[str]], parts: Sequence[tuple[int, Arguments]]
    ) -> list[bytes | None]:
        """Each group has a hash for each bucket. One that was deleted must not read as misses."""
        commands = [("HMGET", hashes[bucket], run) for hashes in groups for bucket, run in parts]
        replies = self._read([*commands, *(("EXISTS", *hashes) for hashes in groups)])
        for hashes, present in zip(groups, replies[len(commands) :], strict=True):
            if present < self._present.get(hashes[0], len(hashes)):
                self.count(hashes)
            self._present[hashes[0]] = present
        return list(chain.from_iterable(replies[: len(commands)]))

    def values(self, commit: str, ids: Tensor) -> list[bytes | None]:
        parts = list(runs(ids))
        values, earlier = self._at(
            commit,
            lambda: self._look_up([self._rows], parts),
            lambda logs: self._look_up([self.keys.all_logs([log]) for log in logs], parts),
        )
        for position, value in zip(cycle(range(len(ids))), earlier):
            if value is not None:
                values[position] = value or None
        return list(values)

    def ids(self, commit: str, bucket: int) -> Tensor:
        working, changed = self._at(
            commit,
            lambda: self._ids_in([self.keys.rows(bucket)]),
            lambda logs: self._ids_in([self.keys.log(log, bucket) for log in logs]),
        )
        found = [working[~torch.isin(working, changed)]]
        for part in pieces(changed, self.chunk_rows(commit)):
            present = [value is not None for value in self.values(commit, part)]
            found.append(part[torch.tensor(present, device="cpu")])
        return torch.cat(found).sort().values

    def changed_ids(self, since: str, until: str) -> Iterator[Tensor]:
        self.refresh()
        for bucket in BUCKETS:
            first, stop = sorted(log_of(self.find(commit)) for commit in (since, until))
            logs = [log for log in reversed(self.history.logs) if first <= log < stop]
            ids = self._ids_in([self.keys.log(log, bucket) for log in logs])
            yield from pieces(ids, min(map(self.chunk_rows, (since, until))))  # if both are kept

    def chunk_rows(self, commit: str) -> int:
        return rows_per_chunk(self.find(commit).layout)

    def _ids_in(self, hashes: Sequence[str]) -> Tensor:
        fields = []
        for key in hashes:
            cursor = None
            while cursor != b"0":
                cursor, page = self._scan(key, cursor or b"0")
                fields.append(b"".join(page))
        self.refresh()
        return ids_of(b"".join(fields))

    def _scan(self, key: str, cursor: bytes) -> tuple[bytes, list[bytes]]:
        """A server checks the options only if the hash exists, so no one probe can tell."""
        command = ("HSCAN", key, cursor, "COUNT", 4096)
        if self._may_omit_values:
            try:
                cursor, page = self.server.call(*command, "NOVALUES")
                return cursor, page
            except Refused as error:
                if "syntax" not in error.reason:
                    raise
                self._may_omit_values = False
        cursor, page = self.server.call(*command)
        return cursor, page[::2]

    def verify(self, commit: str) -> Manifest:
        """Returns the commit's manifest, with its sightings."""
        rows, changed = self._at(
            commit,
            lambda: self.count(self._rows),
            lambda logs: self.count(self.keys.all_logs(logs)),
        )
        manifest = self.find(commit)
        if not changed:
            self.check_rows(rows, manifest)
        sightings = self.sightings(manifest)
        return self.find(commit).with_sightings(sightings, self.place)

    def sightings(self, manifest: Manifest) -> bytes:
        return self._read([("GET", self.keys("sightings", log_of(manifest)))])[0] or b""

    def count(self, hashes: Sequence[str]) -> int:
        """The entries of some hashes, each of which must have as many as the writer left in it."""
        commands = []
        for key in hashes:
            noted = ("HGET", self.keys("sizes"), key)
            commands += [noted, ("HLEN", key), noted]  # the writer may come in between
        replies = self._read(commands)
        for at, key in enumerate(hashes):
            before, size, after = replies[3 * at : 3 * at + 3]
            if before is not None and before == after and int(before) != size:
                raise StoreError(f"{self.place} is damaged: another program has changed {key}")
        return sum(replies[1::3])

    def check_rows(self, found: int, manifest: Manifest) -> None:
        if found != manifest.rows:
            raise StoreError(f"{self.place} is damaged: it has {found} of its {manifest.rows} rows")


@dataclass(frozen=True)
class View(CommitView):
    reader: Reader
    commit: str

    def get(self, ids: Tensor, layout: RecordLayout) -> Tensor:
        return decode_records(self.reader.values(self.commit, ids), layout, self.reader.place)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        for bucket in buckets_between(first, last):
            ids = self.reader.ids(self.commit, bucket)
            yield from pieces(
                ids[(ids >= first) & (ids <= last)], self.reader.chunk_rows(self.commit)
            )
