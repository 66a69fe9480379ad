"""Runs an optimizer's `sweep` over cached tables: over every row that exists, resident or not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import TABLE, Sweep
from kernelgen.stores.records import HISTORY, WEIGHTS, Columns, state_column
from kernelgen.stores.tensors import is_among
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.table import FIRST_ID, LAST_ID, HostTable
from kernelgen.virtual.owed import Change, Steps, Task, no_change
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.slab import IDS


def sweep_where_due(state: OptimizerState, tables: Mapping[int, CachedRows], fault: Tensor) -> None:
    """The caller has finished what was owed."""
    swept = _after_sweeps(state, tables, fault)
    if due := (swept != state.swept).nonzero().view(-1).tolist():
        # Host tables have views, so they do not wait behind a store that may fail.
        due.sort(key=lambda index: not isinstance(tables[index].table, HostTable))
        sweeps = [_TableSweep(state, index, tables[index], fault) for index in due]
        tasks = [Task(each.rows, each.steps, FIRST_ID) for each in sweeps]
        sweeps[0].rows.turns.owed.perform(tasks, partial(state.swept.copy_, swept))


def _after_sweeps(state: OptimizerState, tables: Mapping[int, CachedRows], fault: Tensor) -> Tensor:
    """What `state.swept` will be. The kernel tells, when it is shown the tables with no rows."""
    swept, device = state.swept.clone(), state.layout.device
    if (key := (Sweep, frozenset(tables))) not in state.layout.cache:
        by_type = defaultdict(list)
        for index, rows in tables.items():
            by_type[rows.table.dtype].append(_record(index, 0, rows.table.dim))
        state.layout.cache[key] = {t: torch.tensor(r, device=device) for t, r in by_type.items()}
    for dtype, records in state.layout.cache[key].items():
        types = [dtype, *(state.dtype_of(each, dtype) for each in state.rule.states)]
        weights, *flats = (torch.empty(1, dtype=each, device=device) for each in types)  # unread
        state.kernel(Sweep, dtype)(
            weights=weights,
            **state.kernel_arguments(flats) | {"settings": state.numbers.clone()},
            tables=records,
            swept=swept,
            row_ids=None,
            fault=fault,
            row_count=1,
            stochastic=False,
        )
    return swept


class _TableSweep:
    """Sweeps each row once, however often it is cut short, and wherever rows move meanwhile."""

    def __init__(self, state: OptimizerState, index: int, rows: CachedRows, fault: Tensor) -> None:
        self._state, self._index, self.rows = state, index, rows
        self._inputs = state.numbers.clone(), state.clock.clone(), torch.zeros_like(fault)
        self._largest: Tensor | None = None  # a table-wide state is the largest among the rows
        self._has_begun = False
        # The ids that were swept in the cache, and the results that may not have got back there.
        self._in_cache: tuple[list[Tensor], Columns | None] = [], None

    def steps(self, first: int) -> Steps:
        cache = self.rows.cache
        if not self._has_begun:
            self._has_begun = True
            cache.rewrite_resident(self._sweep_resident)
            self._in_cache = self._in_cache[0], None
        parts, unsure = self._in_cache
        if unsure is not None:
            yield self._rewriting(unsure), first
            self._in_cache = parts, None
        if sum(map(len, parts)) < len(self.rows) and first <= LAST_ID:
            done = torch.cat([part.cpu() for part in parts]).sort().values if parts else None
            for chunk in cache.ids(first, LAST_ID):
                ids = chunk if done is None else chunk[~is_among(chunk, done)]
                yield self._sweeping(ids) if len(ids) else no_change, int(chunk[-1]) + 1
        yield self._keep_largest, LAST_ID + 1

    def _sweep_resident(self, columns: Columns) -> None:
        swept = self._swept(columns)
        self._in_cache = [*self._in_cache[0], swept[IDS]], swept
        for name in swept.keys() - {IDS, HISTORY}:
            columns[name].copy_(swept[name])

    def _sweeping(self, ids: Tensor) -> Change:
        cache = self.rows.cache
        records = cache.get(ids).to(cache.device)
        views = cache.layout.split(records)
        swept = self._swept(views | {IDS: ids.to(cache.device)})
        for name, view in views.items():
            view.copy_(swept[name])
        self.rows.background.wait_for_room()
        return partial(cache.write, ids, records.cpu())

    def _rewriting(self, swept: Columns) -> Change:
        cache, (ids, order) = self.rows.cache, swept[IDS].sort()
        records = cache.get(ids.cpu())
        for name, view in cache.layout.split(records).items():
            if name != HISTORY:
                view.copy_(swept[name][order])
        return partial(cache.write, ids.cpu(), records)

    def _swept(self, columns: Columns) -> Columns:
        rows, device = {name: _packed(each) for name, each in columns.items()}, columns[IDS].device
        # On Ascend, to() would round the numbers to float32.
        numbers, clock, fault = (
            torch.empty_like(each, device=device).copy_(each) for each in self._inputs
        )
        _sweep(self._state, self._index, rows, numbers, clock, fault)
        own = numbers[self._index]
        self._largest = own if self._largest is None else own.maximum(self._largest.to(device))
        return rows

    def _keep_largest(self) -> None:
        for column, setting in enumerate(self._state.rule.settings):
            if setting.is_state and self._largest is not None:
                self._state.numbers[self._index, column].copy_(self._largest[column])


def _sweep(
    state: OptimizerState, index: int, rows: Columns, numbers: Tensor, clock: Tensor, fault: Tensor
) -> None:
    """Sweep some rows of a table whose sweep is due. Its table-wide states go to `numbers`."""
    weights = rows[WEIGHTS]
    count, width = weights.shape
    flats = [rows[state_column(each.name)].view(-1) for each in state.rule.states]
    state.kernel(Sweep, weights.dtype)(
        weights=weights.view(-1),
        **state.kernel_arguments(flats) | {"settings": numbers, "clock": clock},
        tables=torch.tensor([_record(index, count, width)], device=weights.device),
        swept=torch.zeros_like(state.swept),
        row_ids=rows[IDS],
        fault=fault,
        row_count=count,
        stochastic=state.stochastic_rounding,
    )


def _record(index: int, rows: int, width: int) -> Sequence[int]:
    given = {"index": index, "rows": rows, "width": width}
    return TABLE.row(**dict.fromkeys(TABLE.fields, 0) | given)


def _packed(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
