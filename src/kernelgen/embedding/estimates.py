"""What a trained table will take in memory and time, for a planner that has not built it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.virtual import MOVE
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.runtime.loader import torch_dtype
from kernelgen.stores.connect import write_buffer_bytes
from kernelgen.stores.records import WEIGHTS, WORD, Field, RecordLayout
from kernelgen.tables.options import AnyTable
from kernelgen.tables.table import HostTable
from kernelgen.tables.tiers import Limits
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual.cache import STASH_BYTES
from kernelgen.virtual.directory import SLOT_BYTES

_SPARE = 1.25  # a slab, its lists and an arena each grow by a quarter more than they need
_LIST_BYTES = WORD * (len(MOVE.fields) + 4.5)  # of each id: its move, leader, cells, slot and copy
_SECTOR_BYTES = 32  # the least that a read of memory moves
_SORT_BYTES = 86  # memory moves this much while an id is sorted, by docs/performance.md
# To read a row and write one back, by docs/virtual-tables.md.
_DISK_SECONDS, _SERVER_SECONDS = 4e-6, 8e-6


class Memory(NamedTuple):
    """In bytes. On a CPU, `device` is the host's memory too."""

    device: int
    host: int
    disk: int


class Seconds(NamedTuple):
    lookup: float
    update: float
    misses: float


@dataclass(frozen=True)
class Traffic:
    """Of one step. Unless more is known, ids are taken to be uniform, which is the worst case.

    Args:
        outputs: the bags, or the ids if they are not pooled.
        distinct: how many of the ids differ.
        miss_rate: the share of those that miss a cache, given the share of the rows that it holds.
    """

    ids: float
    outputs: float
    distinct: float | None = None
    miss_rate: Callable[[float], float] = lambda share: 1 - share


class Estimate:
    """`rows` is how many rows the table has, or will have. None stands for more than any cache."""

    def __init__(
        self,
        table: AnyTable,
        rows: int | None,
        rule: Optimizer | None,
        traffic: Traffic,
        device: torch.device,
    ) -> None:
        self._table, self._rows, self._traffic, self._device = table, rows, traffic, device
        weights = Field(WEIGHTS, table.dtype, (table.dim,))
        states = tuple(
            Field(
                state.name,
                torch_dtype(state.dtype(DType.parse(table.dtype))),
                () if state.is_per_row else (table.dim,),
            )
            for state in (rule.states if rule else ())
        )
        self._row_bytes = sum(each.length * each.dtype.itemsize for each in (weights, *states))
        self._record_bytes = RecordLayout(weights, states).bytes

    def memory(self) -> Memory:
        """Beside a step's ids, output and gradient."""
        table, ids, rows = self._table, self._traffic.ids, self._rows or 0
        device, host, disk = ids * max(24, 16 + table.dim / 8), 0.0, 0.0
        if not isinstance(table, HostTable | VirtualTable):
            return Memory(math.ceil(device + rows * self._row_bytes), 0, 0)
        limits, is_gpu = self._limits(table), self._device.type != "cpu"
        # A host that does not wait for the device keeps a slot for every id.
        slots = max(self._held(limits.slab), _SPARE * (ids if is_gpu else self._distinct))
        device += _SPARE * ids * _LIST_BYTES + is_gpu * min(ids * self._record_bytes, STASH_BYTES)
        if isinstance(table, HostTable):
            device += min(slots, rows) * (self._row_bytes + WORD + SLOT_BYTES)
            return Memory(math.ceil(device), rows * self._row_bytes, 0)
        cached_bytes = self._record_bytes + WORD + SLOT_BYTES
        device += slots * cached_bytes + (table.admit_after > 1) * table.admission_bytes
        if limits.host is not None:
            host = self._held(limits.host) * cached_bytes
        elif rows > slots:
            host = _SPARE * rows * self._record_bytes
            device += _SPARE * rows * SLOT_BYTES
        if table.path is not None:
            host += 2 * write_buffer_bytes(table)
            disk = rows * (self._record_bytes + WORD)
        return Memory(math.ceil(device), math.ceil(host), math.ceil(disk))

    def seconds(self, memory_speed: float, link_speed: float) -> Seconds:
        """In bytes a second, the speeds are of the device's memory and of its link to the host."""
        table, traffic = self._table, self._traffic
        weights = max(table.dim * table.dtype.itemsize, _SECTOR_BYTES)
        outputs = traffic.outputs * table.dim * 4
        lookup = traffic.ids * (WORD + weights) + outputs
        rewritten = 2 * self._distinct * max(self._row_bytes, _SECTOR_BYTES)
        update = traffic.ids * _SORT_BYTES + rewritten + outputs
        misses = 0.0
        if isinstance(table, HostTable | VirtualTable):
            limits = self._limits(table)
            lookup += traffic.ids * 4 * _SECTOR_BYTES  # to find each id's slot
            misses = 2 * self._missed(limits.slab) * self._record_bytes / link_speed
            if isinstance(table, VirtualTable) and limits.host is not None:
                each = _SERVER_SECONDS if table.url else _DISK_SECONDS
                misses += each * self._missed(limits.slab and max(limits.slab, limits.host))
        return Seconds(lookup / memory_speed, update / memory_speed, misses)

    @property
    def _distinct(self) -> float:
        traffic, rows = self._traffic, self._rows
        if traffic.distinct is not None:
            return traffic.distinct
        return -rows * math.expm1(-traffic.ids / rows) if rows else traffic.ids

    def _limits(self, table: HostTable | VirtualTable) -> Limits:
        if isinstance(table, HostTable):
            return Limits(table.cache_rows, None)
        return table.tier.limits(self._device)

    def _held(self, limit: int | None) -> int:
        return min((each for each in (limit, self._rows) if each is not None), default=0)

    def _missed(self, limit: int | None) -> float:
        """How many of a step's rows are not in a cache of that many."""
        if limit is None:
            return 0
        share = self._held(limit) / self._rows if self._rows else 0
        return self._distinct * self._traffic.miss_rate(share)
