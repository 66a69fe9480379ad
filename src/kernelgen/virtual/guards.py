"""Decorators for operations that change a cache in several steps."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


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


@contextmanager
def on_one_thread() -> Iterator[None]:
    """While a store's threads are busy, torch's would wait for each other at every small copy.

    `torch.set_num_threads` is slow, and would reach other threads too.
    """
    threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(threads)
