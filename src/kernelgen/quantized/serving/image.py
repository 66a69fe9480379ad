"""The bytes of a serving module, which are the same in a file, in memory and on a device.

docs/serving.md describes them. An `Image` is those bytes as of one commit. Later changes only add
to the log and redirect links, and leave it the means to step back, so it never sees them.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor

from kernelgen.genscript.backends import CPU
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.quantized import KEYS, UNIT_BYTES
from kernelgen.genscript.operators.serving import Upkeep
from kernelgen.quantized.lookups import Options
from kernelgen.quantized.serving.sections import (
    LINK_WORD,
    NO_ROW,
    KeyedSection,
    Section,
    links_in,
)
from kernelgen.runtime.loader import load_for, torch_dtype
from kernelgen.stores.base import CHUNK_BYTES
from kernelgen.stores.manifest import StoreError
from kernelgen.stores.tensors import pieces

MAGIC = b"kernelgen serve\n"
VERSION = 1
HEADER_BYTES = 256
ALIGNMENT = 256  # of each part. No cache line, then, has both old and new records of the log
_HEADER = struct.Struct("<16s11q")
_CRC = struct.Struct("<I")


def kernels() -> ModuleType:
    return load_for(Upkeep(), CPU)


def aligned(position: int) -> int:
    return position + -position % ALIGNMENT


@dataclass(frozen=True)
class Header:
    size: int
    description: int  # it ends where the log begins
    first_log: int
    state: int  # it ends where the log does
    end: int
    checksum: int
    # While a change is being linked in, or if that was cut short: its end, and how to undo it.
    reach: int
    undo: int = 0
    undo_count: int = 0
    # The checksum when the log was empty. It names these tables, whatever is added to that.
    edition: int = 0

    def packed(self) -> bytes:
        fields = _HEADER.pack(MAGIC, VERSION, *astuple(self))
        fields = fields.ljust(HEADER_BYTES - _CRC.size, b"\0")
        return fields + _CRC.pack(zlib.crc32(fields))

    @classmethod
    def unpacked(cls, packed: bytes, place: str) -> Self:
        if not packed.startswith(MAGIC):
            raise StoreError(f"{place} is not a serving file, or its start is damaged")
        if len(packed) < HEADER_BYTES:
            raise StoreError(f"{place} is damaged: it is cut short")
        _, version, *fields = _HEADER.unpack_from(packed)
        if packed[-_CRC.size :] != _CRC.pack(zlib.crc32(packed[: -_CRC.size])):
            raise StoreError(f"{place} is damaged: its header has changed")
        if version > VERSION:
            raise StoreError(
                f"{place} has format version {version}, and this kernelgen reads up to {VERSION}"
            )
        return cls(*fields)

    @property
    def is_unfinished(self) -> bool:
        return self.reach > self.end


@dataclass(frozen=True)
class State:
    """Ends each change in the log. The lists have a number for each table."""

    commit: str | None
    rows: list[int]
    chained: list[int]  # the ids that have a record in the log
    # Where the positions of the links that it changed are, and how many.
    links: list[int] = field(default_factory=lambda: [0, 0])
    previous: list[int] = field(default_factory=lambda: [0, 0])  # that state's start and end

    def packed(self) -> Tensor:
        return _as_text(asdict(self))


def described(options: Options, sections: Sequence[Section], remappings: list[int]) -> Tensor:
    """`remappings` is where they start, and how many numbers they have in all."""
    output = str(DType.parse(options.output_dtype))
    return _as_text(
        {
            "options": options.described() | {"output_dtype": output},
            "tables": [each.described() for each in sections],
            "remappings": remappings,
        }
    )


def checksum(data: Tensor, start: int, stop: int) -> int:
    return int(kernels().checksum(data[start:stop].view(torch.int32), None, start // 4))


def checksum_change(positions: Tensor, before: Tensor, after: Tensor) -> int:
    old, new = (int(kernels().checksum(words, positions, 0)) for words in (before, after))
    return new - old


def wrapped(number: int) -> int:
    """To an int64."""
    return (number + 2**63) % 2**64 - 2**63


class Image:
    identity: object = None  # of its file

    def __init__(self, data: Tensor, header: Header, place: str, verify: bool = False) -> None:
        """With `verify`, every byte is checked, so no change may be under way."""
        self.data, self.header, self.place = data, header, place
        if len(data) < header.size:
            raise self.damaged(f"it has {len(data):,} of its {header.size:,} bytes")
        if len(data) > header.size:
            raise self.damaged(f"it has {len(data):,} bytes, not {header.size:,}")
        if verify:
            self._verify()
        try:
            description = self._read_text(header.description, header.first_log)
            options = description["options"]
            options["output_dtype"] = torch_dtype(DType.parse(options["output_dtype"]))
            tuples = {name: tuple(x) for name, x in options.items() if isinstance(x, list)}
            self.options = Options(**options | tuples)
            self.sections = [
                (KeyedSection if "salt" in each else Section).from_described(each)
                for each in description["tables"]
            ]
            self.first_remapping, self.remapping_count = description["remappings"]
            self.state = self.state_at(header.state, header.end)
        except (ValueError, LookupError, TypeError):
            raise self.damaged("its description cannot be read") from None

    def damaged(self, how: str) -> StoreError:
        return StoreError(f"{self.place} is damaged: {how}")

    def state_at(self, start: int, stop: int) -> State:
        return State(**self._read_text(start, stop))

    def numbers(self, start: int, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.data[start : start + count * dtype.itemsize].view(dtype)

    def keyed(self, index: int) -> KeyedSection:
        if not isinstance(section := self.sections[index], KeyedSection):
            raise TypeError(f"table {section.name!r} is dense, so it is not keyed by id")
        return section

    def remapping(self, index: int) -> Tensor | None:
        section = self.sections[index]
        start = self.first_remapping + 4 * section.first_remapping
        return self.numbers(start, count, torch.int32) if (count := section.remapped_ids) else None

    def keys(self, index: int, **changes: int) -> Tensor:
        """The table's `KEYS` record, as a matrix of one row."""
        header = self.header
        log = {
            "is_changed": self.state.chained[index] > 0,
            "first_log": header.first_log,
            "log_units": (header.end - header.first_log) // UNIT_BYTES,
            "log_room": (header.size - header.first_log) // UNIT_BYTES,
        }
        return keys_of(self.sections[index], **log | changes)

    def find(self, index: int, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where each id's newest record is, whether it has a row, and the link that leads to it."""
        records, links = kernels().find(self.data, self.keys(index), ids)
        own_links = self.data.view(torch.int32)[records.clamp(min=0) // 4 + LINK_WORD]
        return records, (records >= 0) & (own_links >= 0), links

    def records_at(self, index: int, positions: Tensor) -> Tensor:
        """Copies, without their links."""
        size = self.sections[index].padded_bytes
        records = self.data.unfold(0, size, UNIT_BYTES).index_select(0, positions // UNIT_BYTES)
        links_in(records).bitwise_and_(NO_ROW)
        return records

    def chunks(self, index: int) -> Iterator[Tensor]:
        """A table's rows or records, a few MB at a time."""
        section = self.sections[index]
        count = chunk_rows(section)
        if not section.is_keyed:
            yield from pieces(section.records(self.data), count)
            return
        positions = kernels().list_rows(self.data, self.keys(index), self.state.rows[index])
        for part in pieces(positions, count):
            if part[-1] < 0:
                raise self.damaged(f"rows of table {section.name!r} are missing")
            yield self.records_at(index, part)

    def _verify(self) -> None:
        header = self.header
        total = checksum(self.data, HEADER_BYTES, header.end)
        if count := header.undo_count:
            positions = self.numbers(header.undo, count)
            before = self.numbers(header.undo + positions.nbytes, count, torch.int32)
            now = self.data.view(torch.int32)[positions.clamp(0, header.end // 4 - 1)]
            total -= checksum_change(positions, before, now)
        if wrapped(total) != header.checksum:
            raise self.damaged("its bytes do not match their checksum")

    def _read_text(self, start: int, stop: int) -> Any:
        return json.loads(bytes(self.data[start:stop].tolist()))


def keys_of(section: Section, **fields: int) -> Tensor:
    own = section.key_fields if isinstance(section, KeyedSection) else {}
    row = KEYS.row(**dict.fromkeys(KEYS.fields, 0) | own | fields)
    return torch.tensor([row], dtype=torch.int64, device="cpu")


def chunk_rows(section: Section) -> int:
    return max(1, CHUNK_BYTES // section.padded_bytes)


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _as_text(value: object) -> Tensor:
    text = json.dumps(value).encode()
    return as_tensor(text.ljust(aligned(len(text))))
