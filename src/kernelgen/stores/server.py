"""Rows in Redis or Valkey. Every key starts with `kernelgen:<table>:`.

    owner              the name of the connection that writes the table
    manifest, prepared the last commit, and the next one
    rows:<bucket>      a hash of records by id
    undo:<bucket>      the committed record of each row that has changed; empty if there was none

Publishing drops the undo hashes, and opening plays them back.
"""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from kernelgen.stores.base import DurableStore, import_extra
from kernelgen.stores.encoding import decode_ids, decode_records, encode_ids, encode_records
from kernelgen.stores.manifest import Manifest, StoreError, StoreFull, StoreInUse
from kernelgen.stores.tensors import distinct, pieces
from kernelgen.tables.table import FIRST_ID

_BUCKET_SHIFT = 58
_BUCKETS = range(64)
_ROWS_PER_COMMAND = 1024
_TIMEOUT_SECONDS = 30

_TAKE_OVER = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""
# The arguments are keys and then their records; an empty record erases.
_WRITE = """
local count = #ARGV / 2
local earlier = redis.call('HMGET', KEYS[1], unpack(ARGV, 1, count))
for i = 1, count do
  local key, record = ARGV[i], ARGV[count + i]
  redis.call('HSETNX', KEYS[2], key, earlier[i] or '')
  if record == '' then redis.call('HDEL', KEYS[1], key)
  else redis.call('HSET', KEYS[1], key, record) end
end
"""
_UNDO = """
local page = redis.call('HSCAN', KEYS[2], ARGV[1], 'COUNT', 1024)
for i = 1, #page[2], 2 do
  local key, record = page[2][i], page[2][i + 1]
  redis.call('HDEL', KEYS[1], key)
  if record ~= '' then redis.call('HSET', KEYS[1], key, record) end
end
return {page[1], ''}
"""
_LIST_KEYS = """
local page, keys = redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', 4096), {}
for i = 1, #page[2], 2 do keys[#keys + 1] = page[2][i] end
return {page[1], table.concat(keys)}
"""

Command = Sequence[Any]


