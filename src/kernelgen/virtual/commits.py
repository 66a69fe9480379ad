"""Opens and commits several stores as one.

Every store prepares before any publishes. So if one has published a commit, the others still hold
it as prepared, and opening them together completes it.
"""

import gc
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.stores.base import DurableStore
from kernelgen.stores.connect import connect
from kernelgen.stores.manifest import Manifest, StoreError, StoreInUse
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual.rows.virtual import VirtualRows
from kernelgen.virtual.turns import Turns


def open_tables(tables: Sequence[VirtualTable], turns: Turns) -> list[VirtualRows]:
    """No store changes until all have been locked and checked."""
    with ExitStack() as on_failure:
        stores: dict[str, DurableStore] = {}
        for table in tables:
            if (store := _connect(table)) is not None:
                on_failure.callback(store.close)
                stores[str(table.name)] = store
                if store.committed is not None:
                    store.committed.check(table, store.place)
        published = {store.committed.commit for store in stores.values() if store.committed}
        last = {name: _last_commit(store, published) for name, store in stores.items()}
        _check_peers(last)
        for table in tables:
            if (store := stores.get(str(table.name))) is not None:
                if last[str(table.name)] is not store.committed:
                    store.publish()
                store.open(Manifest.of_empty(table))
        on_failure.pop_all()
    return [VirtualRows(table, stores.get(str(table.name)), turns) for table in tables]


def _connect(table: VirtualTable) -> DurableStore | None:
    try:
        return connect(table)
    except StoreInUse:
        gc.collect()  # a module that was dropped keeps its lock until it is collected
        return connect(table)


def _last_commit(store: DurableStore, published: set[str]) -> Manifest | None:
    is_decided = store.prepared is not None and store.prepared.commit in published
    return store.prepared if is_decided else store.committed


def _check_peers(last: dict[str, Manifest | None]) -> None:
    for name, manifest in last.items():
        for peer in last.keys() & (manifest.peers if manifest else ()):
            if manifest and getattr(last[peer], "commit", None) != manifest.commit:
                raise StoreError(
                    f"tables {name!r} and {peer!r} were last committed together, but {peer!r} no "
                    f"longer holds that commit. To accept this, open {name!r} alone and commit it"
                )


class Committer:
    def __init__(self, tables: Sequence[VirtualRows]) -> None:
        self.tables = [rows for rows in tables if rows.durable is not None]
        self.has_stepped = False
        self._unpublished: list[VirtualRows] = []

    @property
    def has_changes(self) -> bool:
        return any(self.has_stepped or rows.has_changed for rows in self.tables)

    @atomic_no_grad
    def commit(self) -> None:
        self._publish()  # what an earlier failure left, before its prepared state is replaced
        commit = uuid.uuid4().hex[:16]
        for rows in self.tables:
            _prepare(rows, commit, [each.name for each in self.tables if each is not rows])
        self._unpublished = list(self.tables)
        self._publish()
        self.has_stepped = False
        for rows in self.tables:
            rows.has_changed = False

    def _publish(self) -> None:
        """Each store is tried, since one that stays prepared must not be written again."""
        errors = []
        for rows in tuple(self._unpublished):
            try:
                assert rows.durable is not None
                rows.background.call(rows.durable.publish)
                self._unpublished.remove(rows)
            except StoreError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _prepare(rows: VirtualRows, commit: str, peers: list[str]) -> None:
    assert rows.durable is not None
    if rows.is_torn:
        raise StoreError(
            f"table {rows.name!r} cannot commit, since a load or sweep of it failed half way; "
            "reopen it to get the last commit"
        )
    rows.cache.flush()
    manifest = replace(rows.manifest(), commit=commit, peers=peers)
    rows.background.call(rows.durable.prepare, manifest)
