"""Changes that are too large to make in one step that cannot fail.

Once begun, such a change is owed. Every later call on the module's tables finishes it first, or
raises, so a table that is half changed is never read or committed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kernelgen.runtime.interrupts import finishing

Change = Callable[[], object]  # it is safe to repeat
Steps = Iterator[tuple[Change, Any]]


def no_change() -> None:
    pass


@dataclass(eq=False)
class Task:
    """`steps(position)` only reads. It yields each change with the position that follows it."""

    owner: object
    steps: Callable[[Any], Steps]
    position: Any
    # Called if the task outlasts the call that began it, whose arguments may then be reused.
    copy_inputs: Change = no_change
    _pending: Change = no_change

    def run(self) -> None:
        self._apply()
        for self._pending, self.position in self.steps(self.position):  # noqa: B020
            self._apply()

    def _apply(self) -> None:
        self._pending()
        self._pending = no_change


class Owed(list[Task]):
    """The tasks of one module, in order. Callers hold its lock.

    Flags are lowered on both paths, and not in a `finally`, which could itself be cut short.
    """

    _is_finishing = False
    _gathered: tuple[list[Change], list[Task]] | None = None

    def finish(self) -> None:
        """Inside a task, this does nothing."""
        if self._is_finishing:
            return
        try:
            self._is_finishing = True
            while self:
                self[0].run()
                del self[0]
            self._is_finishing = False
        except BaseException:
            self._is_finishing = False
            raise

    def perform(self, tasks: Iterable[Task], first: Change = no_change) -> None:
        """Make the change `first`, and with it begin the tasks. If `first` fails, none begins."""
        if self._gathered is not None:
            self._gathered[0].append(first)
            self._gathered[1].extend(tasks)
            return
        self.finish()
        begun = list(tasks)

        def begin() -> None:
            first()
            self[:] = begun

        try:
            finishing(begin)
            self.finish()
        except BaseException:
            for task in self:
                task.copy_inputs()
            raise

    def together(self, calls: Callable[[], object]) -> None:
        """Make one change of all that `calls` asks to perform. Until it returns, none is made."""
        if self._gathered is not None:
            calls()
            return
        self.finish()
        firsts: list[Change] = []
        tasks: list[Task] = []
        try:
            self._gathered = firsts, tasks
            calls()
            self._gathered = None
        except BaseException:
            self._gathered = None
            raise
        self.perform(tasks, partial(_make_all, firsts))

    def cancel(self, owner: object) -> None:
        """For a table whose rows have all been replaced."""
        self[:] = [task for task in self if task.owner is not owner]


def _make_all(changes: list[Change]) -> None:
    for change in changes:
        change()
