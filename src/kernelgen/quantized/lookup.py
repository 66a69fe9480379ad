"""Lays quantized tables out in memory, and runs the lookup kernels over them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import MAX_IDS, NO_PADDING, FaultCode
from kernelgen.genscript.operators.quantized import (
    NO_REMAPPING,
    SEGMENT,
    SPARE_BYTES,
    QuantizedLookup,
)
from kernelgen.genscript.row_formats import RowFormat
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import load
from kernelgen.runtime.memory import allocate, allocator
from kernelgen.tables.table import HostTable, Table

_TABLE_ALIGNMENT = 128


@dataclass(frozen=True)
class Place:
    """A table within one of the module's two flat tensors of bytes."""

    table: Table
    format: RowFormat
    first_byte: int
    row_bytes: int

    @property
    def end_byte(self) -> int:
        return self.first_byte + self.table.rows * self.row_bytes

    @property
    def on_host(self) -> bool:
        return isinstance(self.table, HostTable)

    def rows(self, storage: "Storage") -> Tensor:
        flat = storage.host if self.on_host else storage.resident
        return flat[self.first_byte : self.end_byte].view(self.table.rows, self.row_bytes)


def lay_out(
    tables: Sequence[Table], formats: Sequence[RowFormat], row_alignment: int | None
) -> list[Place]:
    places, ends = [], {False: 0, True: 0}
    for table, row_format in zip(tables, formats, strict=True):
        on_host = isinstance(table, HostTable)
        size = _round_up(row_format.row_bytes(table.dim), row_alignment or row_format.chunk_bytes)
        places.append(Place(table, row_format, _round_up(ends[on_host], _TABLE_ALIGNMENT), size))
        ends[on_host] = places[-1].end_byte
    return places


class Storage(NamedTuple):
    resident: Tensor
    host: Tensor  # a GPU reads it over the bus

    @classmethod
    def of_zeros(cls, places: Sequence[Place], device: torch.device) -> "Storage":
        def flat(on_host: bool, where: torch.device) -> Tensor:
            end = max((place.end_byte for place in places if place.on_host == on_host), default=0)
            return allocate((end + SPARE_BYTES,), torch.uint8, where).zero_()

        host = device if device.type == "meta" else torch.device("cpu")
        return cls(flat(False, device), flat(True, host))

    def reachable(self) -> "Storage":
        """The same, in memory that the device can read."""
        if self.resident.is_cpu or self.resident.is_meta or len(self.host) == SPARE_BYTES:
            return self
        if not self.resident.is_cuda:
            raise NotImplementedError(f"a {self.resident.device.type} cannot read a HostTable")
        return self._replace(host=self.host.pin_memory())


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


@dataclass(frozen=True)
class Options:
    feature_tables: tuple[int, ...]
    pooling: str
    output_dtype: torch.dtype
    skip_bad_ids: bool
    count_padding: bool


class Lookups:
    """A module's rows on one device, with all that a lookup needs made ready."""

    def __init__(
        self,
        places: Sequence[Place],
        storage: Storage,
        remappings: Sequence[Tensor | None],
        options: Options,
    ) -> None:
        self.places = places
        self.storage = storage.reachable()
        self.options = options
        self.device = storage.resident.device
        self.monitor = FaultMonitor(
            FaultCode, lambda at: {"table": places[at].table.name, "rows": self._id_count(at)}
        )
        self._record = self.monitor.record(self.device)
        self._widths = [places[index].table.dim for index in options.feature_tables]
        self._output_width = sum(self._widths)
        self._is_pooled = options.pooling != "none"
        self._new_output = allocator(options.output_dtype, self.device)

        given = [each.to(self.device, torch.int32) for each in remappings if each is not None]
        flat = self._remappings = torch.cat(given) if given else None
        views = iter(() if flat is None else torch.split(flat, list(map(len, given))))
        self.remappings = [None if each is None else next(views) for each in remappings]
        groups = {} if self.device.type == "meta" else self._segments()
        self._kernels = [self._prepare(*key, segments) for key, segments in groups.items()]

    def run(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        id_count, bags, features = indices.numel(), offsets.numel() - 1, len(self._widths)
        batch = bags // features
        if id_count > MAX_IDS or bags > MAX_IDS:
            raise ValueError(f"a call takes at most {MAX_IDS:,} ids, and as many bags")
        shape = (batch, self._output_width) if self._is_pooled else (id_count, self._widths[0])
        is_traced = is_compiling()
        if is_traced:
            output = torch.empty(shape, dtype=self.options.output_dtype, device=self.device)
        else:
            output = self._new_output(*shape)
        for kernel in self._kernels:
            kernel(indices, offsets, sample_weights, output, self._record.tensor, batch)
        if not is_traced:
            self._record.poll()
        return output

    def check(self) -> None:
        self._record.check()

    def _id_count(self, index: int) -> int:
        remapping = self.remappings[index]
        return self.places[index].table.rows if remapping is None else len(remapping)

    def _prepare(
        self, row_format: RowFormat, on_host: bool, segments: list[list[int]]
    ) -> Callable[..., None]:
        options = self.options
        variant = QuantizedLookup(row_format, DType.parse(options.output_dtype), self._is_pooled)
        places = [place for place in self.places if place.format == row_format]
        kernel: Callable[..., None] = load(variant, self.device).prepare_lookup(
            weights=self._base(on_host),
            segments=torch.tensor(segments, device=self.device),
            remappings=self._remappings,
            call=0,
            widest=max(place.table.dim for place in places),
            alignment=math.gcd(32, *self._widths),
            row_alignment=math.gcd(16, *(place.row_bytes for place in places)),
            mean=options.pooling == "mean",
            count_padding=options.count_padding,
            skip_bad_ids=options.skip_bad_ids,
        )
        return kernel

    def _base(self, on_host: bool) -> Tensor:
        """What segments count bytes from. A binding only takes tensors of the device."""
        return self.storage.host if on_host and self.device.type == "cpu" else self.storage.resident

    def _segments(self) -> dict[tuple[RowFormat, bool], list[list[int]]]:
        segments: dict[tuple[RowFormat, bool], list[list[int]]] = {}
        columns = [0, *accumulate(self._widths)]
        for feature, index in enumerate(self.options.feature_tables):
            place, remapping = self.places[index], self.remappings[index]
            padding_id = place.table.padding_id
            first_remapping = NO_REMAPPING if remapping is None else remapping.storage_offset()
            base = self._base(place.on_host).data_ptr()
            segment = SEGMENT.row(
                table=index,
                first_weight=place.rows(self.storage).data_ptr() - base,
                rows=self._id_count(index),
                width=place.table.dim,
                first_key=0,
                padding_id=NO_PADDING if padding_id is None else padding_id,
                first_bag=feature,
                bag_count=1,
                first_output=columns[feature],
                output_stride=self._output_width,
                row_bytes=place.row_bytes,
                stored_rows=place.table.rows,
                first_remapping=int(first_remapping),
            )
            segments.setdefault((place.format, place.on_host), []).append(segment)
        return segments
