"""Lets `torch.distributed.checkpoint.load` reach a model through entries that are not tensors."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakMethod


class LoadedInPlace(dict[str, Any]):
    """Part of a state dict that stands for its module, as a parameter's tensor does.

    A loader copies into tensors, but assigns any other value to the dict that holds it. So each
    assignment calls `receive(name, values)`, with all that has been assigned since it last returned
    True. Copies and pickles are plain dicts.
    """

    def __init__(
        self, values: Mapping[str, Any], name: str, receive: Callable[[str, dict[str, Any]], bool]
    ) -> None:
        super().__init__(values)
        # A state dict that is kept must not keep the module, and with it the lock on its stores.
        self._name, self._receive = name, WeakMethod(receive)
        self._assigned: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        # Before it reads anything, the loader assigns each value to itself.
        if value is not self.get(key) and (receive := self._receive()) is not None:
            assigned, self._assigned = self._assigned | {key: value}, {}
            if not receive(self._name, assigned):
                self._assigned = assigned
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())
