"""The right to write a table. It belongs to one connection, for as long as that is open."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelgen.stores.manifest import StoreError, StoreInUse
from kernelgen.stores.server import persistence, scripts
from kernelgen.stores.server.connection import Command, Connection, Refused
from kernelgen.stores.server.keys import Keys

Script = tuple[str, Sequence[str], Sequence[Any]]  # its text, keys and arguments

_NOT_OWNER = "its keys were deleted, or another process has taken it over"
# What may first be needed hours after opening, each with a number of arguments that it accepts.
_COMMANDS = {"HSET": 3, "HSETNX": 3, "HDEL": 2, "HEXISTS": 2, "HMGET": 2, "HSCAN": 2, "UNLINK": 1}


class Owner:
    def __init__(self, server: Connection, keys: Keys) -> None:
        self.server, self.keys = server, keys
        self._names: list[bytes] = []  # under which it may hold the lock
        self._run_id = ""
        self._check_server()
        server.on_connect = self._take
        self._take()

    def _check_server(self) -> None:
        server = self.server
        if (policy := server.info("memory")["maxmemory_policy"]) != "noeviction":
            raise StoreError(
                f"{server.place} could lose rows: the server's maxmemory-policy is {policy}, "
                "and must be noeviction"
            )
        if server.info("cluster").get("cluster_enabled") == "1":
            raise StoreError(f"{server.place} cannot be kept on a cluster")
        needed = [(name, *[self.keys("sizes")] * count) for name, count in _COMMANDS.items()]
        for command in [("CLIENT", "LIST"), *needed]:
            if not server.allows(*command):
                name = "CLIENT LIST" if command[0] == "CLIENT" else command[0]
                raise StoreError(f"{server.place} needs {name}, which the server refuses")
        persistence.check(server)

    def _take(self) -> None:
        """Take the lock, or take it again on a new connection if nothing has happened meanwhile."""
        server = self.server
        server.call("CLIENT", "SETNAME", server.name)
        run_id = server.info("server").get("run_id", server.name)
        owner = server.call("GET", self.keys("owner")) or b""
        is_first = not self._names
        if is_first:
            self._run_id = run_id
        elif run_id != self._run_id:
            server.fail("the server was restarted, and may have lost rows")
        elif owner not in self._names:
            server.fail(_NOT_OWNER)
        is_held = is_first and owner and b" name=%s " % owner in server.call("CLIENT", "LIST")
        self._names.append(server.name.encode())
        if is_held or not self.run([(scripts.TAKE, [], [owner])])[0]:
            raise StoreInUse(f"{server.place} is in use by another table or process")

    def read(self, commands: Sequence[Command]) -> list[Any]:
        """A server that has been emptied would answer as if no row existed."""
        *replies, owner = self.server.pipeline([*commands, ("GET", self.keys("owner"))])
        if owner not in self._names:
            self.server.fail(_NOT_OWNER)
        return replies

    def run(self, calls: Sequence[Script]) -> list[Any]:
        try:
            return self._run(calls)
        except Refused as error:
            if "MISCONF" not in error.reason:
                raise
        persistence.resume_writes(self.server)
        return self._run(calls)

    def _run(self, calls: Sequence[Script]) -> list[Any]:
        server, common = self.server, (self.keys("owner"), self.keys("sizes"))
        while True:
            name = server.name
            commands = [
                ("EVAL", text, 2 + len(keys), *common, *keys, name, *arguments)
                for text, keys, arguments in calls
            ]
            try:
                return server.pipeline(commands)
            except Refused as error:
                if scripts.DAMAGED in error.reason:
                    server.fail("it is damaged, since another program has changed its keys")
                if scripts.NOT_OWNER not in error.reason:
                    raise
                if name == server.name:  # or else they went by a new connection, under the old name
                    server.fail(_NOT_OWNER)

    def scan(self, calls: Sequence[Script]) -> bytes:
        """Run scripts that take a cursor to their ends, side by side. Joins what they return."""
        pages, unfinished = [], [(call, b"0") for call in calls]
        while unfinished:
            replies = self.run([(text, keys, [at, *rest]) for (text, keys, rest), at in unfinished])
            pages += [page for _, page in replies]
            pairs = zip(unfinished, replies, strict=True)
            unfinished = [(call, at) for (call, _), (at, _) in pairs if at != b"0"]
        return b"".join(pages)

    def release(self) -> None:
        """Closing would do, but the server may take a moment to notice."""
        if self.server.is_connected:
            self.server.on_connect = None
            with suppress(StoreError):
                self._run([(scripts.RELEASE, [], [])])
