"""The rows of DRAM tables that are not resident: records on the host, which kernels move."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from kernelgen.runtime.devices import synchronize
from kernelgen.runtime.memory import reach, total_memory, zeros_in_own_pages
from kernelgen.stores.base import Store
from kernelgen.stores.records import WORD, RecordLayout
from kernelgen.stores.tensors import distinct, pieces, where
from kernelgen.tables.table import MAX_SLOTS
from kernelgen.virtual.directory import SLOT_BYTES, Directory

_CHUNK_BYTES = 64 << 20
_MEMORY_SHARE = 16  # a directory that would take more of the device's memory goes to the host too


class Arena:
    """It grows by chunks, so that no record moves and no memory is pinned twice."""

    def __init__(self, layout: RecordLayout, kernels: ModuleType, device: torch.device) -> None:
        self.layout, self._kernels, self.device = layout, kernels, device
        self.directory = Directory(0, kernels, device)
        unit = 8 if layout.words > 32 else 4  # a GPU writes whole cache lines, or halves, fastest
        self._stride = layout.words + -layout.words % unit
        self._chunk_bits = max(_CHUNK_BYTES // (self._stride * WORD), 1).bit_length() - 1
        self._chunks: list[Tensor] = []
        self._addresses = torch.empty(0, dtype=torch.int64, device=device)

    @property
    def fields(self) -> dict[str, int]:
        """Its part of a `SLAB` record."""
        return {
            "chunks": self._addresses.data_ptr(),
            "chunk_bits": self._chunk_bits,
            "record_bytes": self._stride * WORD,
        }

    @property
    def bytes(self) -> int:
        return self.directory.bytes + self.directory.capacity * self._stride * WORD

    @property
    def room(self) -> int:
        return self.directory.capacity - len(self.directory)

    @property
    def spare(self) -> int:
        """What it grows by, besides what is needed. Only a page that is pinned costs at once."""
        return self.directory.capacity // (4 if self.device.type == "cuda" else 1)

    def reserve(self, count: int) -> None:
        """Grow, with room for `count` more rows and some to spare."""
        needed, capacity = len(self.directory) + count, self.directory.capacity
        if needed > MAX_SLOTS:
            raise too_many_rows(needed, MAX_SLOTS)
        self._grow(min(max(needed, capacity) + self.spare, MAX_SLOTS), self.directory)

    def converted(self, layout: RecordLayout) -> "Arena":
        """A copy for another optimizer, whose states are zeros."""
        arena, kept = Arena(layout, self._kernels, self.device), RecordLayout(layout.weights).words
        if self.directory.capacity:  # even an empty one is room that the slab counts on
            arena._grow(self.directory.capacity, self.directory)
            synchronize(self.device)
            for places in pieces(where(self.directory.occupied).cpu(), 1 << self._chunk_bits):
                records = self.read(places)
                for chunk, rows, chosen in arena._split(places):
                    chunk[rows, :kept] = records[chosen, :kept]
        return arena

    def read(self, places: Tensor) -> Tensor:
        """The records at these places, or a blank one for -1."""
        synchronize(self.device)
        records = self.layout.blank(len(places))
        for chunk, rows, chosen in self._split(places):
            records[chosen] = chunk[rows]
        clean = torch.zeros_like(records)  # the padding in a chunk may hold anything
        for name, view in self.layout.split(clean).items():
            view.copy_(self.layout.split(records)[name])
        return clean

    def _split(self, places: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each chunk that has some of the places, their rows there, and which of them they are."""
        numbers = places >> self._chunk_bits
        for number in distinct(numbers[numbers >= 0]).tolist():
            chosen = where(numbers == number)
            yield self._chunks[number], places[chosen] - (number << self._chunk_bits), chosen

    def _grow(self, capacity: int, earlier: Directory) -> None:
        rows, device = 1 << self._chunk_bits, self.device
        chunks, addresses = list(self._chunks), self._addresses.tolist()
        while len(chunks) * rows < capacity:
            memory = zeros_in_own_pages((rows, self._stride), torch.int64)
            if device.type == "cuda":
                memory.zero_()  # on all cores; pinning would touch each page on one
            chunks.append(memory[:, : self.layout.words])
            addresses.append(reach(memory, device))
        on_host = capacity * SLOT_BYTES > total_memory(device) // _MEMORY_SHARE
        directory = Directory(capacity, self._kernels, device, earlier, on_host)
        table = torch.tensor(addresses, device=device)
        self._chunks, self._addresses, self.directory = chunks, table, directory


class ArenaRows(Store):
    """One table's part of an arena. Rows reach it only by leaving the slab."""

    def __init__(self, arena: Arena, table: int) -> None:
        self._arena, self._table, self.layout = arena, table, arena.layout

    def get(self, ids: Tensor) -> Tensor:
        return self._arena.read(self._arena.directory.locate(self._table, ids).cpu())

    def put(self, ids: Tensor, records: Tensor) -> None:
        raise AssertionError("only the kernels write to an arena")

    def erase(self, ids: Tensor) -> None:
        places = self._arena.directory.locate(self._table, ids)
        self._arena.directory.vacate(places[places >= 0])

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        synchronize(self._arena.device)
        directory = self._arena.directory
        ids = directory.ids[directory.owned_by(self._table)]
        return iter(
            pieces(ids[(ids >= first) & (ids <= last)].sort().values.cpu(), self.chunk_rows)
        )


def too_many_rows(needed: int, most: int) -> ValueError:
    return ValueError(
        f"a table keeps at most {most:,} rows in memory, and this needs {needed:,}. Use "
        'backend="dram_ssd" or "ps", or more tables'
    )
