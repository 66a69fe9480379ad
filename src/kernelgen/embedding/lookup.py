"""Runs the lookup kernels over a module's tables, and turns their faults into errors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.embedding.batch import Trail, check_size
from kernelgen.embedding.layout import Layout
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import FaultCode, Lookup
from kernelgen.runtime.faults import Fault, FaultMonitor
from kernelgen.runtime.loader import load
from kernelgen.runtime.memory import allocate


class _Launch(NamedTuple):
    kernel: Callable[..., None]
    weights: Tensor
    segments: Tensor
    widest: int


class Lookups:
    """A module's weights on one device, with all that a lookup needs made ready."""

    def __init__(
        self, layout: Layout, storage: list[Tensor], pooling: str, skip_bad_ids: bool
    ) -> None:
        self.layout = layout
        self.storage = storage
        self.pooling = pooling
        self.skip_bad_ids = skip_bad_ids
        self.device = storage[0].device
        self.monitor = FaultMonitor(self.device)
        self.calls = 0
        self._features = len(layout.feature_tables)
        self._segments = [
            torch.tensor(layout.segments(group), device=self.device) for group in layout.groups
        ]
        self._launches: dict[torch.dtype, list[_Launch]] = {}

    def run(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        output_dtype: torch.dtype,
        leave_trail: bool,
    ) -> tuple[Tensor, Trail | None]:
        layout, device, pooling = self.layout, self.device, self.pooling
        id_count = indices.numel()
        batch = self._batch_size(offsets, id_count)
        shape = (batch, layout.output_width)
        if pooling == "none":
            shape = (id_count, layout.feature_widths[0])
        check_size(id_count, shape[0] * shape[1])
        output = allocate(shape, output_dtype, device)

        self.calls += 1
        entries = routes = winners = None
        if leave_trail:
            entries = allocate((id_count,), torch.int64, device)
            if sample_weights is not None or pooling in ("mean", "max"):
                routes = allocate((id_count,), torch.int64, device)
            if pooling == "max":
                winners = allocate(shape, torch.int32, device)
        for kernel, weights, segments, widest in self._launches.get(output_dtype) or self._prepare(
            output_dtype
        ):
            kernel(
                weights=weights,
                segments=segments,
                indices=indices,
                offsets=offsets,
                sample_weights=sample_weights,
                output=output,
                entries=entries,
                routes=routes,
                winners=winners,
                fault=self.monitor.tensor,
                call=self.calls,
                batch=batch,
                most_bags=batch,
                absent_key=layout.absent_key,
                widest=widest,
                alignment=layout.alignment,
                mean=pooling == "mean",
                skip_bad_ids=self.skip_bad_ids,
            )
        if entries is None:
            return output, None
        return output, Trail(
            self.calls, entries, routes, None if winners is None else winners.view(-1)
        )

    def _batch_size(self, offsets: Tensor, id_count: int) -> int:
        bags = offsets.numel() - 1
        if bags < 0 or bags % self._features:
            raise ValueError(
                f"offsets must have features x batch + 1 entries, the last being the number of "
                f"ids; got {bags + 1} entries for {self._features} features"
            )
        if bags == 0 and (id_count or offsets.item()):  # no kernel will see these
            raise ValueError(
                f"an empty batch has offsets [0] and no ids; got offsets {offsets.tolist()} and "
                f"{id_count} ids"
            )
        return bags // self._features

    def _prepare(self, output_dtype: torch.dtype) -> list[_Launch]:
        pooling = "sum" if self.pooling == "mean" else self.pooling
        launches = []
        for group, weights, segments in zip(
            self.layout.groups, self.storage, self._segments, strict=True
        ):
            variant = Lookup(DType.parse(group.dtype), DType.parse(output_dtype), pooling)
            launches.append(
                _Launch(load(variant, self.device).lookup, weights, segments, group.widest)
            )
        self._launches[output_dtype] = launches
        return launches

    def describe(self, fault: Fault) -> Exception:
        table = self.layout.tables[fault.subject]
        if fault.code == FaultCode.BAD_ID:
            return IndexError(
                f"id {fault.value} at position {fault.position} of indices is out of range for "
                f"table {table.name!r}, which has {table.rows} rows"
            )
        return ValueError(
            "offsets must start at 0, never decrease, and end at the number of ids; got "
            f"offsets[{fault.position}] = {fault.value}, in a bag of table {table.name!r}"
        )
