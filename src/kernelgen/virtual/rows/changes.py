"""The rows that differ between two commits of a table."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelgen.stores.base import CommitView, DurableStore
from kernelgen.stores.manifest import Manifest
from kernelgen.stores.records import RecordLayout, exists
from kernelgen.tables.table import FIRST_ID, LAST_ID
from kernelgen.tables.virtual_table import commit_name
from kernelgen.virtual import history
from kernelgen.virtual.rows import Rows
from kernelgen.virtual.rows.cached import CachedRows

MakeRows = Callable[[Tensor, Tensor, RecordLayout], Rows]


class Changes(NamedTuple):
    written: Rows  # those that are new or differ, as they are in the later commit
    deleted: Tensor  # ids


class _Side(NamedTuple):
    manifest: Manifest
    view: CommitView


class ChangeStream(Iterator[Changes]):
    """Both commits are opened at once, so that a wrong name is an error where it was given."""

    def __init__(
        self,
        rows: CachedRows,
        store: DurableStore | None,
        make_rows: MakeRows,
        since: str | None,
        until: str | None,
    ) -> None:
        if store is None:
            raise RuntimeError(f"table {rows.name!r} has no commits to compare: give it a path")
        self._rows, self._make_rows = rows, make_rows
        self._has_failed = False
        self._sides: list[_Side] = []  # `until`, then `since`
        self._ids: Iterator[Tensor] = iter(())
        self._call(self._open, store, commit_name("since", since), commit_name("until", until))

    def __next__(self) -> Changes:
        if self._has_failed:  # going on would leave out a chunk
            raise RuntimeError("reading these changes has failed; call changes() again")
        self._has_failed = True
        changes = self._next()
        self._has_failed = False
        if changes is None:
            raise StopIteration
        return changes

    def _next(self) -> Changes | None:
        while (chunk := self._call(self._read)) is not None:
            ids, new, old = chunk
            written = exists(new) & _differ(new, old)
            deleted = ids[exists(old) & ~exists(new)]
            if len(deleted) or written.any():
                layout = self._sides[0].manifest.layout
                return Changes(self._make_rows(ids[written], new[written], layout), deleted)
        return None

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._rows.turns.lock:
            self._rows.cache  # noqa: B018  it raises if the table is closed
            return self._rows.background.call(function, *arguments)

    def _open(self, store: DurableStore, since: str | None, until: str | None) -> None:
        if getattr(self._rows.table, "read_only", False):
            store.refresh()
        table = self._rows.name
        names = [each for each in (until or store.current.id, since) if each]
        commits = [history.named({table: store.history}, table, name) for name in names]
        if not (until or store.current.id):  # there has been no commit
            return
        self._sides = [_Side(each, store.view(each.commit)) for each in commits]
        if since is None:
            self._ids = self._sides[0].view.ids(FIRST_ID, LAST_ID)
        else:
            self._ids = store.changed_ids(commits[1].commit, commits[0].commit)

    def _read(self) -> tuple[Tensor, Tensor, Tensor] | None:
        if self._sides and (ids := next(self._ids, None)) is not None:
            new, *old = (view.get(ids, manifest.layout) for manifest, view in self._sides)
            return ids, new, old[0] if old else torch.zeros_like(new)
        while self._sides:
            self._sides.pop().view.close()
        return None


def _differ(new: Tensor, old: Tensor) -> Tensor:
    """A record from before the table had an optimizer is shorter, and its states are zeros."""
    words = min(new.shape[1], old.shape[1])
    is_same = (new[:, :words] == old[:, :words]).all(1)
    return ~is_same | new[:, words:].any(1) | old[:, words:].any(1)
