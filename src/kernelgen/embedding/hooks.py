"""Runs the methods of a spec that act before a lookup: `sweep` and `read_scale`."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from kernelgen.embedding.lookup import Lookups
from kernelgen.embedding.states import States
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import ReadScale, Sweep
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.schedule import kernels_of
from kernelgen.runtime.loader import load


class Hooks:
    """All that they need for the tables in `trained`, made ready."""

    def __init__(
        self, lookups: Lookups, rule: Optimizer, trained: Collection[int], states: States
    ) -> None:
        layout, device = lookups.layout, lookups.device
        self._lookup, self._states = lookups, states
        self._tables = [group.table_records(trained, device) for group in layout.groups]
        self._first_rows = torch.tensor(
            [layout.locate(i)[1].first_row if i in trained else -1 for i in range(len(layout))],
            device=device,
        )
        self._row_states = [
            [flat for flat, state in zip(flats, rule.states, strict=True) if state.is_per_row]
            for flats in states.flats
        ]

        def kernels(kind: type[Sweep | ReadScale]) -> list[Callable[..., None]]:
            groups = layout.groups if kind.template in kernels_of(rule) else []
            variants = (kind(rule, DType.parse(group.dtype)) for group in groups)
            return [getattr(load(variant, device), kind.template) for variant in variants]

        self._sweeps, self._readers = kernels(Sweep), kernels(ReadScale)

    def sweep(self, stochastic: bool) -> None:
        """The kernel does nothing to a table whose sweep is not due, or already made."""
        lookups, states = self._lookup, self._states
        for index, kernel in enumerate(self._sweeps):
            if lookups.layout.groups[index].holds_slabs:  # they hold only some of their rows
                continue
            kernel(
                lookups.storage[index],
                *states.flats[index],
                tables=self._tables[index],
                settings=states.numbers,
                clock=states.clock,
                swept=states.swept,
                row_ids=None,
                fault=lookups.monitor.tensor,
                row_count=lookups.layout.groups[index].row_count,
                stochastic=stochastic,
            )

    def read_scales(
        self, segments: Sequence[Tensor], indices: Tensor, offsets: Tensor, batch: int
    ) -> Tensor:
        scales = torch.ones(indices.numel(), dtype=torch.float32, device=self._lookup.device)
        for index, kernel in enumerate(self._readers):
            kernel(
                segments[index],
                *self._row_states[index],
                first_rows=self._first_rows,
                settings=self._states.numbers,
                clock=self._states.clock,
                indices=indices,
                offsets=offsets,
                scales=scales,
                batch=batch,
            )
        return scales
