"""The spans in which a table lay in a commit or a file. Its rows do not age in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

_MOST_SPANS = 256


@dataclass(frozen=True)
class Downtime:
    """Times are microseconds of the table's clock. Records keep their true times."""

    spans: Sequence[Sequence[int]] = ()  # the start and end of each, in order
    # The end of a span before those, whose start was not stored: formats 1 and 2 have none.
    first_end: int | None = None

    def resumed(self, start: int | None, now: int) -> "Downtime":
        """With one more span, in place of any that it overlaps."""
        if start is None:
            return Downtime(first_end=now)
        spans = [span for span in self.spans if span[1] <= min(start, now)]
        if start < now:
            spans.append([start, now])
        if len(spans) > _MOST_SPANS:  # the oldest joins the next, which only makes rows younger
            (first, last), (later, end) = spans[:2]
            spans[:2] = [[later - (last - first), end]]
        return Downtime(spans, self.first_end)

    def dated(self, updates: Iterable[Tensor]) -> "Downtime":
        """Given the rows' times, start the first span at the last update before its end."""
        if (end := self.first_end) is None:
            return self
        starts = [int(each.max()) for times in updates if len(each := times[times < end])]
        return Downtime([[max(starts), end], *self.spans] if starts else self.spans)

    def uptime(self, now: int) -> int:
        return now - sum(end - start for start, end in self.spans)

    def time_of_age(self, age: int, now: int) -> int:
        """Rows that were last updated before this are older than `age`."""
        time = now - age
        for start, end in reversed(self.spans):
            if end >= time:
                time -= end - start
        return time
