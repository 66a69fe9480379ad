"""What a commit or a snapshot says about its rows."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

from kernelgen.stores.records import WEIGHTS, Field, RecordLayout
from kernelgen.tables.optimizer_state import Progress
from kernelgen.tables.virtual_table import VirtualTable

FORMAT_VERSION = 3
_UNSET = "unset"  # the `init_range` of a table that was given none


class StoreError(OSError):
    """A virtual table's store cannot be opened, read or written. Its last commit is unharmed."""


class StoreFull(StoreError):
    """There is no room. Nothing is lost, and the same call works once there is."""


class StoreInUse(StoreError):
    """Another table or process has it open."""


class UnknownCommit(StoreError):
    """The store never had this commit, or no longer keeps it."""


class TrainedBy(TypedDict):
    optimizer: str
    states: dict[str, str]  # for each, the class that declares it


@dataclass(frozen=True)
class Manifest:
    table: str
    layout: RecordLayout
    seed: int
    init_range: list[float] | str | None = None  # version 1 did not say
    rows: int = 0
    # The optimizer's step, rounding seed and table-wide states, if there was one.
    progress: Progress | None = None
    # Tables that were committed together share `commit`, and each lists the others in `peers`.
    commit: str = ""
    peers: list[str] = field(default_factory=list)
    # Whatever the store needs to find and verify the rows.
    contents: dict[str, Any] = field(default_factory=dict)
    tag: str | None = None
    time: float = 0.0  # in seconds since 1970; versions 1 and 2 did not say
    # A commit that only repeats an earlier one, as a rollback does, goes by that one's id.
    repeats: str | None = None
    in_checkpoint: bool = False  # whether a state dict names it
    # What the table knows of ids that have no row yet. It may take a few MB, so a store keeps it
    # beside the encoded manifest, which has only the checksum.
    sightings: bytes = field(default=b"", repr=False, compare=False)
    sightings_checksum: int = 0
    # Versions 1 and 2 have none of the rest. Times are microseconds of the table's own clock.
    trained_by: TrainedBy | None = None
    distribution: list[Any] | None = None  # of first weights, if it is not that of `init_range`
    saved_at: int | None = None
    downtime: list[list[int]] = field(default_factory=list)
    undated_downtime: int | None = None  # the end of a span whose start is not known

    @property
    def id(self) -> str:
        """What users call the commit."""
        return self.repeats or self.commit

    @classmethod
    def of_empty(cls, table: VirtualTable) -> "Manifest":
        layout = RecordLayout(Field(WEIGHTS, table.dtype, (table.dim,)))
        init_range = _UNSET if table.init_range is None else list(table.init_range)
        return cls(str(table.name), layout, table.seed or 0, init_range)

    def check(self, table: VirtualTable, place: object) -> None:
        """Raise unless this describes rows of `table`."""
        wanted = Manifest.of_empty(table)
        for subject, has, wants in (
            ("name", repr(self.table), repr(wanted.table)),
            ("width", self.layout.weights.length, table.dim),
            ("type", self.layout.weights.dtype, table.dtype),
            ("seed", self.seed, self.seed if table.seed is None else table.seed),
            ("init_range", self.init_range or wanted.init_range, wanted.init_range),
        ):
            if has != wants:
                raise ValueError(f"{place} holds a table whose {subject} is {has}, not {wants}")

    def without_sightings(self) -> "Manifest":
        """As `decode` would give it."""
        checksum = zlib.crc32(self.sightings) if self.sightings else self.sightings_checksum
        return replace(self, sightings=b"", sightings_checksum=checksum)

    def with_sightings(self, sightings: bytes, place: object) -> "Manifest":
        """Given what a store has read back."""
        if zlib.crc32(sightings) != self.sightings_checksum:
            raise StoreError(f"{place} is damaged: the sightings of commit {self.id} have changed")
        return replace(self, sightings=sightings)

    def encode(self) -> bytes:
        stored = self.without_sightings()
        body = {each.name: getattr(stored, each.name) for each in fields(self)}
        del body["sightings"]
        body["layout"] = self.layout.to_json()
        whole = {"format_version": FORMAT_VERSION, "checksum": _checksum(body), **body}
        return json.dumps(whole, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, text: bytes, place: object) -> "Manifest":
        try:
            body = json.loads(text)
            version = body.pop("format_version")
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{place} has format version {version}, and this kernelgen reads up to "
                    f"version {FORMAT_VERSION}; upgrade kernelgen"
                )
            if body.pop("checksum") != _checksum(body):
                raise ValueError("its checksum does not match")
            return cls(**body | {"layout": RecordLayout.from_json(body["layout"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"the manifest of {place} is damaged: {error}") from None


def find_commit(commits: Sequence[Manifest], commit: str, place: str) -> Manifest:
    for manifest in commits:
        if manifest.commit == commit:
            return manifest
    raise UnknownCommit(f"{place} does not keep commit {commit!r}")


def describe(commits: Sequence[Manifest]) -> str:
    names = (each.id + (f" ({each.tag})" if each.tag else "") for each in commits if each.id)
    return ", ".join(dict.fromkeys(names))


def advice_on_damage(whole: Sequence[Manifest]) -> str:
    """Ends the message about a commit that cannot be opened, given those that can."""
    advice = ". These commits can be opened with VirtualTable(commit=...), oldest first: "
    return advice + describe(whole) if describe(whole) else ""


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
