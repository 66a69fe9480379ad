"""Keeps an operation of several steps from being left half done."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Those by which users, schedulers and timers stop a job.
_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")
]


class _Deferral:
    """Stands in for the signal handlers that are written in Python, which may raise anywhere.

    It calls the C module behind `signal`, whose wrappers would add 9 µs to every step.
    """

    is_active = False

    def __init__(self) -> None:
        found = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=False)
        self._handlers: dict[int, Any] = {number: each for number, each in found if callable(each)}
        self._held: dict[int, FrameType | None] = {}
        self._is_over = False

    def begin(self) -> None:
        _Deferral.is_active = True
        for number in self._handlers:
            _signal.signal(number, self._hold)

    def end(self) -> None:
        _Deferral.is_active, self._is_over = False, True
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        while self._held:
            number, frame = self._held.popitem()
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._is_over or number in self._held:  # a second Ctrl-C must end a call that hangs
            self._handlers[number](number, frame)
        else:
            self._held[number] = frame


def uninterrupted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Holds signals back, so that a `finally: bags.close()` never commits half a step."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if _Deferral.is_active or threading.current_thread() is not threading.main_thread():
            return function(*arguments, **keywords)
        deferral = _Deferral()
        try:
            deferral.begin()
            result = function(*arguments, **keywords)
            deferral.end()
        except BaseException:  # not `finally`, which could itself be cut short
            deferral.end()
            raise
        return result

    return call


def atomic_no_grad(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Uninterrupted and outside autograd. A tensor made in inference mode could not be trained."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with torch.inference_mode(False), torch.no_grad():
            return function(*arguments, **keywords)

    return uninterrupted(call)


def finishing(change: Callable[[], object]) -> None:
    """Make a change that is safe to repeat, and finish it even if an exception cuts it short."""
    try:
        change()
    except BaseException:
        change()
        raise
