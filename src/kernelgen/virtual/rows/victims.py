"""Finds the rows that an `Eviction` deletes, in memory that does not grow with the table."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.stores.records import UPDATED_AT, UPDATES, WEIGHTS, RecordLayout
from kernelgen.tables.eviction import Eviction
from kernelgen.tables.table import FIRST_ID, LAST_ID

_MOST_HELD = 1 << 20  # rows whose verdicts are kept, so that the table is read only once
_MOST_TIMES = 1 << 18  # in a histogram


class Place(NamedTuple):
    """Where a search goes on."""

    first: int = FIRST_ID
    ties: int = 0  # rows before `first` that passed, and were updated just at the cutoff


class _Verdicts(NamedTuple):
    ids: Tensor
    times: Tensor
    fails: Tensor  # a limit other than `max_rows`


class Victims:
    """`chunks(first)` gives ids and records in order. Rows updated before `oldest` are too old."""

    def __init__(
        self,
        eviction: Eviction,
        chunks: Callable[[int], Iterator[tuple[Tensor, Tensor]]],
        layout: RecordLayout,
        count: int,
        oldest: int,
    ) -> None:
        self._eviction, self._chunks, self._layout, self._oldest = eviction, chunks, layout, oldest
        self._held: list[_Verdicts] | None = None
        # Of the rows that pass, those updated after the cutoff stay, and some updated just then.
        self._cutoff, self._ties_kept = FIRST_ID, count
        limits = eviction.max_age, eviction.min_updates, eviction.min_norm
        most = count if eviction.max_rows is None else eviction.max_rows
        if count <= most and limits == (None, None, None):
            self._held = []
        elif count <= _MOST_HELD:
            self._held = list(self._verdicts(FIRST_ID))
        if count > most:
            self._find_cutoff(most)

    def batches(self, place: Place) -> Iterator[tuple[Tensor, Place]]:
        """Ids to delete, each with the place that follows. They may be deleted meanwhile."""
        ties = place.ties
        for ids, times, fails in self._verdicts(place.first):
            is_tie = (times == self._cutoff) & ~fails
            is_spare = is_tie & (is_tie.cumsum(0) > self._ties_kept - ties)
            ties += int(is_tie.sum())
            yield ids[fails | is_spare | (times < self._cutoff)], Place(int(ids[-1]) + 1, ties)

    def _verdicts(self, first: int) -> Iterator[_Verdicts]:
        if self._held is not None:
            yield from (each for each in self._held if int(each.ids[0]) >= first)
            return
        eviction = self._eviction
        for ids, records in self._chunks(first):
            times = records[:, UPDATED_AT].clone()
            fails = times < self._oldest
            if eviction.min_updates is not None:
                fails |= records[:, UPDATES] < min(eviction.min_updates, LAST_ID)
            if eviction.min_norm is not None:
                weights = self._layout.split(records)[WEIGHTS]
                fails |= weights.double().norm(dim=1) < float(eviction.min_norm)
            yield _Verdicts(ids, times, fails)

    def _find_cutoff(self, room: int) -> None:
        """The rows of a step share a time, so one pass is nearly always enough."""
        low, high = FIRST_ID, LAST_ID
        while True:
            shift, buckets, counts = _histogram(
                times[~fails & (times >= low) & (times <= high)]
                for _, times, fails in self._verdicts(FIRST_ID)
            )
            newest_first = counts.flip(0).cumsum(0)
            if (fitting := int((newest_first <= room).sum())) == len(buckets):
                return
            room -= int(newest_first[fitting - 1]) if fitting else 0
            low = int(buckets[-1 - fitting]) << shift
            high = low + (1 << shift) - 1
            if not shift:
                self._cutoff, self._ties_kept = low, room
                return


def _histogram(chunks: Iterable[Tensor]) -> tuple[int, Tensor, Tensor]:
    """A shift, the distinct values of `time >> shift` in order, and the count of each."""
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    shift, size, parts = 0, 0, [(none, none)]
    for times in chunks:
        parts.append(torch.unique(times >> shift, return_counts=True))
        if (size := size + len(parts[-1][0])) > 2 * _MOST_TIMES:
            buckets, counts = _merged(parts)
            while len(buckets) > _MOST_TIMES:
                shift += 2
                buckets, counts = _merged([(buckets >> 2, counts)])
            size, parts = len(buckets), [(buckets, counts)]
    return shift, *_merged(parts)


def _merged(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    values, counts = map(torch.cat, zip(*parts, strict=True))
    buckets, inverse = torch.unique(values, return_inverse=True)
    return buckets, torch.zeros_like(buckets).index_add_(0, inverse, counts)
