"""Runs an optimizer's `sweep` over cached tables: over every row that exists, resident or not."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import TABLE, Sweep
from kernelgen.stores.records import WEIGHTS, Columns, state_column
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.slab import IDS


def sweep_where_due(state: OptimizerState, tables: Mapping[int, CachedRows], fault: Tensor) -> None:
    earlier = state.swept.clone()
    for index, rows in tables.items():  # on a scratch row, only to learn whether it is due
        scratch = {name: torch.zeros_like(c[:1]) for name, c in rows.cache.slab.columns.items()}
        _sweep(state, fault, index, [], scratch, state.swept)
    for index in (state.swept != earlier).nonzero().view(-1).tolist():
        outcomes: list[Tensor] = []
        with tables[index].changing():
            tables[index].rewrite(partial(_sweep, state, fault, index, outcomes))
        if outcomes:  # a table-wide state is the largest value among the rows
            state.numbers[index] = torch.stack(outcomes).amax(0)


def _sweep(
    state: OptimizerState,
    fault: Tensor,
    index: int,
    outcomes: list[Tensor],
    rows: Columns,
    swept: Tensor | None = None,
) -> None:
    """Sweep some rows of a table, and add the numbers that they leave to `outcomes`."""
    weights, numbers = rows[WEIGHTS], state.numbers.clone()
    count, width = weights.shape
    record = TABLE.row(
        **dict.fromkeys(TABLE.fields, 0) | {"index": index, "rows": count, "width": width}
    )
    flats = [rows[state_column(each.name)].view(-1) for each in state.rule.states]
    state.kernel(Sweep, weights.dtype)(
        weights=weights.view(-1),
        **state.kernel_arguments(flats) | {"settings": numbers},
        tables=torch.tensor([record], device=weights.device),
        swept=torch.zeros_like(state.swept) if swept is None else swept,
        row_ids=rows[IDS],
        fault=fault,
        row_count=count,
        stochastic=state.stochastic_rounding,
    )
    outcomes.append(numbers[index])
