"""Turns the ids of a batch into slots. A batch of hits takes one launch, for all of its tables."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kernelgen.embedding.layout import Layout
from kernelgen.genscript.operators.virtual import FEATURE, NOT_TRAINED, SLAB, TALLY, Index
from kernelgen.runtime.loader import load
from kernelgen.virtual.cached import CachedRows, outside_autograd
from kernelgen.virtual.records import HISTORY
from kernelgen.virtual.table import HostTable
from kernelgen.virtual.tensors import distinct, where

_MISSED_IN = TALLY.fields.index("missed_in")


class Resolver:
    """For the cached tables of one module, by their index there."""

    def __init__(
        self, tables: Mapping[int, CachedRows], feature_tables: Sequence[int], device: torch.device
    ) -> None:
        self._tables, self._rows, self._device = tables, list(tables.values()), device
        self._kernels = load(Index(), device)
        numbers = {index: number for number, index in enumerate(tables)}
        self._feature_slabs = [numbers.get(index, -1) for index in feature_tables]
        self._features = self._feature_records(range(len(feature_tables)))
        self._tallies = torch.stack([rows.tally.to(device) for rows in self._rows])
        self._missed_in = self._tallies[:, _MISSED_IN].zero_()
        self._calls = 0
        for rows, tally in zip(self._rows, self._tallies, strict=True):
            rows.tally = tally

    def follow(self, layout: Layout) -> None:
        """After any slab has moved."""
        records = []
        for index, rows in self._tables.items():
            table, slab = rows.table, rows.cache.slab
            record = SLAB.row(
                cells=slab.cells.data_ptr(),
                cell_count=len(slab.cells),
                used=slab.used.data_ptr(),
                history=slab.columns[HISTORY].data_ptr(),
                dirty=slab.dirty.data_ptr(),
                first_key=layout.first_keys[index],
                capacity=slab.capacity,
                id_limit=table.rows if isinstance(table, HostTable) else 0,
                has_padding=table.padding_id is not None,
                padding_id=table.padding_id or 0,
            )
            records.append(record)
        self._slabs = torch.tensor(records, device=self._device)

    def resolve(
        self, indices: Tensor, offsets: Tensor, first_bags: Sequence[int] | int, stamp: int
    ) -> Tensor:
        """`first_bags` has each feature's first bag, or is the batch size that they share."""
        slots, missed, numbers = self._find(indices, offsets, first_bags, stamp, counted=True)
        if numbers:
            self._admit(indices, slots, missed, numbers)
        return slots

    @outside_autograd
    def prefetch(
        self, indices: Tensor, offsets: Tensor, first_bags: Sequence[int] | int, stamp: int
    ) -> None:
        _, missed, numbers = self._find(indices, offsets, first_bags, stamp, counted=False)
        for rows, positions in self._misses(missed, numbers):
            rows.prefetch(distinct(indices[positions].long()).cpu())

    def mark(self, entries: Tensor, trained: Collection[int], fault: Tensor) -> None:
        times = [rows.now() if at in trained else NOT_TRAINED for at, rows in self._tables.items()]
        on_device = torch.tensor(times, device="cpu").to(self._device, non_blocking=True)
        self._kernels.mark(self._slabs, self._tallies, on_device, entries, fault)

    def _find(
        self,
        indices: Tensor,
        offsets: Tensor,
        first_bags: Sequence[int] | int,
        stamp: int,
        counted: bool,
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Waits for the device, to learn which slabs missed a row."""
        if isinstance(first_bags, int):
            features, batch = self._features, first_bags
        else:
            features, batch = self._feature_records(first_bags), 1
        self._calls = call = self._calls + 1
        slots, missed = self._kernels.resolve(
            self._slabs, self._tallies, features, indices, offsets, batch, call, stamp, counted
        )
        latest = [tally[_MISSED_IN] for tally in self._tallies.tolist()]
        return slots, missed, [number for number, each in enumerate(latest) if each == call]

    @outside_autograd
    def _admit(self, indices: Tensor, slots: Tensor, missed: Tensor, numbers: list[int]) -> None:
        found = []
        for rows, positions in self._misses(missed, numbers):
            ids, inverse = torch.unique(indices[positions].long(), return_inverse=True)
            found.append((rows, positions, ids.cpu(), inverse))
            rows.misses += len(positions)
            if len(numbers) > 1:  # so that the tables' stores are read at the same time
                rows.prefetch(found[-1][2])
        for rows, positions, ids, inverse in found:
            own = rows.admit(ids)[inverse]
            with torch.inference_mode(slots.is_inference()):
                slots.index_copy_(0, positions, own)

    def _misses(self, missed: Tensor, numbers: list[int]) -> Iterator[tuple[CachedRows, Tensor]]:
        if numbers:
            positions = where(missed >= 0)
            owners = missed[positions]
            for number in numbers:
                own = positions if len(numbers) == 1 else positions[owners == number]
                yield self._rows[number], own

    def _feature_records(self, first_bags: Sequence[int]) -> Tensor:
        pairs = zip(first_bags, self._feature_slabs, strict=True)
        records = [FEATURE.row(first_bag=first_bag, slab=slab) for first_bag, slab in pairs]
        return torch.tensor(records, device=self._device)
