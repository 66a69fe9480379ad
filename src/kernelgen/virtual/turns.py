"""Makes calls on one module's caches take turns, whatever their threads and streams."""

from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kernelgen.runtime.interrupts import atomic_no_grad
from kernelgen.runtime.streams import StreamOrder
from kernelgen.virtual.owed import Owed


class Turns:
    def __init__(self, lock: RLock) -> None:
        self.lock, self.streams = lock, StreamOrder()
        self.owed = Owed()  # true while a change is half made
        self.was_loaded_last = False  # no step or edit has followed a state dict or a snapshot


class _TakesTurns(Protocol):
    turns: Turns


_Owner = TypeVar("_Owner", bound=_TakesTurns)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def exclusive(
    function: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """For a call that changes a cache in several steps. Nothing else sees it half done."""
    atomic = atomic_no_grad(function)

    @wraps(function)
    def call(
        owner: _Owner, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        with owner.turns.lock, owner.turns.streams:
            return atomic(owner, *arguments, **keywords)

    return call
