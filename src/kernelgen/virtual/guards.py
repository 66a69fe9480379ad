"""Decorators for operations that change a cache in several steps."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 20 µs to each step
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uninterrupted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Holds one Ctrl-C back, so that a `finally: bags.close()` never commits half a step."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return function(*arguments, **keywords)
        held: list[FrameType | None] = []

        def hold(number: int, frame: FrameType | None) -> None:
            held.append(frame)
            signal.signal(signal.SIGINT, handler)

        signal.signal(signal.SIGINT, hold)
        try:
            return function(*arguments, **keywords)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                handler(signal.SIGINT, held[0])

    return call


def housekeeping(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Uninterrupted and outside autograd: a tensor made in inference mode could not be trained."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with torch.inference_mode(False), torch.no_grad():
            return function(*arguments, **keywords)

    return uninterrupted(call)
