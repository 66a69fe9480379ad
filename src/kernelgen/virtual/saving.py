"""Commits, snapshots and closing, for all the cached tables of one module."""

from collections.abc import Callable, Mapping
from pathlib import Path

from kernelgen.stores.manifest import StoreFull
from kernelgen.stores.records import Field, state_column
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.virtual import snapshots
from kernelgen.virtual.commits import Committer
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.turns import Turns, exclusive


class Saving:
    """`make_ready` raises if the tables are closed, and finishes what a failed call left."""

    def __init__(
        self, tables: Mapping[int, CachedRows], turns: Turns, make_ready: Callable[[], None]
    ) -> None:
        self.turns, self._tables, self._make_ready = turns, tables, make_ready
        self._virtual = {at: rows for at, rows in tables.items() if isinstance(rows, VirtualRows)}
        self._committer = Committer(list(self._virtual.values()))
        self.state: OptimizerState | None = None
        self.is_closed = False

    def note_step(self) -> None:
        self._committer.has_stepped = True

    @exclusive
    def commit(self) -> None:
        self._make_ready()
        for rows in self._virtual.values():
            if rows.durable is None:
                raise RuntimeError(f"table {rows.name!r} cannot commit: give it a path")
        self.store_progress()
        self._committer.commit()

    @exclusive
    def close(self, commit: bool) -> None:
        if self.is_closed:
            return
        is_final = True
        try:
            if commit and self._committer.tables:
                self.store_progress()
                if self._committer.has_changes:
                    self._committer.commit()
        except StoreFull:
            is_final = False
            raise
        finally:
            self.is_closed = is_final
            for rows in self._tables.values() if is_final else ():
                rows.close()

    def snapshot(self, path: Path) -> None:
        with self.turns.lock, self.turns.streams:
            self._make_ready()
            self.store_progress()
            snapshots.save(list(self._virtual.values()), path)

    @exclusive
    def restore(self, path: Path) -> None:
        self._make_ready()
        self.store_progress()
        fields = {
            rows.name: None if self.state is None else state_fields(self.state, rows)
            for rows in self._virtual.values()
        }
        snapshots.restore(list(self._virtual.values()), path, fields)
        self.resume()

    def store_progress(self) -> None:
        """Give each virtual table what it takes, besides its rows, to resume."""
        if self.state is not None and not self.state.clock.is_meta:
            progress = self.state.progress()
            for index, rows in self._virtual.items():
                rows.has_changed |= rows.progress not in (None, progress[index])
                rows.progress = progress[index]

    def resume(self) -> None:
        if self.state is not None:
            self.state.resume({at: r.progress for at, r in self._virtual.items() if r.progress})


def state_fields(state: OptimizerState, rows: CachedRows) -> list[Field]:
    return [
        Field(
            state_column(each.name),
            state.dtype_of(each, rows.table.dtype),
            () if each.is_per_row else (rows.table.dim,),
        )
        for each in state.rule.states
    ]
