"""The description of a table that has a row for any id."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from pathlib import Path

import torch

from kernelgen.genscript.operators.virtual import MOST_SIGHTINGS, MOST_SKETCH_BYTES
from kernelgen.runtime.checks import choice, integer
from kernelgen.tables.eviction import Eviction
from kernelgen.tables.table import FIRST_ID, LAST_ID, MAX_SLOTS, Table, check_optional_integer
from kernelgen.tables.tiers import BackendType, Tier

_URL_SCHEMES = ("redis://", "rediss://", "unix://")


@dataclass(frozen=True)
class VirtualTable:
    """A table keyed by any int64. A row comes to exist when it is first trained or written.

    Args:
        backend: a `BackendType`, or its name.
        path: the table's own folder, for SSD and DRAM_SSD, or to make DRAM durable.
        url: of the Redis or Valkey server, for PS.
        cache_rows: how many rows stay in memory between steps, in front of the store.
        seed: with the name and an id, it decides a row's first weights. By default it is that of
            the stored table, or 0.
        init_range: draw first weights uniformly from (low, high), and not with mean 0, variance 1.
            A stored table must be given the one that it was made with.
        device_rows: how many of the `cache_rows` of DRAM_SSD or PS are on the module's device.
        eviction: which rows to delete, and how often.
        clock: gives the time, in seconds, by which rows age.
        keep_commits: how many of the last commits stay, to be rolled back to or compared.
        read_only: read a commit of a store that exists, beside its writer and other readers.
        commit: the id or tag of the commit to open, in place of the last. A writer rolls back.
        checkpoint: what a state dict holds: the "rows", or the name of a "commit" that has them.
        admit_after: an id gets its row in the step that has seen it this often.
        admission_bytes: the memory in which the sightings of ids with no row are counted.
        unknown_ids: what an id with no row reads as: its "first" weights, or "zeros".
    """

    dim: int
    name: str | None = None
    _: KW_ONLY
    backend: BackendType | str | int = BackendType.DRAM
    path: str | os.PathLike[str] | None = None
    url: str | None = field(default=None, repr=False)  # it may hold a password
    cache_rows: int | None = None
    seed: int | None = None
    dtype: torch.dtype = torch.float32
    padding_id: int | None = None
    init_range: tuple[float, float] | None = None
    device_rows: int | None = None
    eviction: Eviction | None = None
    clock: Callable[[], float] = field(default=time.time, repr=False)
    keep_commits: int = 3
    read_only: bool = False
    commit: str | None = None
    checkpoint: str = "rows"
    admit_after: int = 1
    admission_bytes: int = 8 << 20
    unknown_ids: str = "first"

    def __post_init__(self) -> None:
        dense = Table(1, self.dim, self.name, self.dtype)
        object.__setattr__(self, "dim", dense.dim)
        object.__setattr__(self, "backend", _backend_type(self.backend))
        for option in ("cache_rows", "device_rows"):
            check_optional_integer(self, option, 0, MAX_SLOTS)
        check_optional_integer(self, "padding_id", FIRST_ID, LAST_ID)
        check_optional_integer(self, "seed", FIRST_ID, LAST_ID)
        self._check_location()
        if self.init_range is not None:
            object.__setattr__(self, "init_range", _range(self.init_range))
        if not isinstance(self.eviction, Eviction | None):
            raise TypeError(f"eviction must be an Eviction, got {type(self.eviction).__name__}")
        self._check_commits()
        self._check_admission()

    @property
    def backend_type(self) -> BackendType:
        return _backend_type(self.backend)

    @property
    def tier(self) -> Tier:
        row_bytes = self.dim * self.dtype.itemsize
        return self.backend_type.tier(row_bytes, self.cache_rows, self.device_rows)

    def _check_location(self) -> None:
        tier, name = self.tier, self.backend_type.name
        if tier.requires and getattr(self, tier.requires) is None:
            raise ValueError(f"the {name} backend needs a {tier.requires}")
        for option in tier.refuses:
            if getattr(self, option) is not None:
                raise ValueError(f"the {name} backend takes no {option}")
        if self.path is not None:
            if not os.fspath(self.path):
                raise ValueError("path must name a folder, got an empty string")
            if re.match(r"\s*\w+://", os.fspath(self.path)):
                raise ValueError("path must name a folder of a mounted file system, got a URL")
            object.__setattr__(self, "path", Path(self.path).expanduser().absolute())
        if self.url is not None:
            scheme, separator, rest = str(self.url).strip().partition("://")
            if scheme.lower() + separator not in _URL_SCHEMES:
                raise ValueError(f"url must start with one of {', '.join(_URL_SCHEMES)}")
            object.__setattr__(self, "url", scheme.lower() + separator + rest)

    def _check_admission(self) -> None:
        checked = {
            "admit_after": integer("admit_after", self.admit_after, 1, MOST_SIGHTINGS),
            "admission_bytes": integer(
                "admission_bytes", self.admission_bytes, 64, MOST_SKETCH_BYTES
            ),
            "unknown_ids": choice("unknown_ids", self.unknown_ids, ("first", "zeros")),
        }
        vars(self).update(checked)

    def _check_commits(self) -> None:
        object.__setattr__(
            self, "keep_commits", integer("keep_commits", self.keep_commits, least=1)
        )
        checkpoint = choice("checkpoint", self.checkpoint, ("rows", "commit"))
        object.__setattr__(self, "checkpoint", checkpoint)
        object.__setattr__(self, "commit", commit_name("commit", self.commit))
        if not isinstance(self.read_only, bool):
            raise TypeError(f"read_only must be True or False, got {self.read_only!r}")
        for option, is_given in (
            ("read_only", self.read_only),
            ("commit", self.commit is not None),
            ('checkpoint="commit"', checkpoint == "commit"),
        ):
            if is_given and self.path is None and self.url is None:
                raise ValueError(f"{option} needs a path or a url, where the commits are")
        if self.read_only:  # so that a reader can be described as its writer is
            object.__setattr__(self, "eviction", None)


def commit_name(option: str, name: object) -> str | None:
    """An id or a tag, as it may have been read from a file or a terminal."""
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f"{option} must be a string, got {type(name).__name__}")
    if not name.strip():
        raise ValueError(f"{option} must not be empty")
    return name.strip()


def _backend_type(backend: object) -> BackendType:
    """FBGEMM's own enum is an int with the same numbers."""
    if isinstance(backend, int) and not isinstance(backend, bool):
        backend = next((member.name for member in BackendType if member == backend), backend)
    return BackendType.from_str(backend)  # type: ignore[arg-type]


def _range(ends: object) -> tuple[float, float]:
    match tuple(ends) if isinstance(ends, Iterable) else ():
        case (Real() as low, Real() as high) if -math.inf < float(low) <= float(high) < math.inf:
            return float(low), float(high)
    raise ValueError(f"init_range must be (low, high), got {ends!r}")
