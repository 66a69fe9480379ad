"""Commits the tables that were never closed, when the program ends.

A module may be dropped to be rid of a bad run, or because `main` has returned, and nothing tells
which. So it only prepares a commit. The end of the program publishes that, unless a writer has
opened the table by then.
"""

import _thread
import atexit
import gc
import logging
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol

_log = logging.getLogger("kernelgen")
_waiting: set["_Watch"] = set()
_prepared: dict[str, Callable[[], None]] = {}  # what publishes each dropped module's commit, by id
_collector = threading.local()
_ending = threading.Event()


class Unclosed(Protocol):
    def commit_at_exit(self) -> None: ...

    def prepare_for_exit(self) -> None: ...


class _Watch:
    def __init__(self, tables: Unclosed) -> None:
        self.is_dropped = False
        self._tables: Unclosed | None = tables
        self._lock = threading.RLock()

    def on_drop(self) -> None:
        self.is_dropped = True
        if self in _waiting and _is_collecting() and not _ending.is_set():
            # That can be on a store's thread, or under any lock, those of `threading` too.
            _thread.start_new_thread(self.run, ())
        elif not _is_collecting():
            self.run()

    def run(self) -> None:
        if self not in _waiting:
            return
        with self._lock:
            is_last, was_dropped = True, self.is_dropped
            with _logging_loss():
                if self._tables is not None and _ending.is_set():
                    self._tables.commit_at_exit()
                    is_last = was_dropped
                elif self._tables is not None:
                    self._tables.prepare_for_exit()
            if is_last:
                self._tables = None
                _waiting.discard(self)


def watch(owner: object, tables: Unclosed) -> None:
    """Call `tables` when `owner` is freed, and at exit. It must not hold `owner`."""
    _install()
    _waiting.add(watcher := _Watch(tables))
    weakref.finalize(owner, watcher.on_drop).atexit = False


def publish_at_exit(commit: str, publish: Callable[[], None]) -> None:
    _prepared[commit] = publish


def give_up(commit: str, table: str) -> None:
    """A writer has opened a table that had this commit prepared."""
    if _prepared.pop(commit, None) is not None:
        _log.warning(
            f"table {table!r} opens at its last commit, without the later steps of the module that "
            "was dropped. close() keeps such steps, and close(commit=False) discards them"
        )


def refuse_after_crash(names: list[str]) -> None:
    """Raise if an error is ending the program."""
    if _has_crashed():
        listed = ", ".join(map(repr, names))
        raise RuntimeError(f"an error ended the program, so {listed} did not commit")


def finish_dropped() -> None:
    """Wait until the modules that the garbage collector has freed have let their stores go."""
    for each in tuple(_waiting):
        if each.is_dropped:
            each.run()


@cache
def _install() -> None:
    """Hooks run newest first, so these come before those that stop the stores."""
    gc.callbacks.append(_note_collection)
    for own in _waiting, _prepared:  # a child leaves its parent's stores alone
        os.register_at_fork(after_in_child=own.clear)
    # This one runs as the main thread ends, in a child of `multiprocessing` too.
    with suppress(RuntimeError):  # it has ended already
        threading._register_atexit(_commit_all)  # type: ignore[attr-defined]  # noqa: SLF001
    atexit.register(_commit_all)  # for what other threads and hooks have done since


def _commit_all() -> None:
    _ending.set()
    for each in tuple(_waiting):
        each.run()
    while _prepared:
        with _logging_loss():
            _prepared.popitem()[1]()


@contextmanager
def _logging_loss() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.error(f"virtual tables that were not closed lose their last steps: {error}")


def _has_crashed() -> bool:
    """Ctrl-C is a way to stop a program, and no error."""
    if isinstance(getattr(sys, "last_value", None), Exception) and not hasattr(sys, "ps1"):
        return True
    # `multiprocessing` catches a child's error, and only the frame that calls our hook knows of it.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_code.co_name == "_bootstrap" and f.f_locals.get("exitcode") for f in frames)


def _note_collection(phase: str, details: object) -> None:
    _collector.is_running = phase == "start"


def _is_collecting() -> bool:
    return getattr(_collector, "is_running", False)
