"""The rows of a virtual table, as `bags.virtual_table(name)` gives them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from kernelgen.genscript.rules.model import Optimizer
from kernelgen.runtime.checks import integer
from kernelgen.runtime.interrupts import finishing
from kernelgen.stores.base import DurableStore, NoStore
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
from kernelgen.stores.tensors import distinct, host_ids, is_among, pieces, where
from kernelgen.tables.eviction import Eviction
from kernelgen.tables.first_weights import Distribution, FirstWeights
from kernelgen.tables.optimizer_state import Progress
from kernelgen.tables.placeholder import VirtualParameter
from kernelgen.tables.table import FIRST_ID, LAST_ID
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.virtual import sightings
from kernelgen.virtual.host_cache import HostCache
from kernelgen.virtual.owed import Change, Steps, Task, no_change
from kernelgen.virtual.rows import Rows, trained_by
from kernelgen.virtual.rows.cached import CachedRows
from kernelgen.virtual.rows.changes import Changes, ChangeStream
from kernelgen.virtual.rows.downtime import Downtime
from kernelgen.virtual.rows.victims import Place, Victims
from kernelgen.virtual.turns import Turns, exclusive

_MOST_CHUNKS_AT_ONCE = 16  # a larger write is a task, so that its records are never all in memory


class VirtualRows(CachedRows):
    """An operation first reads and checks, which may fail, and then changes memory, which cannot.

    One that is too large for that is made of tasks: see owed.py.
    """

    table: VirtualTable
    progress: Progress | None
    downtime: Downtime

    def __init__(self, table: VirtualTable, durable: DurableStore | None, turns: Turns) -> None:
        self.durable = durable
        manifest = Manifest.of_empty(table) if durable is None else durable.current
        super().__init__(table, durable or NoStore(manifest.layout), turns)
        if durable is not None:
            self._finish.append(durable.close)
            self.cache.member.behind = self.background
        member = self.cache.member
        member.admit_after, member.reads_zeros = table.admit_after, table.unknown_ids == "zeros"
        self.rule: Optimizer | None = None  # that of the optimizer which is attached
        self.take_description(manifest)
        self.has_changed = self.is_on_meta = False
        self._rows_untallied = manifest.rows  # besides those that the kernels created
        self._evicted_untold = 0  # by calls of `evict` that raised
        if table.eviction and table.eviction.max_age is not None and not table.read_only:
            stored = map(self.background.get, self.background.ids(FIRST_ID, LAST_ID))
            self.downtime = self.downtime.dated(each[:, UPDATED_AT] for each in stored)

    def __len__(self) -> int:
        """The number of rows that exist. Waits for the device."""
        self.finish_owed()
        return self._rows_untallied + self._cache.tally("created")

    def finish_owed(self) -> None:
        """Finish what a failed call left of its change to the module's tables, or raise."""
        if self.turns.owed:
            exclusive(lambda rows: rows.turns.owed.finish())(self)

    @property
    def first_weights(self) -> FirstWeights:
        """It changes only in `set_seed`."""
        return FirstWeights.drawn_from(self.name, self.seed, self.distribution)

    @exclusive
    def read(self, ids: Tensor | Sequence[int]) -> Rows:
        """The rows of any ids. One that does not exist reads as in a lookup, and is not made."""
        ids = host_ids(ids)
        self.finish_owed()
        ordered, inverse = torch.unique(ids, return_inverse=True)
        records = self._with_first_weights(ordered)
        if self.table.unknown_ids == "zeros":
            records[~exists(records)] = 0
        return self.as_rows(ids, records[inverse])

    @exclusive
    def write(
        self,
        ids: Tensor | Sequence[int],
        weights: Tensor | None = None,
        states: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Set the weights, or some states, of distinct ids. Rows are created as needed."""
        ids = host_ids(ids)
        columns = {state_column(name): values for name, values in (states or {}).items()}
        columns |= {} if weights is None else {WEIGHTS: weights}
        self.finish_owed()
        self.check_writable(len(ids))
        self.check_columns(ids, columns)
        self.turns.was_loaded_last = False
        if len(ids) > _MOST_CHUNKS_AT_ONCE * self.cache.chunk_rows:
            self.turns.owed.perform([self.assigning(ids, columns)], self.note_change)
        elif len(ids):
            finishing(self._assignment(*ids.sort(), columns, microseconds(self.clock)))

    @exclusive
    def erase(self, ids: Tensor | Sequence[int]) -> int:
        """Delete rows, with their optimizer state. Returns how many of them existed."""
        ids = distinct(host_ids(ids))
        self.finish_owed()
        self.check_writable()
        chunks = pieces(ids, self.cache.chunk_rows)
        found = torch.cat([ids[:0], *(each[exists(self.cache.get(each))] for each in chunks)])
        self.turns.was_loaded_last = False
        finishing(self._erasing(found))
        return len(found)

    def scan(self, bucket: int = 0, buckets: int = 1) -> Iterator[Rows]:
        """The rows of one of `buckets` equal ranges of int64, in order, a few MB at a time."""
        if not 0 <= integer("bucket", bucket) < integer("buckets", buckets) <= 2**64:
            raise ValueError(f"bucket must be from 0 to buckets - 1, got {bucket} of {buckets}")
        first, stop = (FIRST_ID + (int(at) << 64) // int(buckets) for at in (bucket, bucket + 1))
        return _Scan(self, first, stop - 1)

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
        """Apply `eviction`, or else the table's own. Returns the number of rows deleted.

        That includes the rows of any call that raised since the last one that returned.
        """
        if (eviction := self.table.eviction if eviction is None else eviction) is None:
            raise ValueError(f"table {self.name!r} has no eviction of its own, so pass one")
        if not isinstance(eviction, Eviction):
            raise TypeError(f"eviction must be an Eviction, got {type(eviction).__name__}")
        self.finish_owed()
        self.check_writable()
        victims = self._victims(eviction, microseconds(self.clock))
        task = Task(self, partial(self._evicting, lambda: victims, True), Place())
        self.turns.was_loaded_last = False
        self.turns.owed.perform([task])
        count, self._evicted_untold = self._evicted_untold, 0
        return count

    @exclusive
    def initialise(self, change: Callable[[Distribution], Distribution], call: str) -> None:
        """Change what first weights are drawn from, as `call` on the table's parameter asks."""
        wanted = change(self.distribution)
        if not all(map(math.isfinite, wanted)):
            raise ValueError(f"{call} would give table {self.name!r} weights that are not finite")
        if len(self) or self.table.read_only:
            counts = self.statistics()
            if wanted == self.distribution and not (
                self.has_changed or counts.hits or counts.misses
            ):
                return  # a program that resumes runs its initialisation again
            raise RuntimeError(
                f"{call} cannot change virtual table {self.name!r}, which "
                f"{'is read-only' if self.table.read_only else 'has rows'}. Initialise it only "
                f"while len(bags.virtual_table({self.name!r})) is 0, or use write() there"
            )
        if wanted != self.distribution:
            self.set_first_weights(self.seed, wanted)

    def changes(self, since: str | None = None, until: str | None = None) -> Iterator[Changes]:
        """What takes the rows of one commit to those of another, a few MB at a time.

        Each is an id or a tag. By default they go from an empty table to the current commit.
        """
        return ChangeStream(self, self.durable, self.as_rows, since, until)

    def follow(self, parameter: Tensor) -> None:
        """After the module has placed its tables."""
        self.is_on_meta = parameter.is_meta
        if isinstance(parameter, nn.Parameter):  # torch.func swaps in plain tensors
            VirtualParameter.bind(parameter, self)

    def check_writable(self, new_rows: int = 0) -> None:
        if self.table.read_only:
            raise RuntimeError(f"table {self.name!r} is read-only, since it has read_only=True")
        if new_rows and self.is_on_meta:
            raise RuntimeError("tables on the meta device take no rows; call to_empty() first")
        self.cache  # noqa: B018 (it raises if the table is closed)

    def check_columns(self, ids: Tensor, columns: Mapping[str, Tensor]) -> None:
        fields = {field.name: field for field in self.cache.layout.fields}
        for name, values in columns.items():
            if name not in fields:
                raise ValueError(f"table {self.name!r} has no {name}; it has {list(fields)[1:]}")
            shape = [len(ids), *fields[name].shape]
            if not isinstance(values, Tensor) or list(values.shape) != shape:
                found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise ValueError(
                    f"{name} of table {self.name!r} must be a tensor of shape {shape}, got {found}"
                )
            if values.is_meta or values.is_quantized or values.layout != torch.strided:
                raise ValueError(f"{name} of table {self.name!r} must be a dense tensor of values")
        if len(distinct(ids)) != len(ids):
            raise ValueError(f"the ids to write to table {self.name!r} must be distinct")

    def note_change(self) -> None:
        self.has_changed = True

    # Tasks. Their changes are made one at a time, each before the next is worked out.

    def assigning(self, ids: Tensor, columns: Columns) -> Task:
        """Sets some columns of these rows, which `check_columns` has passed."""
        (ids, order), columns, now = ids.sort(), dict(columns), microseconds(self.clock)

        def steps(first: int) -> Steps:
            size = self.cache.chunk_rows
            for start in range(first, len(ids), size):
                part = slice(start, start + size)
                yield self._assignment(ids[part], order[part], columns, now), start + size

        def copy_inputs() -> None:
            columns.update({name: values.clone() for name, values in columns.items()})

        return Task(self, steps, 0, copy_inputs)

    def erasing_others(self, kept: Tensor) -> Task:
        return self._for_others(kept, self._erasing)

    def zeroing_other_states(self, kept: Tensor) -> Task:
        def zeroing(ids: Tensor) -> Change:
            records, layout = self.cache.get(ids), self.cache.layout
            records[:, replace(layout, states=None).words :] = 0
            return self.writing(ids, records, ~exists(records))

        return self._for_others(kept, zeroing)

    def eviction_task(self, eviction: Eviction) -> Task:
        """It reads nothing until it runs."""
        victims = cache(partial(self._victims, eviction, microseconds(self.clock)))
        return Task(self, partial(self._evicting, victims, False), Place())

    def writing(self, ids: Tensor, records: Tensor, is_new: Tensor) -> Change:
        """Waits until the store has room for the change."""
        self.background.wait_for_room()
        created = int(is_new.sum())
        count, parts = self._rows_untallied + created, [(ids, records)]
        if 0 < created < len(ids):  # memory may refuse more rows, so those go first
            parts = [(ids[which], records[which]) for which in (is_new, ~is_new)]

        def write() -> None:
            for part in parts:
                self.cache.write(*part)
            self._rows_untallied, self.has_changed = count, True

        return write

    def _assignment(self, ids: Tensor, positions: Tensor, columns: Columns, now: int) -> Change:
        records = self._with_first_weights(ids)
        is_new = ~exists(records)
        records[is_new, UPDATED_AT] = now
        views = self.cache.layout.split(records)
        for name, values in columns.items():
            views[name].copy_(values[positions.to(values.device)])
        records[:, UPDATES].clamp_(min=1)
        return self.writing(ids, records, is_new)

    def _erasing(self, ids: Tensor) -> Change:
        """Of rows that exist. Waits until the store has room for the change."""
        if not len(ids):
            return no_change
        self.background.wait_for_room()
        cache, count = self.cache, self._rows_untallied - len(ids)

        def erase() -> None:
            for chunk in pieces(ids, cache.chunk_rows):
                cache.erase(chunk)
            self._rows_untallied, self.has_changed = count, True

        return erase

    def _for_others(self, known: Tensor, changing: Callable[[Tensor], Change]) -> Task:
        known = known.sort().values

        def steps(first: int) -> Steps:
            for ids in self.cache.ids(first, LAST_ID) if first <= LAST_ID else ():
                if len(others := ids[~is_among(ids, known)]):
                    yield changing(others), int(ids[-1]) + 1

        return Task(self, steps, FIRST_ID)

    def _victims(self, eviction: Eviction, now: int) -> Victims:
        oldest = FIRST_ID
        if eviction.max_age is not None and math.isfinite(eviction.max_age):
            self.downtime = self.downtime.dated(each[:, UPDATED_AT] for _, each in self.chunks())
            oldest = max(oldest, self.downtime.time_of_age(round(eviction.max_age * 1e6), now))
        return Victims(eviction, self.chunks, self.cache.layout, len(self), oldest)

    def _evicting(self, victims: Callable[[], Victims], is_asked: bool, place: Place) -> Steps:
        def evict(erase: Change, counts: tuple[int, int]) -> None:
            erase()
            self.evicted, self._evicted_untold = counts

        for ids, following in victims().batches(place):
            counts = self.evicted + len(ids), self._evicted_untold + is_asked * len(ids)
            yield partial(evict, self._erasing(ids), counts), following

    # What describes the rows

    def set_first_weights(self, seed: int, distribution: Distribution) -> None:
        def change() -> None:
            self.distribution = distribution
            self.set_seed(seed)

        finishing(change)

    def set_seed(self, seed: int) -> None:
        self.seed = seed
        self.cache.set_first_weights(self.first_weights)
        self.has_changed = True

    def set_sightings(self, counts: bytes) -> None:
        """They keep the size that they were counted in. With none, the table starts anew."""
        if self.table.admit_after > 1 and not self.table.read_only:
            self.cache.set_sightings(counts or bytes(self.table.admission_bytes // 8 * 8))

    def check_states(self, states: Sequence[Field]) -> None:
        self.finish_owed()  # a restore may yet change the layout
        held = self.cache.layout.states
        if held is not None and held != tuple(states) and len(self):
            has, wants = (", ".join(map(str, each)) or "no state" for each in (held, states))
            raise ValueError(
                f"the rows of table {self.name!r} have the optimizer layout ({has}), and this "
                f"optimizer needs ({wants}). To change it, write the rows to a new table"
            )

    def check_rule(self, rule: Optimizer) -> None:
        """After `check_states`: raise unless the states also mean to `rule` what they did."""
        if self.cache.layout.states and len(self) and not self.table.read_only:
            manifest, sample = self.manifest(), self.cache.layout.blank(0)
            if not trained_by.is_known(manifest):
                _, sample = next(self.chunks())
            trained_by.check(rule, manifest, sample, f"the rows of table {self.name!r}")

    def set_states(self, states: Sequence[Field]) -> None:
        is_other = self.cache.layout.states != tuple(states)
        super().set_states(states)
        if is_other:
            self.progress = None

    def move_to(self, device: torch.device) -> None:
        """Its rows have left the cache. A host cache, once it has one, stays."""
        super().move_to(device)
        member, limits = self._cache.member, self.table.tier.limits(device)
        member.limit = limits.slab
        member.is_limit_given = self.table.cache_rows is not None
        if member.behind is self.background and limits.host != 0:
            member.behind = HostCache(self.background, limits.host)

    def adopt(self, manifest: Manifest) -> None:
        """After `cache.forget()`, once the store holds the rows that `manifest` describes."""
        if manifest.layout != self.cache.layout:
            self.cache.set_layout(manifest.layout)
        self.turns.owed.cancel(self)
        self.take_description(manifest)
        self.has_changed = False
        self._rows_untallied = manifest.rows - self._cache.tally("created")

    def take_description(self, manifest: Manifest) -> None:
        """All that `manifest` gives, but for the rows' layout and number."""
        self.seed, self.progress = manifest.seed, manifest.progress
        self._trained_by = manifest.trained_by
        own = manifest.distribution
        self.distribution = Distribution(*own) if own else Distribution.of(self.table.init_range)
        self.cache.set_first_weights(self.first_weights)
        self.set_sightings(sightings.decompress(manifest.sightings))
        self.downtime = Downtime()
        if manifest.rows:
            earlier = Downtime(manifest.downtime, manifest.undated_downtime)
            self.downtime = earlier.resumed(manifest.saved_at, microseconds(self.clock))

    def manifest(self) -> Manifest:
        self.finish_owed()
        rule = None if self.table.read_only else self.rule
        is_declared = self.distribution == Distribution.of(self.table.init_range)
        return replace(
            Manifest.of_empty(self.table),
            layout=self.cache.layout,
            seed=self.seed,
            rows=len(self),
            progress=self.progress,
            trained_by=self._trained_by if rule is None else trained_by.describe(rule),
            distribution=None if is_declared else list(self.distribution),
            saved_at=microseconds(self.clock),
            downtime=list(map(list, self.downtime.spans)),
            undated_downtime=self.downtime.first_end,
            sightings=sightings.compress(self.cache.sightings),
        )

    def _stored_bytes(self) -> int:
        durable = self.durable
        return 0 if durable is None else self.background.call(lambda: durable.stored_bytes)

    def chunks(self, first: int = FIRST_ID, last: int = LAST_ID) -> Iterator[tuple[Tensor, Tensor]]:
        """None of them is empty."""
        self.finish_owed()
        for ids, records in super().chunks(first, last) if first <= last else ():
            found = exists(records)  # the caller may have erased some since the scan began
            if found.any():
                yield (ids, records) if found.all() else (ids[found], records[found])

    def as_rows(self, ids: Tensor, records: Tensor, layout: RecordLayout | None = None) -> Rows:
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
        drawn = self.cache.draw(ids[absent]).to(self.table.dtype)
        self.cache.layout.split(records)[WEIGHTS][absent] = drawn.cpu()
        return records


class _Scan(Iterator[Rows]):
    """After an error it goes on where it was. A generator would end, as if there were no more."""

    def __init__(self, rows: VirtualRows, first: int, last: int) -> None:
        self.turns, self._table, self._first, self._last = rows.turns, rows, first, last
        self._chunks: Iterator[tuple[Tensor, Tensor]] | None = None

    def __next__(self) -> Rows:
        if (rows := self._next_rows()) is None:
            raise StopIteration
        return rows

    @exclusive
    def _next_rows(self) -> Rows | None:
        self._table.finish_owed()
        chunks, self._chunks = self._chunks or self._table.chunks(self._first, self._last), None
        rows = next((self._table.as_rows(*chunk) for chunk in chunks), None)
        self._first, self._chunks = self._first if rows is None else int(rows.ids[-1]) + 1, chunks
        return rows
