"""Runs an optimizer's `sweep` over cached tables: over every row that exists, resident or not."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import TABLE, Sweep
from kernelgen.stores.records import WEIGHTS, Columns, state_column
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.table import FIRST_ID, LAST_ID
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.slab import IDS


def sweep_where_due(state: OptimizerState, tables: Mapping[int, CachedRows], fault: Tensor) -> None:
    earlier = state.swept.clone()
    for index, rows in tables.items():  # on a scratch row, only to learn whether it is due
        layout, device = rows.cache.layout, rows.cache.device
        scratch = {name: _packed(v) for name, v in layout.split(layout.blank(1, device)).items()}
        scratch[IDS] = torch.zeros(1, dtype=torch.int64, device=device)
        _sweep(state, fault, index, [], scratch, state.swept)
    for index in (state.swept != earlier).nonzero().view(-1).tolist():
        outcomes: list[Tensor] = []
        with tables[index].changing():
            _rewrite(tables[index].cache, partial(_sweep, state, fault, index, outcomes))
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


def _rewrite(cache: Cache, change: Callable[[Columns], None]) -> None:
    """Let `change` work in place on every row that exists, some at a time, on the device."""
    cache.rewrite_resident(change)
    for chunk in cache.ids(FIRST_ID, LAST_ID):
        if len(ids := cache.absent(chunk)):
            records = cache.get(ids).to(cache.device)
            views = cache.layout.split(records)
            rows = {name: _packed(view) for name, view in views.items()}
            change(rows | {IDS: ids.to(cache.device)})
            for name, view in views.items():
                view.copy_(rows[name])
            cache.write(ids, records.cpu())


def _packed(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
