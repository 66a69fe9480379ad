"""Keeps the rows of a forward pass in their slots for as long as its gradient may need them."""

import weakref

from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.virtual.cache import Pins

_STEPS_OF_GRACE = 2  # so that a forward pass may run a step ahead of its backward


class Pinning:
    """A lookup pins its rows until backward, and then for as long as its gradient is held."""

    def __init__(self) -> None:
        self.pins = Pins()
        self.held: list[int] = []  # the stamps of the lookups whose gradients wait for a step
        self.steps = 0
        self._next_stamp = 1
        self._awaited: dict[int, tuple[weakref.ref[SavedLookup], int]] = {}  # with their last step

    def begin_lookup(self) -> int:
        self.settle()
        self._next_stamp += 1
        return self.pins.stamp

    def await_backward(self, saved: SavedLookup, stamp: int) -> None:
        saved.stamp = stamp
        self._awaited[stamp] = weakref.ref(saved), self.steps + _STEPS_OF_GRACE

    def reach_backward(self, saved: SavedLookup) -> None:
        if saved.stamp in self._awaited:
            self._awaited[saved.stamp] = weakref.ref(saved), self.steps
        elif saved.stamp < self.pins.horizon and saved.stamp not in self.held:
            raise RuntimeError(
                "the rows of this output are no longer pinned, and some may have left the cache. "
                "Run backward once, at most one step() after the forward pass"
            )

    def settle(self) -> None:
        """Unpin the lookups that are done with."""
        for stamp, (reference, last_step) in list(self._awaited.items()):
            if reference() is None or last_step <= self.steps:
                del self._awaited[stamp]
        self.pins.stamp = self._next_stamp
        self.pins.floor = min((*self.held, *self._awaited, self._next_stamp))

    def forget_awaited(self) -> None:
        self._awaited.clear()
        self.pins.horizon = self._next_stamp
