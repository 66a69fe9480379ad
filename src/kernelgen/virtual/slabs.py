"""The slabs of one cache: their sizes, and the records that describe them to the kernels."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.genscript.backends import CPU
from kernelgen.genscript.operators.virtual import (
    CLOCK,
    DEMAND,
    MEMBER,
    OPERATOR,
    OUTLOOK,
    PLENTY,
    TALLY,
    Caching,
    Home,
)
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.loader import load_for
from kernelgen.runtime.memory import return_freed_memory
from kernelgen.stores.records import Columns
from kernelgen.stores.tensors import where
from kernelgen.tables.layout import Layout
from kernelgen.virtual.member import Member
from kernelgen.virtual.sharing import Group
from kernelgen.virtual.slab import Slab

_LARGE = 64 << 20


class Loan(NamedTuple):
    """Memory for each slab, in which the embedding kernels expect its rows."""

    columns: list[Columns]
    layout: Layout


# Given each slab's tables and its capacity.
Lender = Callable[[Sequence[tuple[tuple[int, ...], int]]], Loan]


class Slabs:
    """`members` are the cached tables, by their index in the module."""

    def __init__(
        self,
        members: Mapping[int, Member],
        groups: Sequence[Group],
        table_count: int,
        device: torch.device,
        lender: Lender | None,
    ) -> None:
        backend = backend_for(device)
        self.is_mirrored = backend not in OPERATOR.backends
        if self.is_mirrored:
            backend, device = CPU, torch.device("cpu")
        self.members, self.groups, self.device, self._lender = members, groups, device, lender
        self.kernels, self.is_asynchronous = load_for(Caching(), backend), backend.is_asynchronous
        self.all = [
            Slab({table: members[table] for table in tables}, most, self.kernels, device)
            for tables, most in groups
        ]
        self.of = {table: slab for slab in self.all for table in slab.members}
        self.tallies = torch.zeros(table_count, len(TALLY.fields), dtype=torch.int64, device=device)
        self.demands = self.tallies.new_zeros(len(groups), len(DEMAND.fields))
        is_pinned = device.type == "cuda"
        self.outlook = torch.zeros(
            len(OUTLOOK.fields), dtype=torch.int64, device="cpu", pin_memory=is_pinned
        )
        clock = dict.fromkeys(CLOCK.fields, 0) | {"outlook": self.outlook.data_ptr()}
        self.clock = torch.tensor([CLOCK.row(**clock)], device=device)
        self.records: dict[str, Tensor] = {}  # empty if the slabs have moved since they were made
        self.gates: Tensor | None = None  # made by the first step that admits ids by count
        self.loan: Loan | None = None
        self.in_graph: list[object] = []  # what a graph has been given, if one was ever captured
        self._retired: list[object] = []

    def resize(self, capacities: Sequence[int] | None = None) -> None:
        """Move to the lender's present memory. After a failure, the next call finishes."""
        if capacities is None:
            capacities = [slab.capacity or slab.first_capacity for slab in self.all]
        self.outdate()
        lent: list[Columns] = [{}] * len(self.all)
        if self._lender is not None:
            tables = (tables for tables, _ in self.groups)
            self.loan = self._lender(list(zip(tables, capacities, strict=True)))
            lent = self.loan.columns
        for slab, capacity, columns in zip(self.all, capacities, lent, strict=True):
            slab.move(capacity, columns, self.is_mirrored)
        if self.device.type == "cpu" and sum(slab.bytes for slab in self.all) > _LARGE:
            return_freed_memory()
        self._describe()

    def make_room(self, entering: Sequence[int], together: Sequence[int]) -> None:
        """For so many more rows in each slab, and so many at once. It waits for the device."""
        stamp = self.clock[0, CLOCK.fields.index("stamp")].int()
        for slab, count in zip(self.all, entering, strict=True):
            if slab.is_growing and len(slab.directory) + count > slab.capacity:
                self._drop_unborn(slab, stamp)
        capacities = list(map(Slab.capacity_for, self.all, entering, together))
        if capacities != [slab.capacity for slab in self.all]:
            # The slabs of one type move together, so those that would soon grow do it now.
            soon = (
                slab.capacity_for(count + slab.capacity // 4, 0)
                if slab.most > 4 * slab.capacity
                else 0
                for slab, count in zip(self.all, entering, strict=True)
            )
            self.resize(list(map(max, capacities, soon)))
        leaving = [
            len(slab.directory) + n - slab.limit for slab, n in zip(self.all, entering, strict=True)
        ]
        self.reserve_homes(leaving)

    def reserve_homes(self, leaving: Sequence[int]) -> None:
        """For so many rows of each slab."""
        arenas = [
            (s.arena, n) for s, n in zip(self.all, leaving, strict=True) if s.home is Home.ARENA
        ]
        if any(count > arena.room for arena, count in arenas):
            self.records = {}
            for arena, count in arenas:  # those that would soon grow do it now
                if count > 0 and count + arena.spare // 2 > arena.room:
                    arena.reserve(count)
        if not self.records:
            self._describe()

    def redescribe(self, table: int) -> None:
        """After a member's first weights have changed."""
        if self.records:
            row = self.records["members"][table]
            fields = dict(zip(MEMBER.fields, row.tolist(), strict=True))
            row.copy_(torch.tensor(MEMBER.row(**fields | _drawing(self.members[table]))))

    def enter_graph(self, *scratch: object) -> None:
        columns = [(slab.columns, slab.directory) for slab in self.all]
        self.in_graph.append((self.records, self.loan, columns, scratch))

    @property
    def was_captured(self) -> bool:
        return bool(self.in_graph or self._retired)

    def outdate(self) -> None:
        """A graph may still be replayed. It then reports a fault, so its memory is kept."""
        self.records = {}
        if self.in_graph:
            clock, demands = self.clock, self.demands
            self.clock, self.demands = clock.clone(), demands.clone()
            clock[0, CLOCK.fields.index("is_retired")] = 1
            self._retired, self.in_graph = [*self._retired, *self.in_graph], []

    def _drop_unborn(self, slab: Slab, stamp: Tensor) -> None:
        """Rows that were only read are not worth growing for."""
        directory = slab.directory
        directory.vacate(
            where(directory.occupied & ~slab.existing & (directory.stamps - stamp < 0))
        )

    def _describe(self) -> None:
        numbers = {table: at for at, slab in enumerate(self.all) for table in slab.members}
        members: list[list[int]] = []
        columns: list[list[int]] = []
        for table in range(len(self.tallies)):
            fields = dict.fromkeys(MEMBER.fields, 0) | {"slab": numbers.get(table, -1)}
            padding_id = None
            if self.loan is not None:
                stored = self.loan.layout.tables[table]
                fields |= {"first_key": self.loan.layout.first_keys[table], "rows": stored.rows}
                padding_id = stored.padding_id
            if member := self.members.get(table):
                padding_id = member.padding_id
                fields |= {"id_limit": member.id_limit, "first_column": len(columns)}
                fields |= _drawing(member)
                columns += self.of[table].column_records(table)
            fields |= {"has_padding": padding_id is not None, "padding_id": padding_id or 0}
            members.append(MEMBER.row(**fields))
        rows = {
            "members": members,
            "slabs": [slab.record() for slab in self.all],
            "columns": columns,
            "directories": [slab.directory.row for slab in self.all],
            "arenas": [slab.arena.directory.row for slab in self.all],
        }
        records = {name: torch.tensor(each, device=self.device) for name, each in rows.items()}
        self.limits = torch.tensor([slab.limit for slab in self.all], device=self.device)
        self.may_evict = not all(slab.is_growing for slab in self.all)
        self.surplus = sum(max(slab.capacity - slab.limit, 0) for slab in self.all)
        # The most ids that a turn may have, if the host is not to learn how many are distinct.
        self.assured = min(
            PLENTY if slab.is_growing or slab.capacity == slab.all_rows else slab.capacity
            for slab in self.all
        )
        sizes = [[f.length * f.dtype.itemsize for f in slab.layout.fields] for slab in self.all]
        self.widest = max(map(max, sizes))
        padded = max(sum(size + -size % 16 for size in own) for own in sizes)
        self.stash_bytes = padded + -padded % 64  # an arena's record fits too
        self.crosses_link = any(
            s.home in (Home.DENSE, Home.ARENA) and not s.is_growing for s in self.all
        )
        self.records = records | {
            "demands": self.demands,
            "tallies": self.tallies,
            "clock": self.clock,
        }


def _drawing(member: Member) -> dict[str, int]:
    seed, center, scale, uniform = member.first_weights
    center, scale = struct.unpack("II", struct.pack("ff", center, scale))
    return {
        "seed": seed,
        "center": center,
        "scale": scale,
        "uniform": uniform,
        "reads_zeros": member.reads_zeros,
    }
