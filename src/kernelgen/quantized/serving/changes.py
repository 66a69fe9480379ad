"""Encodes a table's changes as records, and holds them until all have been checked."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelgen.quantized.encoding import VALUES_AT_ONCE, encode_table
from kernelgen.quantized.serving.image import as_tensor, chunk_rows
from kernelgen.quantized.serving.sections import KeyedSection, ids_in, links_in
from kernelgen.stores.base import CHUNK_BYTES
from kernelgen.stores.tensors import host_ids, pieces


def records_of(section: KeyedSection, ids: object, weights: object) -> Iterator[Tensor]:
    ids, name = host_ids(ids), section.name
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise TypeError(f"the weights for table {name!r} must be a tensor of floats")
    if (found := list(weights.shape)) != (shape := [len(ids), section.dim]):
        raise ValueError(f"the weights for table {name!r} must be {shape}, got {found}")
    count = max(1, VALUES_AT_ONCE // section.dim)
    for part, rows in zip(pieces(ids, count), pieces(weights.detach(), count), strict=True):
        yield section.new_records(part, encode_table(name, rows, section.format))


class Spool:
    """Records in memory, or in a nameless file once they are many."""

    def __init__(self, folder: Path | None) -> None:
        place = None if folder is None else str(folder)
        self.file = tempfile.SpooledTemporaryFile(16 * CHUNK_BYTES, dir=place)  # noqa: SIM115

    def write(self, records: Tensor) -> None:
        buffer = bytearray(records.nbytes)
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(records.view(-1))
        self.file.write(buffer)

    def read(self, start: int, rows: int, size: int) -> Tensor:
        self.file.seek(start)
        return as_tensor(self.file.read(rows * size)).view(rows, size)


class Delta:
    """The last change to each id of one table. `ids` and `has_row` are in the order of arrival."""

    def __init__(self, section: KeyedSection, changes: Iterable[Any], spool: Spool) -> None:
        self.section, self._spool, self._start = section, spool, spool.file.tell()
        ids, has_row = [host_ids([])], [torch.zeros(0, dtype=torch.bool, device="cpu")]

        def add(records: Tensor) -> None:
            spool.write(records)
            ids.append(ids_in(records).clone())
            has_row.append(links_in(records) == 0)

        for each in [changes] if hasattr(changes, "deleted") else changes:
            if not hasattr(each, "written"):
                raise TypeError(f"table {section.name!r} takes Changes, got {type(each).__name__}")
            for part in pieces(host_ids(each.deleted), chunk_rows(section)):
                add(section.new_records(part, None))
            for records in records_of(section, each.written.ids, each.written.weights):
                add(records)
        all_ids = torch.cat(ids)
        self._ordered, order = all_ids.sort(stable=True)
        self._kept = torch.ones_like(all_ids, dtype=torch.bool)
        self._kept[order[:-1]] = self._ordered[:-1] != self._ordered[1:]
        self.ids, self.has_row = all_ids[self._kept], torch.cat(has_row)[self._kept]

    def chunks(self, wanted: Tensor) -> Iterator[Tensor]:
        """The records of those of `ids` that are wanted."""
        start, size = self._start, self.section.padded_bytes
        for part in pieces(self._kept.masked_scatter(self._kept, wanted), chunk_rows(self.section)):
            yield self._spool.read(start, len(part), size)[part]
            start += len(part) * size

    def over(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """The records of a table that had `chunks`, after these changes."""
        for records in chunks:
            ids = ids_in(records).contiguous()
            first, stop = (torch.searchsorted(self._ordered, ids, right=x) for x in (False, True))
            yield records[first == stop]
        yield from self.chunks(self.has_row)