class ServerStore(DurableStore):
    """One connection carries every command and is the lock. Once it fails, the store stays failed,
    since a server that was restarted or taken over may have lost rows that were written back."""

    def __init__(self, url: str, table: str) -> None:
        self._redis = import_extra("redis", "ps", "the PS backend")
        address = urlsplit(url)
        self.place = f"table {table!r} at {address.netloc.rpartition('@')[2]}{address.path}"
        self._prefix = f"kernelgen:{table}:"
        self._name = f"kernelgen-{uuid.uuid4().hex}"
        self._failure: str | None = None
        options = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        # A URL that other clients share may set these too, and the lock depends on the name.
        fixed = {"client_name": self._name, "protocol": 2, "decode_responses": False}
        options |= self._redis.connection.parse_url(url) | fixed
        self._connection = self._redis.ConnectionPool(**options).make_connection()
        try:
            if (policy := self._info("memory")["maxmemory_policy"]) != "noeviction":
                raise StoreError(
                    f"{self.place} could lose rows: the server's maxmemory-policy is {policy}, "
                    "and must be noeviction"
                )
            self._lock()
            texts = self._call("MGET", self._key("manifest"), self._key("prepared"))
            self.committed, self.prepared = (
                None if text is None else Manifest.decode(text, self.place) for text in texts
            )
            if self.committed is None and self._call("EXISTS", *self._bucket_keys("rows")):
                raise StoreError(f"{self.place} is damaged: it has rows and no manifest")
        except BaseException:
            self.close()
            raise

    def _lock(self) -> None:
        owner = self._call("GET", self._key("owner")) or b""
        is_alive = owner and b" name=%s " % owner in self._call("CLIENT", "LIST")
        if is_alive or not self._call("EVAL", _TAKE_OVER, 1, self._key("owner"), owner, self._name):
            raise StoreInUse(f"{self.place} is in use by another table or process")

    def open(self, manifest: Manifest) -> None:
        if self.committed is None:
            self._call("SET", self._key("manifest"), manifest.encode())
            self.committed = manifest
        self.layout, self.prepared = self.committed.layout, None
        self._call("DEL", self._key("prepared"))
        for bucket in _BUCKETS:
            self._scan(_UNDO, bucket)
        self._call("UNLINK", *self._bucket_keys("undo"))
        found = sum(self._pipeline([("HLEN", key) for key in self._bucket_keys("rows")]))
        if found != self.committed.rows:
            expected = self.committed.rows
            raise StoreError(f"{self.place} is damaged: it has {found} of its {expected} rows")

    def get(self, ids: Tensor) -> Tensor:
        keys = encode_ids(ids)
        commands = [("HMGET", self._key("rows", at), *keys[run]) for at, run in _runs(ids)]
        values = list(chain.from_iterable(self._pipeline(commands)))
        return decode_records(values, self.layout, self.place)

    def put(self, ids: Tensor, records: Tensor) -> None:
        self._write(ids, encode_records(records))

    def erase(self, ids: Tensor) -> None:
        self._write(ids, [b""] * len(ids))

    def _write(self, ids: Tensor, values: list[bytes]) -> None:
        keys = encode_ids(ids)
        self._pipeline(
            [(*self._script(_WRITE, at), *keys[run], *values[run]) for at, run in _runs(ids)]
        )

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        for bucket in _BUCKETS[_bucket_of(first) : _bucket_of(last) + 1]:
            if keys := self._scan(_LIST_KEYS, bucket):
                ids = distinct(decode_ids(keys))
                yield from pieces(ids[(ids >= first) & (ids <= last)], self.chunk_rows)

    def prepare(self, manifest: Manifest) -> None:
        self._call("SET", self._key("prepared"), manifest.encode())
        if manifest.peers:  # one of them may publish first
            self._persist()
        self.prepared = manifest

    def publish(self) -> None:
        if self.prepared is not None:  # unless an earlier try got this far
            manifest = ("SET", self._key("manifest"), self.prepared.encode())
            cleanup = ("UNLINK", self._key("prepared"), *self._bucket_keys("undo"))
            try:
                self._pipeline([("MULTI",), manifest, cleanup, ("EXEC",)])
            except StoreError as error:  # a later write would become part of this commit
                self._failure = f"{error} (reopen it to get the last commit)"
                raise StoreError(self._failure) from error
            self.committed, self.prepared = self.prepared, None
        self._persist()

    def _persist(self) -> None:
        """Wait until the server has all of this connection's writes on its disk."""
        if self._info("persistence")["aof_enabled"] == "0":
            self._save("BGSAVE", "rdb_last_bgsave_status")
        elif self._call("COMMAND", "INFO", "WAITAOF") != [None]:
            self._call("WAITAOF", 1, 0, 0)
        else:
            self._save("BGREWRITEAOF", "aof_last_bgrewrite_status")

    def _save(self, command: str, outcome: str) -> None:
        while True:  # a save that is under way began too early to count
            self._wait_for_saves()
            try:
                self._call(command)
                break
            except StoreError as error:
                if "in progress" not in str(error) and "is active" not in str(error):
                    raise
        if self._wait_for_saves()[outcome] != "ok":
            raise StoreError(f"cannot commit {self.place}: the server failed to write to its disk")

    def _wait_for_saves(self) -> dict[str, str]:
        flags = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
        while "1" in map((info := self._info("persistence")).get, flags):
            time.sleep(0.002)
        return info

    def close(self) -> None:
        with suppress(StoreError):  # the server may take a moment to notice a closed connection
            self._call("EVAL", _TAKE_OVER, 1, self._key("owner"), self._name, "")
        self._failure = "it is closed"
        self._connection.disconnect()

    @property
    def stored_bytes(self) -> int:
        keys = self._bucket_keys("rows") + self._bucket_keys("undo")
        return sum(filter(None, self._pipeline([("MEMORY", "USAGE", key) for key in keys])))

    def _key(self, *parts: object) -> str:
        return self._prefix + ":".join(map(str, parts))

    def _bucket_keys(self, kind: str) -> list[str]:
        return [self._key(kind, bucket) for bucket in _BUCKETS]

    def _script(self, script: str, bucket: int) -> Command:
        return ("EVAL", script, 2, self._key("rows", bucket), self._key("undo", bucket))

    def _scan(self, script: str, bucket: int) -> bytes:
        """Run a script that takes a cursor to its end, and join what it returns."""
        cursor, pages = None, []
        while cursor != b"0":
            cursor, page = self._call(*self._script(script, bucket), cursor or 0)
            pages.append(page)
        return b"".join(pages)

    def _info(self, section: str) -> dict[str, str]:
        lines = self._call("INFO", section).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def _call(self, *command: object) -> Any:
        return self._pipeline([command])[0]

    def _pipeline(self, commands: Sequence[Command]) -> list[Any]:
        if self._failure is not None:
            raise StoreError(f"cannot use {self.place}: {self._failure}")
        self._failure = "a command was interrupted; reopen it to get the last commit"
        try:
            for command in commands:
                self._connection.send_command(*command, check_health=False)
            replies = [self._reply() for _ in commands]
        except (self._redis.RedisError, OSError) as error:
            self._failure = f"{error} (reopen it to get the last commit)"
            raise StoreError(f"cannot reach {self.place}: {self._failure}") from error
        self._failure = None
        for reply in replies:
            if isinstance(reply, Exception):
                kind = StoreFull if "maxmemory" in str(reply) else StoreError
                raise kind(f"the server refused a command for {self.place}: {reply}")
        return replies

    def _reply(self) -> Any:
        try:
            return self._connection.read_response()
        except self._redis.ResponseError as error:  # the later replies must still be read
            return error


def _bucket_of(id_: int) -> int:
    return (id_ - FIRST_ID) >> _BUCKET_SHIFT


def _runs(ids: Tensor) -> Iterator[tuple[int, slice]]:
    """Cuts ascending ids into commands, each within one bucket."""
    buckets, counts = torch.unique_consecutive(ids >> _BUCKET_SHIFT, return_counts=True)
    start = 0
    for bucket, count in zip(buckets.tolist(), counts.tolist(), strict=True):
        for first in range(start, start + count, _ROWS_PER_COMMAND):
            last = min(first + _ROWS_PER_COMMAND, start + count)
            yield _bucket_of(bucket << _BUCKET_SHIFT), slice(first, last)
        start += count
