"""Turns the ids of a batch into slots. A batch of hits takes one launch, for all of its tables."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import FEATURE, NOT_TRAINED, SLAB, TALLY, Index
from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.runtime.loader import bind
from kernelgen.stores.records import HISTORY, microseconds
from kernelgen.stores.tensors import distinct, where
from kernelgen.tables.layout import Layout
from kernelgen.tables.table import HostTable
from kernelgen.virtual.rows.cached import CachedRows

_MISSED_IN = TALLY.fields.index("missed_in")


class Found(NamedTuple):
    indices: Tensor
    slots: Tensor
    missed: Tensor


class Resolver:
    """For the cached tables of one module, by their index there."""

    def __init__(
        self, tables: Mapping[int, CachedRows], feature_tables: Sequence[int], device: torch.device
    ) -> None:
        self._tables, self._rows, self.device = tables, list(tables.values()), device
        self._resolve, self._mark = (bind(Index(), device, entry) for entry in ("resolve", "mark"))
        numbers = {index: number for number, index in enumerate(tables)}
        self._feature_slabs = [numbers.get(index, -1) for index in feature_tables]
        self._features = self._feature_records(range(len(feature_tables)))
        self._tallies = torch.stack([rows.tally.to(device) for rows in self._rows])
        self._tallies[:, _MISSED_IN] = 0
        self._host_tallies, self._copied = self._tallies, None
        if device.type == "cuda":
            self._host_tallies = self._tallies.cpu().pin_memory()
            self._copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._calls = 0
        self._clocks = {index: rows.clock for index, rows in tables.items()}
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
        self._slabs = torch.tensor(records, device=self.device)

    def find(
        self,
        indices: Tensor,
        offsets: Tensor,
        first_bags: Sequence[int] | int,
        stamp: int,
        counted: bool = True,
    ) -> Found:
        """`first_bags` has each feature's first bag, or is the batch size that they share."""
        if isinstance(first_bags, int):
            features, batch = self._features, first_bags
        else:
            features, batch = self._feature_records(first_bags), 1
        self._calls = call = self._calls + 1
        slots, missed = self._resolve(
            slabs=self._slabs,
            tallies=self._tallies,
            features=features,
            indices=indices,
            offsets=offsets,
            batch=batch,
            call=call,
            stamp=stamp,
            counted=counted,
        )
        if self._copied is not None:
            self._host_tallies.copy_(self._tallies, non_blocking=True)
            self._copied.record(torch.cuda.current_stream(self.device))
        return Found(indices, slots, missed)

    def complete(self, found: Found) -> bool:
        """Bring in the rows that the last `find` missed, and say whether there were any."""
        if numbers := self._slabs_that_missed():
            self._admit(*found, numbers)
        return bool(numbers)

    @atomic_no_grad
    def prefetch(self, found: Found) -> None:
        for rows, positions in self._misses(found.missed, self._slabs_that_missed()):
            rows.prefetch(distinct(found.indices[positions].long()).cpu())

    def mark(self, entries: Tensor, trained: Collection[int], fault: Tensor) -> object:
        now = {clock: microseconds(clock) for clock in set(self._clocks.values())}
        times = [now[clock] if at in trained else NOT_TRAINED for at, clock in self._clocks.items()]
        on_device = torch.tensor(times, device="cpu").to(self.device, non_blocking=True)
        return self._mark(
            slabs=self._slabs, tallies=self._tallies, times=on_device, entries=entries, fault=fault
        )

    def _slabs_that_missed(self) -> list[int]:
        """Waits for `find`, but not for what was launched after it."""
        if self._copied is not None:
            self._copied.synchronize()
        tallies = enumerate(self._host_tallies.tolist())
        return [number for number, tally in tallies if tally[_MISSED_IN] == self._calls]

    @atomic_no_grad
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
        return torch.tensor(records, device=self.device)
