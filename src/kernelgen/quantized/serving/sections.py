"""Describes each table of an image. Positions are in bytes from the image's start."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import prefix_bytes
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.tables.first_weights import FirstWeights

LINK_WORD = 2  # of a record's int32 words
NO_ROW = -(2**31)  # the bit of a link that says that its record has no row


@dataclass(frozen=True, kw_only=True)
class Section(QuantizedTable):
    """A dense table."""

    stored = (*QuantizedTable.stored, "first_byte")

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


@dataclass(frozen=True, kw_only=True)
class KeyedSection(Section):
    """A virtual table. `rows` counts its slots."""

    is_keyed = True
    stored = (*Section.stored, "first_weights", "draws", "salt", "buckets", "first_pilot")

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
