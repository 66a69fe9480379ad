"""The rows of a virtual table, as `bags.virtual_table(name)` gives them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kernelgen.runtime.checks import integer
from kernelgen.stores.background import on_one_thread
from kernelgen.stores.base import DurableStore, NoStore, Store
from kernelgen.stores.manifest import Manifest
from kernelgen.stores.records import (
    HISTORY,
    UPDATED_AT,
    UPDATES,
    WEIGHTS,
    Columns,
    Field,
    RecordLayout,
    exists,
    microseconds,
    state_column,
)
from kernelgen.stores.tensors import distinct, host_ids, pieces, where
from kernelgen.tables.eviction import Eviction
from kernelgen.tables.table import FIRST_ID, LAST_ID
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual.cache import Cache
from kernelgen.virtual.rows import Rows
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.rows.changes import Changes, ChangeStream
from kernelgen.virtual.turns import Turns, exclusive


class VirtualRows(CachedRows):
    table: VirtualTable

    def __init__(self, table: VirtualTable, durable: DurableStore | None, turns: Turns) -> None:
        self.durable = durable
        manifest = Manifest.of_empty(table) if durable is None else durable.current
        super().__init__(table, durable or NoStore(manifest.layout), None, turns)
        if durable is not None:
            self._finish.append(durable.close)
        self.seed = manifest.seed
        self.progress = manifest.progress
        self.has_changed = False
        self._rows_untallied = manifest.rows  # besides those that the kernels created

    def __len__(self) -> int:
        """The number of rows that exist. Waits for the device."""
        return self._rows_untallied + self._tallied("created")

    @exclusive
    def read(self, ids: Tensor | Sequence[int]) -> Rows:
        """The rows of any ids. One that does not exist shows its first weights, and is not made."""
        ids = host_ids(ids)
        ordered, inverse = torch.unique(ids, return_inverse=True)
        return self._rows(ids, self._with_first_weights(ordered)[inverse])

    @exclusive
    def write(
        self,
        ids: Tensor | Sequence[int],
        weights: Tensor | None = None,
        states: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Set the weights, or some states, of distinct ids. Rows are created as needed."""
        self.check_writable()
        columns = {state_column(name): values for name, values in (states or {}).items()}
        self.assign(host_ids(ids), columns if weights is None else columns | {WEIGHTS: weights})

    @exclusive
    def erase(self, ids: Tensor | Sequence[int]) -> int:
        """Delete rows, with their optimizer state. Returns how many of them existed."""
        self.check_writable()
        cache, erased = self.cache, 0
        for chunk in pieces(distinct(host_ids(ids)), cache.chunk_rows):
            count = int(exists(cache.get(chunk)).sum())
            cache.erase(chunk)
            self._rows_untallied -= count
            self.has_changed = True
            erased += count
            slots = cache.slab.find(chunk)
            self._draw_into(slots[slots >= 0])  # those that a pending batch has pinned
        return erased

    def scan(self, bucket: int = 0, buckets: int = 1) -> Iterator[Rows]:
        """The rows of one of `buckets` equal ranges of int64, in order, a few MB at a time."""
        if not 0 <= integer("bucket", bucket) < integer("buckets", buckets) <= 2**64:
            raise ValueError(f"bucket must be from 0 to buckets - 1, got {bucket} of {buckets}")
        first, stop = (FIRST_ID + (int(at) << 64) // int(buckets) for at in (bucket, bucket + 1))
        return iter(partial(self._next_rows, self.chunks(first, stop - 1)), None)

    @exclusive
    def _next_rows(self, chunks: Iterator[tuple[Tensor, Tensor]]) -> Rows | None:
        return next((self._rows(ids, records) for ids, records in chunks), None)

    @exclusive
    def export(self, bucket: int = 0, buckets: int = 1) -> Rows:
        """All that `scan` yields, in one piece."""
        parts = list(self.scan(bucket, buckets)) or [self.read([])]
        ids, weights, states, updates, times = zip(*parts, strict=True)
        joined = {name: torch.cat([each[name] for each in states]) for name in states[0]}
        return Rows(
            torch.cat(ids), torch.cat(weights), joined, torch.cat(updates), torch.cat(times)
        )

    @exclusive
    def evict(self, eviction: Eviction | None = None) -> int:
        """Apply `eviction`, or else the table's own. Returns the number of rows deleted."""
        self.check_writable()
        if (eviction := eviction or self.table.eviction) is None:
            raise ValueError(f"table {self.name!r} has no eviction of its own, so pass one")
        now, before = microseconds(self.clock), len(self)
        kept_ids, kept_times = [], []
        for ids, records in self.chunks():
            failing = _fails(eviction, self.cache.layout.split(records), now)
            self.erase(ids[failing])
            if eviction.max_rows is not None:
                kept_ids.append(ids[~failing])
                kept_times.append(records[~failing, UPDATED_AT])
        if eviction.max_rows is not None and kept_ids:
            newest_first = torch.cat(kept_times).argsort(descending=True, stable=True)
            self.erase(torch.cat(kept_ids)[newest_first[eviction.max_rows :]])
        self.evicted += before - len(self)
        return before - len(self)

    def changes(self, since: str | None = None, until: str | None = None) -> Iterator[Changes]:
        """What takes the rows of one commit to those of another, a few MB at a time.

        Each is an id or a tag. By default they go from an empty table to the current commit.
        """
        return ChangeStream(self, self.durable, self._rows, since, until)

    def check_writable(self) -> None:
        if self.table.read_only:
            raise RuntimeError(f"table {self.name!r} is read-only, since it has read_only=True")

    def admit(self, ids: Tensor) -> Tensor:
        with self._beside_store():
            slots, blank = self.cache.admit(ids)
        self._draw_into(blank)
        return slots

    def trim(self) -> None:
        with self._beside_store():
            super().trim()

    def _beside_store(self) -> AbstractContextManager[None]:
        return nullcontext() if self.durable is None else on_one_thread()

    def check_columns(self, ids: Tensor, columns: Mapping[str, Tensor]) -> None:
        fields = {field.name: field for field in self.cache.layout.fields}
        for name, values in columns.items():
            if name not in fields:
                raise ValueError(f"table {self.name!r} has no {name}; it has {list(fields)[1:]}")
            shape = [len(ids), *fields[name].shape]
            if not isinstance(values, Tensor) or list(values.shape) != shape:
                found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise ValueError(f"{name} of table {self.name!r} must be {shape}, got {found}")
        if len(distinct(ids)) != len(ids):
            raise ValueError(f"the ids to write to table {self.name!r} must be distinct")

    def assign(self, ids: Tensor, columns: Columns) -> None:
        self.check_columns(ids, columns)
        for positions in pieces(ids.argsort(), self.cache.chunk_rows):
            records = self._with_first_weights(ids[positions])
            created = ~exists(records)
            records[created, UPDATED_AT] = microseconds(self.clock)
            views = self.cache.layout.split(records)
            for name, values in columns.items():
                views[name].copy_(values[positions.to(values.device)])
            records[:, UPDATES].clamp_(min=1)
            self.put(ids[positions], records, int(created.sum()))

    def put(self, ids: Tensor, records: Tensor, created: int) -> None:
        self.cache.write(ids, records)
        self._rows_untallied += created
        self.has_changed = True

    def keep_only(self, kept: Tensor) -> None:
        for ids in self.others(kept):
            self.erase(ids)

    def others(self, known: Tensor) -> Iterator[Tensor]:
        """The ids of the rows that are not among `known`."""
        known = known.sort().values
        for ids in self.cache.ids(FIRST_ID, LAST_ID):
            yield ids[torch.searchsorted(known, ids) == torch.searchsorted(known, ids, right=True)]

    def set_seed(self, seed: int) -> None:
        self.seed, slab = seed, self.cache.slab
        self._draw_into(where(slab.occupied & (slab.updates == 0)))
        self.has_changed = True

    def check_states(self, states: Sequence[Field]) -> None:
        held = self.cache.layout.states
        if held is not None and held != tuple(states) and len(self):
            has, wants = (", ".join(map(str, each)) or "no state" for each in (held, states))
            raise ValueError(
                f"the rows of table {self.name!r} have the optimizer layout ({has}), and this "
                f"optimizer needs ({wants}). To change it, write the rows to a new table"
            )

    def set_states(self, states: Sequence[Field]) -> None:
        if self.cache.layout.states != tuple(states):
            self.progress = None
        super().set_states(states)

    def move_to(self, device: torch.device) -> None:
        limits, cache = self.table.tier.limits(device), self.cache
        self.background.call(self._add_host_cache, limits.host)
        cache.limit = limits.slab
        if limits.slab is not None and len(cache.slab) > limits.slab:
            cache.drop()

    def _add_host_cache(self, limit: int | None) -> None:
        store: Store = self.background.store
        if limit != 0 and not isinstance(store, Cache):
            self.background.store = Cache(store, limit)

    def adopt(self, manifest: Manifest) -> None:
        """After `cache.forget()`, once the store holds the rows that `manifest` describes."""
        if manifest.layout != self.cache.layout:
            self.cache.set_layout(manifest.layout)
        self.seed, self.progress, self.has_changed = manifest.seed, manifest.progress, False
        self._rows_untallied = manifest.rows - self._tallied("created")

    def manifest(self) -> Manifest:
        return replace(
            Manifest.of_empty(self.table),
            layout=self.cache.layout,
            seed=self.seed,
            rows=len(self),
            progress=self.progress,
        )

    def _stored_bytes(self) -> int:
        durable = self.durable
        return 0 if durable is None else self.background.call(lambda: durable.stored_bytes)

    def chunks(self, first: int = FIRST_ID, last: int = LAST_ID) -> Iterator[tuple[Tensor, Tensor]]:
        for ids, records in super().chunks(first, last):
            found = exists(records)  # the caller may have erased some since the scan began
            yield (ids, records) if found.all() else (ids[found], records[found])

    def _rows(self, ids: Tensor, records: Tensor, layout: RecordLayout | None = None) -> Rows:
        views = (layout or self.cache.layout).split(records)
        columns = {name: view.clone() for name, view in views.items()}
        history, weights = columns.pop(HISTORY), columns.pop(WEIGHTS)
        states = {name.removeprefix(state_column("")): each for name, each in columns.items()}
        return Rows(
            ids, weights, states, history[:, UPDATES], history[:, UPDATED_AT].double() / 1e6
        )

    def _with_first_weights(self, ids: Tensor) -> Tensor:
        records = self.cache.get(ids)
        absent = where(~exists(records))
        self.cache.layout.split(records)[WEIGHTS][absent] = self._draw(ids[absent]).cpu()
        return records

    def _draw_into(self, slots: Tensor) -> None:
        slab = self.cache.slab
        for part in pieces(slots, 8 * self.cache.chunk_rows):
            slab.columns[WEIGHTS].index_copy_(0, part, self._draw(slab.ids[part]))

    def _draw(self, ids: Tensor) -> Tensor:
        table, slab = self.table, self.cache.slab
        digest = hashlib.sha256(f"{self.seed} {self.name}".encode()).digest()
        seed = int.from_bytes(digest[:8], "little", signed=True)
        low, high = table.init_range or (-1.0, 1.0)
        center, scale, uniform = (low + high) / 2, (high - low) / 2, table.init_range is not None
        rows: Tensor = slab.kernels.draw(
            ids.to(slab.device), table.dim, seed, center, scale, uniform
        )
        return rows.to(table.dtype)


def _fails(eviction: Eviction, rows: Columns, now: int) -> Tensor:
    """Whether each row fails a limit of its own. Times are in microseconds."""
    history = rows[HISTORY]
    failing = torch.zeros_like(history[:, UPDATES], dtype=torch.bool)
    if eviction.max_age is not None:
        failing |= (now - history[:, UPDATED_AT]).double() > eviction.max_age * 1e6
    if eviction.min_updates is not None:
        failing |= history[:, UPDATES] < eviction.min_updates
    if eviction.min_norm is not None:
        failing |= rows[WEIGHTS].double().norm(dim=1) < eviction.min_norm
    return failing
