"""Commits, snapshots and closing, for all the cached tables of one module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from kernelgen.stores.manifest import StoreError
from kernelgen.stores.records import Field, state_column
from kernelgen.tables.optimizer_state import OptimizerState, Progress
from kernelgen.tables.virtual_table import commit_name
from kernelgen.virtual import exits, history, snapshots
from kernelgen.virtual.checkouts import Checkouts, Wanted
from kernelgen.virtual.commits import Committer, shared_id, store_of, stores_of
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
        # A read-only table neither gives the optimizer its step, nor takes it.
        self._trained = {at: rows for at, rows in self._virtual.items() if not rows.table.read_only}
        self._readers = [rows for rows in self._virtual.values() if rows.table.read_only]
        self._committer = Committer(list(self._trained.values()))
        self.state: OptimizerState | None = None
        self.is_closed = False
        try:
            self._committer.record_rollback()
        except BaseException:
            self._release()
            raise

    def note_step(self) -> None:
        self._committer.has_stepped, self.turns.was_loaded_last = True, False

    @exclusive
    def commit(self, tag: str | None = None) -> str:
        tag = commit_name("tag", tag)
        self._make_ready()
        for rows in self._trained.values():
            if rows.durable is None:
                raise RuntimeError(f"table {rows.name!r} cannot commit: give it a path")
        if not self._trained:
            self._readers[0].check_writable()
        self.store_progress()
        return self._committer.commit(tag)

    @exclusive
    def commits(self) -> list[history.Commit]:
        self._make_ready()
        if not (tables := self._with_commits()):
            return []
        stores = stores_of(tables)
        if not self._committer.tables:
            stores.refresh()
        return history.listed(stores.histories())

    @exclusive
    def current_commit(self) -> str | None:
        return shared_id(self._with_commits())

    @exclusive
    def name_commits(self, tables: Sequence[VirtualRows]) -> list[str]:
        """For a checkpoint: the id of a commit with each table's present rows, made if need be."""
        self._make_ready()
        if any(rows in self._committer.tables for rows in tables):
            self.store_progress()
            self._committer.commit_for_checkpoint()
        for rows in tables:
            if not store_of(rows).current.id:
                raise StoreError(f"table {rows.name!r} has no commit yet for a state dict to name")
        return [store_of(rows).current.id for rows in tables]

    def wanting(self, commit: str | None) -> Wanted:
        """What `bags.checkout` asks of each table."""
        commit = commit_name("commit", commit)
        if not (tables := self._with_commits()):
            name = next(iter(self._virtual.values())).name
            raise RuntimeError(f"table {name!r} has no commits: give it a path")
        return {rows.name: commit for rows in (tables if commit else {*tables, *self._readers})}

    @exclusive
    def check_checkout(self, wanted: Wanted) -> None:
        self._checkouts().check(wanted)

    @exclusive
    def checkout(self, wanted: Wanted, drop_gradients: Callable[[], None]) -> None:
        checkouts = self._checkouts()
        chosen = checkouts.choose_for_writers(wanted)
        checkouts.move_readers(wanted)
        if chosen:
            resume = partial(self._resume_from, self._committer.tables)
            self.turns.owed.perform([checkouts.rollback(chosen, resume)], drop_gradients)
            self._committer.record_rollback()
        elif any(rows.name in wanted for rows in self._committer.tables):
            drop_gradients()  # the rows are that commit's already

    @exclusive
    def close(self, commit: bool) -> None:
        if self.is_closed:
            return
        try:
            if commit and self._has_changes():
                self._committer.commit()
        except BaseException:
            if self._committer.is_lost:
                self._release()
            raise
        self._release()

    def commit_after(self, owner: object) -> None:
        """Keep the steps that no `close` will, even if `owner` is freed before the program ends."""
        if self._committer.tables:
            exits.watch(owner, self)

    @exclusive
    def commit_at_exit(self) -> None:
        if self._has_work_to_keep():
            exits.refuse_after_crash([rows.name for rows in self._committer.tables])
            self._committer.commit()

    @exclusive
    def prepare_for_exit(self) -> None:
        if self._has_work_to_keep():
            self._committer.prepare_for_exit()

    def _has_work_to_keep(self) -> bool:
        """A program that only evaluates an old checkpoint must not replace the trained rows."""
        return not (self.is_closed or self.turns.was_loaded_last) and self._has_changes()

    def _has_changes(self) -> bool:
        if self._committer.tables:
            self.store_progress()
        return self._committer.has_changes

    def _release(self) -> None:
        self.is_closed = True
        for rows in self._tables.values():
            rows.close()

    def _with_commits(self) -> list[VirtualRows]:
        """Beside a table that is being trained, a read-only one has commits of another run."""
        return self._committer.tables or self._readers

    def _checkouts(self) -> Checkouts:
        self._make_ready()
        self.store_progress()
        return Checkouts(self._readers, self._committer, self.state is not None, self._release)

    def _resume_from(self, tables: Sequence[VirtualRows]) -> None:
        """A commit that was made with no optimizer is at step 0."""
        if self.state is not None and not self.state.clock.is_meta:
            start = Progress(step=0, seed=self.state.progress()[0]["seed"], swept=0, states={})
            own = {at: rows for at, rows in self._trained.items() if rows in tables}
            self.state.resume({at: rows.progress or start for at, rows in own.items()})
            self.store_progress()

    def snapshot(self, path: Path) -> None:
        with self.turns.lock, self.turns.streams:
            self._make_ready()
            self.store_progress()
            snapshots.save(list(self._virtual.values()), path)

    @exclusive
    def restore(self, path: Path, drop_gradients: Callable[[], None]) -> None:
        self._make_ready()
        for rows in self._readers:
            rows.check_writable()
        self.store_progress()
        fields = {
            rows.name: None if self.state is None else state_fields(self.state, rows)
            for rows in self._virtual.values()
        }
        snapshots.restore(list(self._virtual.values()), path, fields, drop_gradients, self.resume)

    def store_progress(self) -> None:
        """Give each virtual table what it takes, besides its rows, to resume."""
        for rows in self._virtual.values():
            rows.finish_owed()
        if self.state is not None and not self.state.clock.is_meta:
            progress = self.state.progress()
            for index, rows in self._trained.items():
                rows.has_changed |= rows.progress not in (None, progress[index])
                rows.progress = progress[index]

    def resume(self) -> None:
        if self.state is not None:
            self.state.resume({at: r.progress for at, r in self._trained.items() if r.progress})


def state_fields(state: OptimizerState, rows: CachedRows) -> list[Field]:
    return [
        Field(
            state_column(each.name),
            state.dtype_of(each, rows.table.dtype),
            () if each.is_per_row else (rows.table.dim,),
        )
        for each in state.rule.states
    ]
