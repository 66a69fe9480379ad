"""Runs the methods of a spec that act before a lookup: `sweep` and `read_scale`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import ReadScale, Sweep
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.storage import Storage


def sweep(storage: Storage, state: OptimizerState, tables: frozenset[int], fault: Tensor) -> None:
    """The kernel does nothing to a table whose sweep is not due, or has been made."""
    layout = storage.layout
    for group, weights, flats in zip(layout.groups, storage.flats, state.flats, strict=True):
        if not group.holds_slabs:  # they hold only some of their rows, so their cache sweeps them
            state.kernel(Sweep, group.dtype)(
                weights=weights,
                **state.kernel_arguments(flats),
                tables=layout.table_records(tables, group),
                swept=state.swept,
                row_ids=None,
                fault=fault,
                row_count=group.row_count,
                stochastic=state.stochastic_rounding,
            )


def read_scales(
    state: OptimizerState,
    tables: frozenset[int],
    segments: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    batch: int,
) -> Tensor:
    """For each id, the factor by which the lookup reads its row."""
    layout = state.layout
    if (key := (ReadScale, tables)) not in layout.cache:
        rows = [layout.locate(at)[1].first_row if at in tables else -1 for at in range(len(layout))]
        layout.cache[key] = torch.tensor(rows, device=layout.device)
    scales = torch.ones(indices.numel(), dtype=torch.float32, device=layout.device)
    for group, own_segments, flats in zip(layout.groups, segments, state.flats, strict=True):
        state.kernel(ReadScale, group.dtype)(
            segments=own_segments,
            **state.kernel_arguments(flats, per_row_only=True),
            first_rows=layout.cache[key],
            indices=indices,
            offsets=offsets,
            scales=scales,
            batch=batch,
        )
    return scales
