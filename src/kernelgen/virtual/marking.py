"""The cache's part in a step: which new ids get a row, and which rows have changed."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import GATE
from kernelgen.stores.tensors import distinct
from kernelgen.tables.saved_lookup import keys_of
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.rows.cached import CachedRows

Clock = Callable[[], float]
_MOST_SECONDS = 2**63 // 10**6  # a row has its time in 64 bits of microseconds


class Marking:
    """Where the slabs are mirrored, its kernels run on the host, and rows are copied both ways."""

    def __init__(self, tables: Mapping[int, CachedRows], table_count: int) -> None:
        self._members = {index: rows.cache.member for index, rows in tables.items()}
        self._clocks = {index: rows.clock for index, rows in tables.items()}
        self._times = dict.fromkeys(self._clocks.values(), 0)  # of the present step
        self._table_count = table_count
        self.screens = any(
            each.reads_zeros or each.admit_after > 1 for each in self._members.values()
        )
        self.counted: list[tuple[int, frozenset[int]]] = []
        # Nothing is dropped, since a CUDA graph may hold it.
        self._masks: dict[tuple[frozenset[int], torch.device], Tensor] = {}
        self._by_clock: dict[frozenset[int], list[tuple[Clock, frozenset[int]]]] = {}

    def read_clocks(self) -> None:
        """Before the update, since a row that is updated and not marked would be lost."""
        for clock in self._times:
            if not abs(seconds := clock()) < _MOST_SECONDS:
                raise ValueError(f"a table's clock must give seconds, got {seconds}")
            self._times[clock] = round(seconds * 1e6)

    def screen(
        self, cache: Cache, trained: frozenset[int], fault: Tensor, step: int, entries: Tensor
    ) -> Tensor:
        records, device = cache.slabs.records, cache.device
        screened: Tensor = cache.slabs.kernels.screen(
            *(records[name] for name in ("members", "slabs", "columns", "directories")),
            self._gates_for(cache),
            self._mask(trained, device),
            entries.to(device),
            (step, trained) not in self.counted,
            fault.to(device),
        )
        if (step, trained) not in self.counted:
            self.counted = [*self.counted[-1:], (step, trained)]  # a step has at most two parts
        if cache.slabs.is_mirrored:
            for table, slots in self._slots(cache, screened).items():
                cache.slabs.of[table].push(slots)
        return screened.to(entries.device)

    def mark(self, cache: Cache, entries: Tensor, trained: frozenset[int], fault: Tensor) -> object:
        if cache.slabs.is_mirrored:
            entries, fault = entries.cpu(), fault.cpu()
            for table, slots in self._slots(cache, entries).items():
                cache.slabs.of[table].pull(slots)
        if trained not in self._by_clock:
            own = {table: clock for table, clock in self._clocks.items() if table in trained}
            self._by_clock[trained] = [
                (clock, frozenset(table for table in own if own[table] == clock))
                for clock in dict.fromkeys(own.values())
            ]
        return [
            cache.mark(self._mask(tables, cache.device), entries, fault, self._times[clock])
            for clock, tables in self._by_clock[trained]
        ]

    def _mask(self, tables: frozenset[int], device: torch.device) -> Tensor:
        if (mask := self._masks.get((tables, device))) is None:
            chosen = [table in tables for table in range(self._table_count)]
            mask = self._masks[tables, device] = torch.tensor(chosen, device=device)
        return mask

    def _gates_for(self, cache: Cache) -> Tensor:
        if cache.slabs.gates is None:
            gates = [dict.fromkeys(GATE.fields, 0) for _ in range(self._table_count)]
            for table, member in self._members.items():
                if member.sightings is not None:
                    counters = member.sightings = member.sightings.to(cache.device)
                    gates[table] |= {
                        "admit_after": member.admit_after,
                        "counters": counters.data_ptr(),
                        "size": len(counters),
                        "filled": int(counters.count_nonzero()),
                    }
            rows = [GATE.row(**gate) for gate in gates]
            cache.slabs.gates = torch.tensor(rows, device=cache.device)
        return cache.slabs.gates

    def _slots(self, cache: Cache, entries: Tensor) -> dict[int, Tensor]:
        """Of each cached table, those that the entries name."""
        assert cache.slabs.loan is not None
        keys, first_keys = distinct(keys_of(entries)), cache.slabs.loan.layout.first_keys
        return {
            table: keys[(keys >= first_keys[table]) & (keys < first_keys[table + 1] - 1)]
            - first_keys[table]
            for table in self._members
        }
