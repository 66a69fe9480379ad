"""Keeps the rows of a forward pass in their slots for as long as its gradient may need them."""

import weakref

from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.virtual.cache import Pins

# An output that is kept but never used must not pin the cache for ever. So a forward pass may run
# one step ahead of its backward, and many more if those are other threads' steps.
_STEPS_OF_GRACE = 2.0
_OTHER_THREADS_STEP = 1 / 1024


class Pinning:
    """A lookup pins its rows until backward, and then for as long as its gradient is held."""

    def __init__(self) -> None:
        self.pins = Pins()
        self.held: list[int] = []  # the stamps of the lookups whose gradients wait for a step
        self._next_stamp = 1
        self._awaited: dict[int, tuple[weakref.ref[SavedLookup], float]] = {}  # with their grace

    def begin_lookup(self) -> int:
        self.settle()
        self._next_stamp += 1
        return self.pins.stamp

    def await_backward(self, saved: SavedLookup, stamp: int) -> None:
        saved.stamp = stamp
        self._awaited[stamp] = weakref.ref(saved), _STEPS_OF_GRACE

    def reach_backward(self, saved: SavedLookup) -> None:
        if saved.stamp in self._awaited:
            self._awaited[saved.stamp] = weakref.ref(saved), 0
        elif saved.stamp < self.pins.horizon and saved.stamp not in self.held:
            raise RuntimeError(
                "the rows of this output are no longer pinned, and some may have left the cache. "
                "Run backward once, at most one step() after the forward pass"
            )

    def count_step(self, applied: SavedLookup) -> None:
        for stamp, (reference, grace) in self._awaited.items():
            if (saved := reference()) is not None:
                is_same_thread = saved.faults is applied.faults
                self._awaited[stamp] = reference, grace - (is_same_thread or _OTHER_THREADS_STEP)

    def settle(self) -> None:
        """Unpin the lookups that are done with."""
        for stamp, (reference, grace) in list(self._awaited.items()):
            if reference() is None or grace <= 0:
                del self._awaited[stamp]
        self.pins.stamp = self._next_stamp
        self.pins.floor = min((*self.held, *self._awaited, self._next_stamp))

    def forget_awaited(self) -> None:
        self._awaited.clear()
        self.pins.horizon = self._next_stamp
