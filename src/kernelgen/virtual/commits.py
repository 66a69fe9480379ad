"""Opens, commits and rolls back several stores as one.

Every store prepares before any publishes. So if one has published a commit, the others still hold
it as prepared, and opening them together completes it. Every store publishes before any drops an
old commit, so readers always find one that all of them hold.
"""

import gc
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.stores.base import DurableStore
from kernelgen.stores.connect import connect
from kernelgen.stores.manifest import (
    Manifest,
    StoreError,
    StoreInUse,
    UnknownCommit,
    advice_on_damage,
)
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual import exits, history
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.turns import Turns

_MOST_TRIES = 100  # to catch up with a writer


class Stores:
    """Stores by table name. `call(table, function, *arguments)` runs on that store's thread."""

    def __init__(self, stores: Mapping[str, DurableStore], call: Callable[..., Any]) -> None:
        self.stores, self._call = stores, call

    def histories(self) -> dict[str, list[Manifest]]:
        return {name: list(store.history) for name, store in self.stores.items()}

    def refresh(self) -> None:
        for name, store in self.stores.items():
            self._call(name, store.refresh)

    def verify(self, chosen: Mapping[str, Manifest]) -> None:
        for table, manifest in chosen.items():
            try:
                self._verify(table, manifest)
            except UnknownCommit:
                raise
            except StoreError as error:
                whole = [each for each in self.stores[table].history if self._opens(table, each)]
                raise type(error)(f"{error}{advice_on_damage(whole)}") from error

    def follow(self, wanted: Mapping[str, str | None], use: Callable[..., None]) -> None:
        """Give `use` the commits for readers, which a writer may drop at any moment."""
        for tries in range(1, _MOST_TRIES + 1):
            seen = self.histories()
            try:
                chosen = history.choose(seen, wanted, is_live=True)
                self.verify(chosen)
                return use(chosen)
            except StoreError:
                self.refresh()
                if self.histories() == seen or tries == _MOST_TRIES:
                    raise

    def _verify(self, table: str, manifest: Manifest) -> None:
        if manifest is not (store := self.stores[table]).prepared:  # `publish` verifies that
            self._call(table, store.verify, manifest.commit)

    def _opens(self, table: str, manifest: Manifest) -> bool:
        try:
            for name in self.stores.keys() & {table, *manifest.peers}:
                self._verify(name, manifest)
        except StoreError:
            return False
        return True


def open_tables(tables: Sequence[VirtualTable], turns: Turns) -> list[VirtualRows]:
    """No store changes until all have been locked and checked."""
    named = {str(table.name): table for table in tables}
    exits.finish_dropped()
    with ExitStack() as on_failure:
        stores: dict[str, DurableStore] = {}
        for name, table in named.items():
            if (store := _connect(table)) is not None:
                on_failure.callback(store.close)
                stores[name] = store
                if store.history:
                    store.history[-1].check(table, store.place)
        readers = {name: store for name, store in stores.items() if named[name].read_only}
        writers = {name: store for name, store in stores.items() if name not in readers}

        def open_at(chosen: Mapping[str, Manifest]) -> None:
            for name, manifest in chosen.items():
                manifest.check(named[name], stores[name].place)
                stores[name].open(Manifest.of_empty(named[name]), manifest.commit)

        wanted = {name: named[name].commit for name in readers}
        Stores(readers, _call_here).follow(wanted, open_at)
        open_at(_settle(writers, named))
        for name, store in writers.items():
            if not store.history:
                store.open(Manifest.of_empty(named[name]))
        on_failure.pop_all()
    return [VirtualRows(table, stores.get(name), turns) for name, table in named.items()]


def _connect(table: VirtualTable) -> DurableStore | None:
    try:
        return connect(table)
    except StoreInUse:
        gc.collect()  # a module that was dropped keeps its lock until it has been freed
        exits.finish_dropped()
        gc.collect()
        return connect(table)


def _settle(
    writers: Mapping[str, DurableStore], tables: Mapping[str, VirtualTable]
) -> dict[str, Manifest]:
    """Choose the commits to open, and complete one that only some stores had published."""
    stores = Stores(writers, _call_here)
    histories = stores.histories()
    published = {each.commit for kept in histories.values() for each in kept}
    behind = []
    for name, store in writers.items():
        if store.prepared is not None and store.prepared.commit in published:
            histories[name].append(store.prepared)
            behind.append(store)
    wanted = {name: tables[name].commit for name in writers}
    chosen = history.choose(histories, wanted, is_live=False)
    for name, manifest in chosen.items():
        manifest.check(tables[name], writers[name].place)
    stores.verify(chosen)
    for store in behind:
        store.publish()
    for name, store in writers.items():
        if store.prepared is not None:
            exits.give_up(store.prepared.commit, name)
    return chosen


def _publish_dropped(
    tables: Sequence[VirtualTable], commit: str, held: Iterable[VirtualRows]
) -> None:
    """`held` has those of the tables whose rows the program kept without their module."""
    if any(table.path is not None and not Path(table.path).exists() for table in tables):
        return  # the program has removed it
    exits.refuse_after_crash([str(table.name) for table in tables])
    for rows in tuple(held):
        rows.close()
    with ExitStack() as opened:
        stores = []
        for table in tables:
            store = connect(table)
            assert store is not None
            stores.append(opened.enter_context(closing(store)))
            if store.prepared is None or store.prepared.commit != commit:
                raise StoreError(f"another writer has opened {store.place}")
        for store in stores:
            store.publish()
        for table, store in zip(tables, stores, strict=True):
            _drop_expired(store, table.keep_commits, replaces_checkpoint=False)


