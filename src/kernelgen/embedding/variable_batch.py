"""Lays out a batch in which features have different numbers of bags."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.embedding.layout import Layout
from kernelgen.genscript.operators.embedding import SEGMENT

# For each feature, its number of bags from each rank, or just one number.
BatchSizes = Sequence[Sequence[int]] | Sequence[int]

_REMEMBERED = 64


class Plan(NamedTuple):
    segments: list[Tensor]  # of each group: one for each of its features and each rank
    most_bags: int
    output_count: int


def flatten(batch_sizes: BatchSizes, features: int) -> list[int]:
    """The sizes by feature, then rank."""
    if not isinstance(batch_sizes, list | tuple) or len(batch_sizes) != features:
        raise ValueError(
            f"batch_sizes must be a list with an entry for each of the {features} features, got "
            f"{batch_sizes!r}"
        )
    rows = [each if isinstance(each, list | tuple) else (each,) for each in batch_sizes]
    if not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError(f"batch_sizes must give every feature the same ranks, got {batch_sizes}")
    return [size for row in rows for size in row]


def by_feature(sizes: list[int], features: int) -> BatchSizes | None:
    """Undoes `flatten`. No sizes at all stand for an ordinary batch."""
    ranks = len(sizes) // features
    return (
        [sizes[start : start + ranks] for start in range(0, len(sizes), ranks)] if sizes else None
    )


class VariableBatches:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._captured: list[Plan] = []  # a CUDA graph holds their addresses
        self._templates: dict[int, list[tuple[list[int], array[int]]]] = {}

    def plan(self, batch_sizes: BatchSizes, bags: int) -> Plan:
        sizes = tuple(flatten(batch_sizes, len(self._layout.feature_tables)))
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if (plan := self._plans.get(sizes)) is None:
            if is_capturing:
                raise RuntimeError("call the module with these batch_sizes before capturing it")
            plan = self._plans[sizes] = self._make(sizes)
            if len(self._plans) > _REMEMBERED:
                del self._plans[next(iter(self._plans))]
        if sum(sizes) != bags:
            raise ValueError(
                f"batch_sizes add up to {sum(sizes)} bags, so offsets must have {sum(sizes) + 1} "
                f"entries; got {bags + 1}"
            )
        if is_capturing:
            self._captured.append(plan)
        return plan

    def _make(self, sizes: tuple[int, ...]) -> Plan:
        """Sizes often differ on every call, so this keeps its loops out of Python."""
        widths = self._layout.feature_widths
        features, ranks = len(widths), len(sizes) // len(widths)
        try:
            array("I", sizes)
        except (TypeError, OverflowError):
            raise ValueError(f"batch_sizes must be integers from 0 up, got {list(sizes)}") from None
        by_rank = chain.from_iterable(map(mul, sizes[r::ranks], widths) for r in range(ranks))
        outputs = [0, *accumulate(by_rank)]
        columns = {
            "first_bag": [0, *accumulate(sizes)],
            "bag_count": sizes,
            "first_output": [*chain.from_iterable(outputs[f:-1:features] for f in range(features))],
        }
        segments, fields = [], len(SEGMENT.fields)
        for chosen, template in self._templates.get(ranks) or self._prepare(ranks):
            records = template[:]
            for name, values in columns.items():
                column = array("q", map(values.__getitem__, chosen))
                records[SEGMENT.fields.index(name) :: fields] = column
            host = torch.frombuffer(records, dtype=torch.int64).view(-1, fields)
            segments.append(host.to(self._device, non_blocking=True))
        return Plan(segments, max(sizes), outputs[-1])

    def _prepare(self, ranks: int) -> list[tuple[list[int], "array[int]"]]:
        """For each group, which of the sizes are its own, and its records but for what they set."""
        layout, self._templates[ranks] = self._layout, []
        for group in layout.groups:
            chosen: list[int] = []
            records = array("q")
            for row in layout.segments(group):
                fields = dict(zip(SEGMENT.fields, row, strict=True))
                feature = fields["first_bag"]
                chosen += range(feature * ranks, (feature + 1) * ranks)
                records.extend(SEGMENT.row(**fields | {"output_stride": fields["width"]}) * ranks)
            self._templates[ranks].append((chosen, records))
        return self._templates[ranks]
