"""Describes each table of an image. Positions are in bytes from the image's start."""

import struct
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import prefix_bytes
from kernelgen.genscript.row_formats import format_named
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.tables.first_weights import FirstWeights

LINK_WORD = 2  # of a record's int32 words
NO_ROW = -(2**31)  # the bit of a link that says that its record has no row


@dataclass(frozen=True, kw_only=True)
class Section(QuantizedTable):
    """A dense table."""

    first_byte: int = 0

    @property
    def kind(self) -> tuple[object, ...]:
        return self.format, self.on_host, self.is_keyed

    @property
    def first_row_byte(self) -> int:
        return self.first_byte

    def records(self, data: Tensor) -> Tensor:
        flat = data.narrow(0, self.first_byte, self.rows * self.padded_bytes)
        return flat.view(self.rows, self.padded_bytes)

    def described(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return {name: getattr(self, name) for name in self._stored} | {"format": self.format.name}

    @classmethod
    def from_described(cls, fields: dict[str, Any]) -> Self:
        fields = fields | {"format": format_named(fields["format"]), "dtype": torch.uint8}
        return cls(**fields)

    _stored: ClassVar[tuple[str, ...]] = (
        *("name", "rows", "dim", "padding_id", "padded_bytes", "first_byte", "on_host"),
        *("remapped_ids", "first_remapping"),
    )


@dataclass(frozen=True, kw_only=True)
class KeyedSection(Section):
    """A virtual table. `rows` counts its slots."""

    is_keyed = True
    _stored = (*Section._stored, "first_weights", "draws", "salt", "buckets", "first_pilot")  # noqa: SLF001

    first_weights: FirstWeights
    draws: bool  # or else an id with no row reads as zeros
    salt: int = 0
    buckets: int = 0
    first_pilot: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "first_weights", FirstWeights(*self.first_weights))

    @property
    def first_row_byte(self) -> int:
        return self.first_byte + prefix_bytes(self.format)

    @property
    def key_fields(self) -> dict[str, int]:
        """What its `KEYS` record says, but for the log."""
        seed, *floats, uniform = self.first_weights
        center, scale = struct.unpack("2i", struct.pack("2f", *floats))
        return {
            **{name: getattr(self, name) for name in ("salt", "buckets", "first_pilot", "draws")},
            "slots": self.rows,
            "first_record": self.first_byte,
            "record_bytes": self.padded_bytes,
            "has_padding": self.padding_id is not None,
            "seed": seed,
            "center": center,
            "scale": scale,
            "uniform": uniform,
        }

    def new_records(self, ids: Tensor, rows: Tensor | None) -> Tensor:
        """Of encoded rows, or else of deletions."""
        records = torch.zeros(len(ids), self.padded_bytes, dtype=torch.uint8, device="cpu")
        ids_in(records).copy_(ids)
        if rows is None:
            links_in(records).fill_(NO_ROW)
        else:
            records.narrow(1, prefix_bytes(self.format), rows.shape[1]).copy_(rows)
        return records


def ids_in(records: Tensor) -> Tensor:
    return records.view(torch.int64)[:, 0]


def links_in(records: Tensor) -> Tensor:
    return records.view(torch.int32)[:, LINK_WORD]
