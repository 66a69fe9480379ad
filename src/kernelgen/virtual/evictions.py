"""Decides, after each step, which tables' own evictions are due.

Without `every`, a scan comes when the work since the last one has paid for it. The choice depends
on the step's number and size, the table's rows and its clock, so every tier and every resumed run
makes the same one.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from kernelgen.stores.records import microseconds
from kernelgen.tables.eviction import Eviction
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.turns import Turns, exclusive

_SCANS_PER_AGE = 4  # a row that survives them all has been updated since the first
_EXCESS = 10  # a table may outgrow `max_rows` by one part in this many
_LEAST_PERIOD = 256  # steps between scans for the other limits, so that rows have time to pass
_STEPS_PER_UPDATE = 16  # and this many for each update that `min_updates` asks for
_IDS_PER_ROW = 4  # that are looked up between such scans, for each row that a scan reads


class Evictions:
    def __init__(self, tables: Iterable[VirtualRows], turns: Turns) -> None:
        self.turns = turns
        self._policies = {
            rows: eviction
            for rows in tables
            if (eviction := rows.table.eviction) is not None and not rows.table.read_only
        }
        untimed = {rows: each for rows, each in self._policies.items() if each.every is None}
        self._periods = {each.every for each in self._policies.values() if each.every} | {
            _least_period(each) for each in untimed.values() if _has_period(each)
        }
        limits = [each.max_rows for each in untimed.values() if each.max_rows is not None]
        self._least_rows = min(limits, default=None)
        self._deadlines = {
            rows: _next_deadline(rows, each.max_age)
            for rows, each in untimed.items()
            if each.max_age is not None and math.isfinite(each.max_age)
        }
        self._alarms = self._first_deadlines()

    def after_step(self, state: OptimizerState, ids: int) -> None:
        """`ids` is how many the step had. It waits for the device only if something may be due."""
        state.host_step = step = state.host_step + 1
        if self._policies and (
            any(step % period == 0 for period in self._periods)
            or (self._least_rows is not None and step % _count_period(self._least_rows, ids) == 0)
            or any(microseconds(clock) >= alarm for clock, alarm in self._alarms.items())
        ):
            self._evict_where_due(state, ids)

    @exclusive
    def _evict_where_due(self, state: OptimizerState, ids: int) -> None:
        state.host_step = step = int(state.clock[0])  # a step with a bad id does not count
        tasks = [
            rows.eviction_task(due)
            for rows, eviction in self._policies.items()
            if (due := self._due(rows, eviction, step, ids)) is not None
        ]
        self._alarms = self._first_deadlines()
        # The step is made, and an error from it would ask for it again. What fails here stays
        # owed, so the next call raises it before changing anything.
        with suppress(Exception):
            self.turns.owed.perform(tasks)

    def _due(self, rows: VirtualRows, eviction: Eviction, step: int, ids: int) -> Eviction | None:
        """The limits to apply now."""
        if eviction.every is not None:
            return eviction if step % eviction.every == 0 else None
        count, most = len(rows), eviction.max_rows
        is_due = rows in self._deadlines and microseconds(rows.clock) >= self._deadlines[rows]
        if is_due:
            assert eviction.max_age is not None
            self._deadlines[rows] = _next_deadline(rows, eviction.max_age)
        # A table that grows fast still has a scan at each power of two.
        paid_for = min(_power_of_two(2 * _IDS_PER_ROW * count // max(ids, 1)), _power_of_two(step))
        if _has_period(eviction) and step % max(_least_period(eviction), paid_for) == 0:
            return eviction
        if most is not None and step % _count_period(most, ids) == 0:
            is_due |= count > most + most // _EXCESS
        return replace(eviction, min_updates=None, min_norm=None) if is_due else None

    def _first_deadlines(self) -> dict[Callable[[], float], int]:
        latest_first = sorted(self._deadlines.items(), key=lambda item: -item[1])
        return {rows.clock: deadline for rows, deadline in latest_first}


def _has_period(eviction: Eviction) -> bool:
    return (eviction.min_updates, eviction.min_norm, eviction.max_rows) != (None, None, None)


def _least_period(eviction: Eviction) -> int:
    return max(_LEAST_PERIOD, _power_of_two(2 * _STEPS_PER_UPDATE * (eviction.min_updates or 0)))


def _count_period(max_rows: int, ids: int) -> int:
    """Steps in which a table cannot gain more than half of its excess."""
    return _power_of_two(max_rows // (2 * _EXCESS * max(ids, 1)))


def _next_deadline(rows: VirtualRows, max_age: float) -> int:
    """Counted in uptime, so that a series of short runs reaches it too."""
    now, interval = microseconds(rows.clock), round(max_age * 1e6 / _SCANS_PER_AGE)
    return now + (interval - rows.downtime.uptime(now) % interval if interval else 0)


def _power_of_two(most: int) -> int:
    """The largest up to `most`, or 1. Of two such periods, the longer is a multiple."""
    return 1 << max(most.bit_length() - 1, 0)