def _drop_expired(store: DurableStore, keep: int, replaces_checkpoint: bool) -> None:
    if gone := history.expired(store.history, keep, replaces_checkpoint):
        store.drop(gone - {store.history[-1].commit})


def _call_here(table: str, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


def store_of(rows: VirtualRows) -> DurableStore:
    assert rows.durable is not None
    return rows.durable


def stores_of(tables: Sequence[VirtualRows]) -> Stores:
    threads = {rows.name: rows.background for rows in tables}
    stores = {rows.name: store_of(rows) for rows in tables}
    return Stores(stores, lambda table, *call: threads[table].call(*call))


class Committer:
    """Commits those of a module's tables that write to a store. Nothing may be owed to them."""

    def __init__(self, tables: Sequence[VirtualRows]) -> None:
        self.tables = [r for r in tables if r.durable is not None and not r.table.read_only]
        self.has_stepped = False
        self._unpublished: list[VirtualRows] = []
        self._has_committed_changes = False

    @property
    def has_changes(self) -> bool:
        """Whether reopening might give other rows than these."""
        return self._is_changed or bool(self._unpublished or self._rolled_back())

    @property
    def is_lost(self) -> bool:
        """Whether no commit can succeed, however often it is tried."""
        return any(store_of(r).is_lost for r in self.tables)

    @property
    def _is_changed(self) -> bool:
        return any(self.has_stepped or rows.has_changed for rows in self.tables)

    @atomic_no_grad
    def commit(self, tag: str | None = None, in_checkpoint: bool = False) -> str:
        is_retry = bool(self._unpublished) and not self._is_changed
        self.finish()
        if (
            is_retry
            and (found := self.current_id())
            and store_of(self.tables[0]).current.tag == tag
        ):
            return found
        commit = self._prepare_changes(tag, in_checkpoint)
        self.finish()
        return commit

    def prepare_for_exit(self) -> None:
        """The last call. What it prepares holds neither the rows nor the locks."""
        self.finish()
        commit = self._prepare_changes(None, in_checkpoint=False)
        tables = [replace(rows.table, clock=time.time) for rows in self.tables]
        exits.publish_at_exit(
            commit, partial(_publish_dropped, tables, commit, WeakSet(self.tables))
        )

    @atomic_no_grad
    def commit_for_checkpoint(self) -> None:
        """Afterwards the current commit has these rows, and outlasts plain commits."""
        self.finish()
        if self.has_changes or self.current_id() is None:
            self.commit(in_checkpoint=True)
        elif not all(store_of(rows).current.in_checkpoint for rows in self.tables):
            self._repeat(self.tables, in_checkpoint=True)

    def record_rollback(self) -> None:
        """Make the commit that the tables have gone back to the one that reopening gives."""
        for commit in {store_of(rows).current.id for rows in self._rolled_back()}:
            self._repeat([rows for rows in self.tables if store_of(rows).current.id == commit])

    def finish(self) -> None:
        """Publish what is prepared. Each store is tried, since one that fails may refuse writes."""
        errors = []
        if not self._unpublished:
            return
        for rows in tuple(self._unpublished):
            try:
                rows.background.call(store_of(rows).publish)
                self._unpublished.remove(rows)
            except StoreError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        for rows in self.tables:
            store, keep = store_of(rows), rows.table.keep_commits
            # Some tools take a state dict only to load into it, and the one to load must stay.
            replaces_checkpoint = store.current.in_checkpoint and self._has_committed_changes
            with suppress(StoreError):  # the commit stands, and the next one tries this again
                rows.background.call(_drop_expired, store, keep, replaces_checkpoint)

    def current_id(self) -> str | None:
        return shared_id(self.tables)

    def _rolled_back(self) -> list[VirtualRows]:
        return [r for r in self.tables if store_of(r).current.id != store_of(r).history[-1].id]

    def _prepare_changes(self, tag: str | None, in_checkpoint: bool) -> str:
        times = (each.time for rows in self.tables for each in store_of(rows).history)
        now = max(time.time(), max(times) + 1e-6)  # they sort by it, and a clock can be set back
        manifests = []
        for rows in self.tables:
            rows.cache.flush()
            manifests.append(
                replace(rows.manifest(), tag=tag, time=now, in_checkpoint=in_checkpoint)
            )
        commit = self._prepare(self.tables, manifests)
        self._has_committed_changes |= self._is_changed
        self.has_stepped = False
        for rows in self.tables:
            rows.has_changed = False
        return commit

    def _repeat(self, tables: Sequence[VirtualRows], in_checkpoint: bool = False) -> None:
        manifests = [
            replace(each, repeats=each.id, in_checkpoint=in_checkpoint or each.in_checkpoint)
            for each in (store_of(rows).current for rows in tables)
        ]
        self._prepare(tables, manifests)
        self.finish()

    def _prepare(self, tables: Sequence[VirtualRows], manifests: Sequence[Manifest]) -> str:
        commit = uuid.uuid4().hex[:16]
        for rows, manifest in zip(tables, manifests, strict=True):
            peers = [each.name for each in tables if each is not rows]
            manifest = replace(manifest, commit=commit, peers=peers, contents={})
            rows.background.call(store_of(rows).prepare, manifest)
        self._unpublished = list(tables)
        return commit


def shared_id(tables: Sequence[VirtualRows]) -> str | None:
    """That of the commit that all these tables are at, if there is one."""
    found = {store_of(rows).current.id for rows in tables}
    return (found.pop() or None) if len(found) == 1 else None
