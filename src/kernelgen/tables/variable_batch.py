"""Lays out a batch in which features have different numbers of bags."""

import struct
import weakref
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter, mul
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import SEGMENT
from kernelgen.runtime.devices import is_capturing
from kernelgen.runtime.memory import allocator
from kernelgen.tables.layout import Group, Layout

# For each feature, its number of bags from each rank, or just one number.
BatchSizes = Sequence[Sequence[int]] | Sequence[int]

_LISTS = (list, tuple)
_REMEMBERED = 64
_VARYING = [SEGMENT.fields.index(name) for name in ("first_bag", "bag_count", "first_output")]


class Plan(NamedTuple):
    segments: list[Tensor]  # of each group: one for each of its features and each rank
    most_bags: int
    output_count: int
    stream: torch.Stream | None  # the one that wrote the segments, and may reuse their memory


def flatten(batch_sizes: BatchSizes, features: int) -> list[int]:
    """The sizes by feature, then rank."""
    if not isinstance(batch_sizes, _LISTS) or len(batch_sizes) != features:
        raise ValueError(
            f"batch_sizes must be a list with an entry for each of the {features} features, got "
            f"{batch_sizes!r}"
        )
    sizes: list[int] = []
    ranks = len(batch_sizes[0]) if isinstance(batch_sizes[0], _LISTS) else 1
    for each in batch_sizes:
        row = each if isinstance(each, _LISTS) else (each,)
        if len(row) != ranks or not ranks:
            raise ValueError(
                f"batch_sizes must give every feature the same ranks, got {batch_sizes}"
            )
        sizes += row
    return sizes


def by_feature(sizes: list[int], features: int) -> BatchSizes | None:
    """Undoes `flatten`. No sizes at all stand for an ordinary batch."""
    ranks = len(sizes) // features
    return (
        [sizes[start : start + ranks] for start in range(0, len(sizes), ranks)] if sizes else None
    )


class VariableBatches:
    """The plans of the latest batch sizes, for one layout."""

    def __init__(self, layout: Layout) -> None:
        self._layout = weakref.proxy(layout)  # it holds this object in its cache
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._captured: list[Plan] = []  # a CUDA graph holds their addresses
        self._planners: dict[int, _Planner] = {}  # by the number of ranks

    def plan(self, batch_sizes: BatchSizes, bags: int) -> Plan:
        features = len(self._layout.feature_tables)
        sizes = tuple(flatten(batch_sizes, features))
        is_captured, stream = is_capturing(self._layout.device), self._layout.current_stream()
        plan = self._plans.get(sizes)
        if plan is None or not (is_captured or plan.stream is stream):
            if is_captured:
                raise RuntimeError("call the module with these batch_sizes before capturing it")
            if (ranks := len(sizes) // features) not in self._planners:
                self._planners[ranks] = _Planner(self._layout, ranks)
            plan = self._plans[sizes] = self._planners[ranks].make(sizes, stream)
            if len(self._plans) > _REMEMBERED:
                self._plans.pop(next(iter(self._plans)), None)
        if sum(sizes) != bags:
            raise ValueError(
                f"batch_sizes add up to {sum(sizes)} bags, so offsets must have {sum(sizes) + 1} "
                f"entries; got {bags + 1}"
            )
        if is_captured:
            self._captured.append(plan)
        return plan


class _Planner:
    """Sizes often differ on every call, so this keeps its loops out of Python."""

    def __init__(self, layout: Layout, ranks: int) -> None:
        features = len(layout.feature_tables)
        by_rank = [feature * ranks + rank for rank in range(ranks) for feature in range(features)]
        self._by_rank, self._widths = _picker(by_rank), layout.feature_widths * ranks
        self._check = struct.Struct(f"{len(by_rank)}I").pack
        self._drafts = [_Draft(layout, group, ranks) for group in layout.groups]

    def make(self, sizes: tuple[int, ...], stream: torch.Stream | None) -> Plan:
        try:
            self._check(*sizes)
        except (TypeError, struct.error):
            raise ValueError(f"batch_sizes must be integers from 0 up, got {list(sizes)}") from None
        outputs = [0, *accumulate(map(mul, self._by_rank(sizes), self._widths))]
        numbers = [0, *accumulate(sizes), *sizes, *outputs]
        segments = [draft.completed(numbers) for draft in self._drafts]
        return Plan(segments, max(sizes), outputs[-1], stream)


class _Draft:
    """A group's segments on the host, all but the fields that the sizes set."""

    def __init__(self, layout: Layout, group: Group, ranks: int) -> None:
        features, device = len(layout.feature_tables), layout.device
        records, blocks = array("q"), []
        for row in layout.segment_rows(group):
            fields = dict(zip(SEGMENT.fields, row, strict=True))
            records.extend(SEGMENT.row(**fields | {"output_stride": fields["width"]}) * ranks)
            blocks += [(fields["first_bag"], rank) for rank in range(ranks)]
        # Where each block's `_VARYING` fields are among the planner's numbers.
        count, places = features * ranks, [feature * ranks + rank for feature, rank in blocks]
        sources = (
            places,
            [count + 1 + place for place in places],
            [2 * count + 1 + rank * features + feature for feature, rank in blocks],
        )
        width = len(SEGMENT.fields)
        pairs = zip(_VARYING, sources, strict=True)
        self._columns = [(slice(at, None, width), _picker(source)) for at, source in pairs]
        self._records, self._shape = records, (len(blocks), width)
        self._host = torch.frombuffer(records, dtype=torch.int64).view(self._shape)
        self._new, self._lock = allocator(torch.int64, device), Lock()
        # A GPU's driver has read ordinary host memory by the time that even such a copy returns.
        self._non_blocking = device.type == "cuda"

    def completed(self, numbers: list[int]) -> Tensor:
        with self._lock:
            for column, pick in self._columns:
                self._records[column] = array("q", pick(numbers))
            return self._new(*self._shape).copy_(self._host, self._non_blocking)


def _picker(places: list[int]) -> Callable[[Sequence[int]], Sequence[int]]:
    """`itemgetter`, which for a single place would give no sequence."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
