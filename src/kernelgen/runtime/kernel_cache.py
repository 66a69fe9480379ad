"""The process's bound kernels: all that is kept because of which backend serves a device."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_caches: "weakref.WeakValueDictionary[int, KernelCache[Any, Any]]" = weakref.WeakValueDictionary()


class KernelCache(dict[Key, Value]):
    """One owner's part of the cache. `make` gives a missing value, once for all threads.

    An owner that needs more than the key to make a value stores it itself, under `lock`.
    """

    def __init__(self, make: Callable[[Key], Value] | None = None) -> None:
        self._make, self.lock = make, threading.RLock()
        _caches[id(self)] = self

    def __missing__(self, key: Key) -> Value:
        if self._make is None:
            raise KeyError(key)
        with self.lock:
            if key not in self:
                self[key] = self._make(key)
            return self[key]


def clear() -> None:
    """Forget every bound kernel, because a device is about to get another backend or target."""
    for cache in list(_caches.values()):
        cache.clear()
