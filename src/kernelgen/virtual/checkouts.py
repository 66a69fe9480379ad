"""Takes a module's tables to another commit, all or none: writers roll back, and readers move."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from kernelgen.stores.manifest import Manifest
from kernelgen.virtual import history
from kernelgen.virtual.commits import Committer, store_of, stores_of
from kernelgen.virtual.owed import Change, Task
from kernelgen.virtual.rows import trained_by
from kernelgen.virtual.rows.virtual import VirtualRows

Wanted = Mapping[str, str | None]  # an id or a tag by table. None is the last commit


class Checkouts:
    """`on_torn` is called if readers are left at different commits."""

    def __init__(
        self,
        readers: Sequence[VirtualRows],
        committer: Committer,
        has_optimizer: bool,
        on_torn: Callable[[], None],
    ) -> None:
        self._readers, self._committer = readers, committer
        self._has_optimizer, self._on_torn = has_optimizer, on_torn

    def check(self, wanted: Wanted) -> None:
        """Raise what a checkout would, as far as is known beforehand."""
        self.choose_for_writers(wanted)
        self._follow(wanted, self._check_readers)

    def rollback(self, chosen: Mapping[str, Manifest], finish: Change) -> Task:
        """It is owed once it has begun. It lasts once the committer has recorded it."""
        committer = self._committer
        changes: list[Change] = [partial(self._go_to, r, chosen[r.name]) for r in committer.tables]
        changes += [partial(setattr, committer, "has_stepped", False), finish]
        return Task(committer, lambda first: zip(changes[first:], count(first + 1)), 0)

    def move_readers(self, wanted: Wanted) -> None:
        self._follow(wanted, self._move)

    def choose_for_writers(self, wanted: Wanted) -> dict[str, Manifest]:
        """Empty if they are there already."""
        committer, stores = self._committer, stores_of(self._committer.tables)
        if not (own := {name: wanted[name] for name in stores.stores if name in wanted}):
            return {}
        committer.finish()
        chosen = history.choose(stores.histories(), own, is_live=False)
        is_there = all(stores.stores[name].current.id == each.id for name, each in chosen.items())
        if is_there and not committer.has_changes and not committer.is_lost:
            return {}
        stores.verify(chosen)
        for rows in committer.tables:
            self._check_fit(rows, chosen[rows.name])
        return chosen

    def _follow(self, wanted: Wanted, use: Callable[[Mapping[str, Manifest]], None]) -> None:
        stores = stores_of([rows for rows in self._readers if rows.name in wanted])
        stores.refresh()
        stores.follow({name: wanted[name] for name in stores.stores}, use)

    def _move(self, chosen: Mapping[str, Manifest]) -> None:
        self._check_readers(chosen)
        moved = []
        try:
            for rows in self._readers:
                earlier = store_of(rows).current
                if rows.name in chosen and chosen[rows.name].commit != earlier.commit:
                    self._go_to(rows, chosen[rows.name])
                    moved.append((rows, earlier))
        except BaseException:
            try:
                for rows, earlier in moved:
                    self._go_to(rows, earlier)
            except BaseException:
                self._on_torn()
            raise

    def _check_readers(self, chosen: Mapping[str, Manifest]) -> None:
        for rows in self._readers:
            if rows.name in chosen:
                self._check_fit(rows, chosen[rows.name])

    def _check_fit(self, rows: VirtualRows, manifest: Manifest) -> None:
        place = f"commit {manifest.id} of {store_of(rows).place}"
        manifest.check(replace(rows.table, seed=None), place)
        if not (self._has_optimizer and manifest.rows and manifest.layout.states is not None):
            return
        if manifest.layout != rows.cache.layout:
            raise ValueError(f"{place} has another optimizer layout than the attached optimizer")
        if rows.rule is not None:
            trained_by.check(rows.rule, manifest, manifest.layout.blank(0), f"the rows of {place}")

    def _go_to(self, rows: VirtualRows, manifest: Manifest) -> None:
        store = store_of(rows)
        rows.cache.forget()
        rows.background.call(store.checkout, manifest.commit)
        manifest = store.current
        if self._has_optimizer and manifest.layout != rows.cache.layout:
            manifest = replace(manifest, layout=rows.cache.layout, progress=None)
        rows.adopt(manifest)
