"""One connection to a server, which carries every command of a table."""

import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor

from kernelgen.stores.base import import_extra
from kernelgen.stores.manifest import StoreError, StoreFull
from kernelgen.stores.server.url import Url

Command = Sequence[Any]


class Refused(StoreError):
    """The server answered a command with an error."""

    reason: str


class RefusedAsFull(Refused, StoreFull):
    """For want of memory, or because it cannot write to its disk."""


class Arguments(NamedTuple):
    """The last arguments of a command, already in the protocol's form, a few to each row."""

    frames: Any  # a numpy matrix of bytes
    per_row: int

    @classmethod
    def of(cls, *columns: Tensor) -> "Arguments":
        """An argument for each row of each matrix. None becomes a Python object."""
        parts, count = [], len(columns[0])
        for column in columns:
            data = column.contiguous().view(torch.uint8)
            before, after = (
                torch.tensor(list(text), dtype=torch.uint8, device="cpu").expand(count, -1)
                for text in (b"$%d\r\n" % data.shape[1], b"\r\n")
            )
            parts += [before.numpy(), data.numpy(), after.numpy()]
        numpy = import_extra("numpy", "ps", "the PS backend")
        return cls(numpy.concatenate(parts, axis=1), len(columns))

    def rows(self, run: slice) -> "Arguments":
        return Arguments(self.frames[run], self.per_row)


class Connection:
    """A connection that breaks is made anew, so every command must be safe to repeat."""

    def __init__(self, url: str, table: str) -> None:
        self._redis = import_extra("redis", "ps", "the PS backend")
        self.url = Url.parse(url)
        self.place = f"table {table!r} at {self.url.address}"
        self.name = ""  # differs each time that it connects
        self.is_connected = self._is_connecting = False
        self.failure: str | None = None
        self.on_connect: Callable[[], None] | None = None
        self._socket = self.url.pool.make_connection()
        self.timeout_seconds: float = self._socket.socket_timeout
        _connections.add(self)

    def call(self, *command: object) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        replies = self._reach(lambda: self._exchange(commands))
        for reply in replies:
            if isinstance(reply, Exception):
                reason = str(reply)
                is_full = "maxmemory" in reason or "MISCONF" in reason
                error = (RefusedAsFull if is_full else Refused)(
                    f"the server refused a command for {self.place}: {reason}"
                )
                error.reason = reason
                raise error
        return replies

    def allows(self, *command: object) -> bool:
        """Queues the command without running it, which checks its name and the user's rights."""

        def queue() -> list[Any]:
            if isinstance(reply := self._exchange([("MULTI",)])[0], Exception):
                raise StoreError(f"the server refused a command for {self.place}: {reply}")
            return self._exchange([command, ("DISCARD",)])

        reply = self._reach(queue)[0]
        is_unknown = "unknown " in str(reply).lower()
        return not is_unknown and not isinstance(reply, self._redis.exceptions.NoPermissionError)

    def info(self, section: str) -> dict[str, str]:
        lines = self.call("INFO", section).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def fail(self, reason: str) -> NoReturn:
        """Give up for good."""
        self.close(f"{reason} (reopen it to get the last commit)")
        raise StoreError(f"cannot use {self.place}: {self.failure}")

    def close(self, reason: str = "it is closed") -> None:
        self.failure, self.on_connect = reason, None
        self._disconnect()

    def _reach(self, exchange: Callable[[], list[Any]]) -> list[Any]:
        if self.failure is not None:
            raise StoreError(f"cannot use {self.place}: {self.failure}")
        may_be_stale = self.is_connected and not self._is_connecting
        try:
            if not self.is_connected:
                self._connect()
            return exchange()
        except BaseException as error:
            self._disconnect()  # replies may still be on their way
            if may_be_stale and isinstance(error, self._redis.ConnectionError):
                return self._reach(exchange)  # servers and firewalls close idle connections
            if isinstance(error, self._redis.RedisError):
                raise StoreError(f"cannot reach {self.place}: {error}") from error
            raise

    def _connect(self) -> None:
        """The socket itself opens with the first command."""
        self.name = f"kernelgen-{uuid.uuid4().hex}"
        self.is_connected = self._is_connecting = True
        try:
            if self.on_connect is not None:
                self.on_connect()
        finally:
            self._is_connecting = False

    def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        self._socket.send_packed_command(map(_pack, commands), check_health=False)
        return [self._reply() for _ in commands]

    def _reply(self) -> Any:
        try:
            return self._socket.read_response()
        except self._redis.ResponseError as error:  # the later replies must still be read
            return error

    def _disconnect(self) -> None:
        self.is_connected = False
        self._socket.disconnect()


def _pack(command: Command) -> bytes:
    count, parts = 0, []
    for argument in command:
        if isinstance(argument, Arguments):
            count += len(argument.frames) * argument.per_row
            parts.append(argument.frames)
        else:
            data = argument if isinstance(argument, bytes) else str(argument).encode()
            count += 1
            parts.append(b"$%d\r\n%b\r\n" % (len(data), data))
    return b"".join([b"*%d\r\n" % count, *parts])


def _close_inherited() -> None:
    """A child that kept the socket open would hold the lock after its parent's death."""
    for connection in _connections:
        connection.close("it belongs to the parent process")


_connections: WeakSet[Connection] = WeakSet()
os.register_at_fork(after_in_child=_close_inherited)
