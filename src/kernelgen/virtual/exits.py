"""Commits the tables of a module that is dropped, or is still open when the program ends."""

import _thread
import atexit
import gc
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

_log = logging.getLogger("kernelgen")
_waiting: set["_LastCommit"] = set()
_collector = threading.local()
_ending = threading.Event()


class _LastCommit:
    def __init__(self, commit: Callable[[bool], None]) -> None:
        self.is_dropped = False
        self._commit: Callable[[bool], None] | None = commit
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
            is_last = self.is_dropped
            try:
                if self._commit is not None:
                    self._commit(_has_crashed())
            except Exception as error:
                _log.error(f"virtual tables that were not closed lose their last steps: {error}")
                is_last = True
            if is_last:
                self._commit = None
                _waiting.discard(self)


def commit_after(owner: object, commit: Callable[[bool], None]) -> None:
    """Call `commit(has_crashed)` when `owner` is freed, and at exit. It must not hold `owner`."""
    _install()
    _waiting.add(last := _LastCommit(commit))
    weakref.finalize(owner, last.on_drop).atexit = False


def finish_dropped() -> None:
    """Wait for the commits of modules that the garbage collector has freed."""
    for each in tuple(_waiting):
        if each.is_dropped:
            each.run()


@cache
def _install() -> None:
    """Hooks run newest first, so these come before those that stop the stores."""
    gc.callbacks.append(_note_collection)
    os.register_at_fork(after_in_child=_waiting.clear)  # a child leaves its parent's stores alone
    # This one runs as the main thread ends, in a child of `multiprocessing` too.
    with suppress(RuntimeError):  # it has ended already
        threading._register_atexit(_commit_all)  # type: ignore[attr-defined]  # noqa: SLF001
    atexit.register(_commit_all)  # for what other threads and hooks have done since


def _commit_all() -> None:
    _ending.set()
    for each in tuple(_waiting):
        each.run()


def _note_collection(phase: str, details: object) -> None:
    _collector.is_running = phase == "start"


def _is_collecting() -> bool:
    return getattr(_collector, "is_running", False)


def _has_crashed() -> bool:
    """Whether an error is ending the program. Ctrl-C is a way to stop it, and no error."""
    is_error = isinstance(getattr(sys, "last_value", None), Exception)
    return _ending.is_set() and is_error and not hasattr(sys, "ps1")
