"""Where a virtual table's rows live."""

from enum import IntEnum
from typing import ClassVar, NamedTuple

import torch

# These count the bytes of weights, for a table that does not give its limits in rows.
DEFAULT_CACHE_BYTES = 256 << 20
_DEFAULT_GPU_BYTES = 1 << 30


class Limits(NamedTuple):
    """The rows kept in the slab, and in a host cache behind it. None is all of them."""

    slab: int | None
    host: int | None


class Tier:
    """By default, `cache_rows` rows in memory. A GPU holds those that fit its own budget."""

    requires: ClassVar[str | None] = None
    refuses: ClassVar[tuple[str, ...]] = ()

    def __init__(self, row_bytes: int, cache_rows: int | None, device_rows: int | None) -> None:
        self.row_bytes, self.cache_rows, self.device_rows = row_bytes, cache_rows, device_rows

    def limits(self, device: torch.device) -> Limits:
        rows, on_device = self.cache_rows, self.device_rows
        rows = DEFAULT_CACHE_BYTES // self.row_bytes if rows is None else rows
        if on_device is None:
            on_device = rows if device.type == "cpu" else _DEFAULT_GPU_BYTES // self.row_bytes
        return Limits(on_device, rows) if on_device < rows else Limits(rows, 0)


class Dram(Tier):
    """Every row is in memory. With a path, commits go to that folder."""

    refuses = ("url", "device_rows")

    def limits(self, device: torch.device) -> Limits:
        if self.cache_rows is not None:
            return Limits(self.cache_rows, None)
        if device.type == "cpu":
            return Limits(None, 0)
        return Limits(_DEFAULT_GPU_BYTES // self.row_bytes, None)


class Ssd(Tier):
    """RocksDB. Unless `cache_rows` is given, each step reads its rows and writes them back."""

    requires = "path"
    refuses = ("url", "device_rows")

    def limits(self, device: torch.device) -> Limits:
        return Limits(self.cache_rows or 0, 0)


class DramSsd(Tier):
    """RocksDB behind a write-back cache."""

    requires = "path"
    refuses = ("url",)


class ParameterServer(Tier):
    """Redis or Valkey behind a write-back cache."""

    requires = "url"
    refuses = ("path",)


class BackendType(IntEnum):
    """The tiers, with FBGEMM's numbers. A member cannot be declared without its class."""

    tier: type[Tier]

    def __new__(cls, number: int, tier: type[Tier]) -> "BackendType":
        member = int.__new__(cls, number)
        member._value_, member.tier = number, tier
        return member

    SSD = 0, Ssd
    DRAM = 1, Dram
    PS = 2, ParameterServer
    DRAM_SSD = 3, DramSsd

    @classmethod
    def from_str(cls, key: str) -> "BackendType":
        if isinstance(key, str) and (name := key.strip().upper()) in cls.__members__:
            return cls[name]
        names = ", ".join(repr(member.name.lower()) for member in cls)
        raise ValueError(f"a backend must be one of {names}; got {key!r}")
