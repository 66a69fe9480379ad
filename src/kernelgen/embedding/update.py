"""Runs the sort and update kernels: one traced rule, applied once to each row of a batch."""

from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.layout import Layout
from kernelgen.embedding.lookup import Lookups
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import Sort, Update
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.runtime.loader import load

# From a batch, a factor for its gradient and whether to round at random, to the sorted entries.
Step = Callable[[Batch, Tensor | None, bool], Tensor]


class Updates:
    """The kernels and records for updating the tables in `trained`."""

    def __init__(
        self,
        lookups: Lookups,
        rule: Optimizer,
        trained: Collection[int],
        layout: Layout | None = None,
    ) -> None:
        """`layout` is that of the tensors to update, if they are not the module's own."""
        self.lookups = lookups
        self.layout = layout or lookups.layout
        self.rule = rule
        groups = self.layout.groups
        self._tables = [group.table_records(trained, lookups.device) for group in groups]
        self._cuts = torch.tensor(self.layout.cuts, device=lookups.device)
        self._receipt = torch.zeros(1, dtype=torch.int64, device=lookups.device)
        self._bindings: dict[torch.dtype, list[ModuleType]] = {}

    def prepare(
        self, operands: list[list[Tensor]], settings: Tensor, clock: Tensor, gradient: torch.dtype
    ) -> Step:
        """`operands` holds each group's weights and then its states."""
        layout, lookups = self.layout, self.lookups
        sorter, *bindings = self._bindings.get(gradient) or self._load(gradient)
        sort = sorter.prepare_sort(layout.key_bits, self._cuts)
        sort_merged = partial(sorter.sort, key_bits=layout.key_bits)
        kernels = [
            bindings[index].prepare_update(
                *operands[index],
                tables=self._tables[index],
                settings=settings,
                clock=clock,
                receipt=self._receipt,
                row_count=group.row_count,
                widest=group.widest,
                alignment=layout.alignment,
                advance=int(index == 0),
            )
            for index, group in enumerate(layout.groups)
        ]
        has_slabs = any(group.holds_slabs for group in layout.groups)

        def step(batch: Batch, unscale: Tensor | None, stochastic: bool) -> Tensor:
            trail = batch.trail
            entries: Tensor = (sort_merged if batch.is_merged else sort)(trail.entries)
            winners = () if trail.winners is None else (trail.winners,)
            sources = (entries, trail.routes, batch.gradient, *winners)
            factors = None if unscale is None else unscale.repeat(len(settings))
            for index, kernel in enumerate(kernels):
                ids = lookups.row_ids[index] if has_slabs else None
                kernel(*sources, factors, ids, lookups.monitor.tensor, stochastic, 0)
            return entries

        return step

    def _load(self, gradient: torch.dtype) -> list[ModuleType]:
        """The sort's binding, then each group's."""
        device, max_pooled = self.lookups.device, self.lookups.pooling == "max"
        variants = (
            Update(self.rule, DType.parse(group.dtype), DType.parse(gradient), max_pooled)
            for group in self.layout.groups
        )
        self._bindings[gradient] = [load(variant, device) for variant in (Sort(), *variants)]
        return self._bindings[gradient]
