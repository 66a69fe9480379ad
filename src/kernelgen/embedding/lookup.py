"""Runs the lookup kernels over a module's tables, and turns their faults into errors."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from threading import RLock
from types import ModuleType

import torch
from torch import Tensor

from kernelgen.embedding.batch import Trail, bag_shares, check_size
from kernelgen.embedding.batch_checks import batch_size, check_empty_batch, described
from kernelgen.embedding.layout import Layout
from kernelgen.embedding.table import FLOAT_TYPES, SlabTable
from kernelgen.embedding.variable_batch import BatchSizes, VariableBatches, flatten
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import Lookup
from kernelgen.runtime.checks import check
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import load
from kernelgen.runtime.memory import allocator

# Gives a factor for each id, from each group's segments, the indices, the offsets and the batch.
Reader = Callable[[Sequence[Tensor], Tensor, Tensor, int], Tensor]
Kernel = Callable[..., None]


class Lookups:
    """A module's weights on one device, with all that a lookup needs made ready."""

    def __init__(
        self, layout: Layout, storage: list[Tensor], pooling: str, skip_bad_ids: bool
    ) -> None:
        self.pooling = pooling
        self.skip_bad_ids = skip_bad_ids
        self.device = storage[0].device
        self.monitor = FaultMonitor(self.device)
        self.lock = RLock()  # threads share the fault record, and the batches that wait
        self.calls = 0
        self.rejected: list[range] = []  # the latest calls that were made while a fault was held
        self._features = len(layout.feature_tables)
        self._bindings: dict[torch.dtype, list[ModuleType]] = {}  # by the output's type
        kinds = (*FLOAT_TYPES, torch.int64, torch.int32)
        self._new = {dtype: allocator(dtype, self.device) for dtype in kinds}
        self.row_ids: list[Tensor | None] = [None] * len(storage)  # of each group of slabs
        self.place(layout, storage)

    def place(self, layout: Layout, storage: list[Tensor]) -> None:
        """The same tables, of which slabs may have other sizes."""
        self.layout = layout
        self.store_in(storage)
        self._segments = [
            torch.tensor(layout.segments(group), device=self.device) for group in layout.groups
        ]
        self._variable_batches = VariableBatches(layout, self.device)

    def store_in(self, storage: list[Tensor]) -> None:
        """The same layout, in other flat tensors."""
        self.storage = storage
        self._kernels: dict[torch.dtype, list[Kernel]] = {}

    def run(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        output_dtype: torch.dtype,
        leave_trail: bool,
        batch_sizes: BatchSizes | None = None,
        reader: Reader | None = None,
    ) -> tuple[Tensor, Trail | None]:
        layout, pooling = self.layout, self.pooling
        id_count, bags = indices.numel(), offsets.numel() - 1
        shape: tuple[int, ...]
        if batch_sizes is None:
            most_bags = batch = batch_size(bags, self._features)
            segments, shape = self._segments, (batch, layout.output_width)
            output_count = batch * layout.output_width
        else:
            segments, most_bags, output_count = self._variable_batches.plan(batch_sizes, bags)
            batch, shape = 1, (output_count,)
        if bags == 0:
            check_empty_batch(offsets, id_count)
        if pooling == "none":
            shape = (id_count, layout.feature_widths[0])
            output_count = id_count * shape[1]
        check_size(id_count, output_count)
        kernels = self._kernels.get(output_dtype) or self._prepare(output_dtype)
        output = self._new[output_dtype](*shape)

        self.calls = call = self.calls + 1
        entries = routes = winners = read_scales = None
        if leave_trail:
            new_ids = self._new[torch.int64]
            entries = new_ids(id_count)
            if sample_weights is not None or pooling in ("mean", "max"):
                routes = new_ids(id_count)
            if pooling == "max":
                winners = self._new[torch.int32](output_count)
        scales = sample_weights
        if reader is not None:
            scales = read_scales = reader(segments, indices, offsets, batch)
            if sample_weights is not None:
                check(sample_weights, "sample_weights", torch.float32, self.device, (id_count,))
                scales = read_scales * sample_weights.detach()
        for index, kernel in enumerate(kernels):
            kernel(
                segments[index],
                indices,
                offsets,
                scales,
                output,
                entries,
                routes,
                winners,
                self.monitor.tensor,
                call,
                batch,
                most_bags,
            )
        if self.monitor.mailbox.value and output.is_cpu:
            self.check()
        if entries is None:
            return output, None
        trail = Trail(call, entries, routes, winners, read_scales)
        if read_scales is not None and routes is not None:
            self._route_without_read_scales(trail, sample_weights)
        return output, trail

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        if self.device.type != "meta" and (fault := self.monitor.take()):
            self.rejected = [*self.rejected[-15:], range(fault.call, self.calls + 1)]
            table = self.layout.tables[fault.subject]
            rows = table.id_limit if isinstance(table, SlabTable) else table.rows
            raise described(fault, table.name, rows)

    def is_rejected(self, call: int) -> bool:
        return any(call in calls for calls in self.rejected)

    def first_bags(self, batch_sizes: BatchSizes | None, bags: int) -> list[int] | int:
        """Where each feature's bags begin, or else the batch size that all features share."""
        if batch_sizes is None:
            return batch_size(bags, self._features)
        self._variable_batches.plan(batch_sizes, bags)
        sizes = flatten(batch_sizes, self._features)
        return [0, *accumulate(sizes)][: -1 : len(sizes) // self._features]

    def _route_without_read_scales(self, trail: Trail, sample_weights: Tensor | None) -> None:
        """The update takes the gradient of the row as it was read, not as it is stored."""
        assert trail.routes is not None
        scales = bag_shares(trail, self.layout) if self.pooling == "mean" else 1.0
        if sample_weights is not None:
            scales = sample_weights.detach() * scales
        trail.routes.view(torch.float32)[::2] = scales

    def _prepare(self, output: torch.dtype) -> list[Kernel]:
        groups = self.layout.groups
        if output not in self._bindings:
            pooling = "sum" if self.pooling == "mean" else self.pooling
            variants = (Lookup(DType.parse(g.dtype), DType.parse(output), pooling) for g in groups)
            self._bindings[output] = [load(variant, self.device) for variant in variants]
        self._kernels[output] = [
            binding.prepare_lookup(
                weights=self.storage[index],
                widest=groups[index].widest,
                alignment=self.layout.alignment,
                mean=self.pooling == "mean",
                skip_bad_ids=self.skip_bad_ids,
            )
            for index, binding in enumerate(self._bindings[output])
        ]
        return self._kernels[output]
