"""The parts of `nn.Module` that a module must reach if it keeps its tensors in its own way."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from kernelgen.torch_compat.storage import picklable
from kernelgen.torch_compat.walks import KEY_LISTER, walker

# `KEY_LISTER` is shown this for each further key. It takes no device from a tensor of no
# dimensions. With `full_state_dict` it puts it into a checkpoint that lacks the key.
_STAND_IN = torch.zeros((), device="cpu")


@dataclass
class Loading:
    """What `load_state_dict` gives each module. `saved` is its own copy, and may be changed."""

    saved: dict[str, Any]
    prefix: str
    assigns: bool
    missing: list[str]
    unexpected: list[str]
    load_rest: Callable[[], None]  # torch's own loading of the module's parameters and buffers
    notes: Mapping[str, Any]  # as `notes_in` left them, unless they were lost on the way


class StoringModule(nn.Module):
    """A module whose moves, saves and loads go through these three methods, and not torch's."""

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Serves `.to()` and its kin."""
        super()._apply(convert)  # type: ignore[no-untyped-call]

    def convert_rest(self, convert: Callable[[Tensor], Tensor], holder: nn.Module) -> None:
        """torch's own conversion of all but `holder`: what a subclass or a user has added."""
        for child in self.children():
            if child is not holder:
                child._apply(convert)  # type: ignore[no-untyped-call]
        super()._apply(convert, recurse=False)  # type: ignore[no-untyped-call]

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(saved, prefix, keep_vars)

    def load_tensors(self, loading: Loading) -> None:
        loading.load_rest()

    def further_keys(self) -> Iterable[str]:
        """Those that `save_tensors` gives beside parameters and buffers. Each is an attribute."""
        return ()

    def named_buffers(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Tensor]]:
        own = super().named_buffers(*arguments, **keywords)
        if walker() != KEY_LISTER:
            return own
        return chain(own, ((key, _STAND_IN) for key in self.further_keys()))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.convert_tensors(fn)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.save_tensors(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for key in [key for key, value in state_dict.items() if value is _STAND_IN]:
            del state_dict[key]
        arguments = state_dict, prefix, local_metadata, strict
        reports = missing_keys, unexpected_keys, error_msgs
        hooks, torch_load = self._load_state_dict_pre_hooks, super()._load_from_state_dict
        for hook in hooks.values():
            hook(*arguments, *reports)

        def load_rest() -> None:
            try:
                self._load_state_dict_pre_hooks = {}  # they have run
                torch_load(*arguments, *reports)
            finally:
                self._load_state_dict_pre_hooks = hooks

        assigns = local_metadata.get("assign_to_params_buffers", False)
        parts = state_dict, prefix, assigns, missing_keys, unexpected_keys
        self.load_tensors(Loading(*parts, load_rest, local_metadata))


def notes_in(saved: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """What a state dict keeps for a module beside its keys. Only a pickle stores that."""
    notes: dict[str, Any] = getattr(saved, "_metadata", {}).get(prefix[:-1], {})
    return notes


def has_load_hooks(module: nn.Module) -> bool:
    """Whether anything may change a state dict's keys before the module sees them."""
    return bool(module._load_state_dict_pre_hooks)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Attribute access takes half a microsecond, and refuses some names."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


class _WatchedTensors(dict[str, Any]):
    on_change: Callable[[], None]

    def __setitem__(self, name: str, parameter: Any) -> None:
        super().__setitem__(name, parameter)
        self.on_change()

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self.on_change()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def watch_parameters(module: nn.Module, on_change: Callable[[], None]) -> None:
    """Report each replaced parameter. torch's hook misses `functional_call` and most libraries."""
    if not isinstance(module._parameters, _WatchedTensors):
        watched = _WatchedTensors(module._parameters)
        watched.on_change = on_change
        module._parameters = watched


def watch_buffers(module: nn.Module, on_change: Callable[[], None]) -> None:
    watched = _WatchedTensors(module._buffers)
    watched.on_change = on_change
    module._buffers = watched


def pickle_alone(parameter: nn.Parameter) -> None:
    """`pickle` writes the whole storage behind a view. Make it write only this one's values."""
    vars(parameter)["__reduce_ex__"] = partial(_reduce, weakref.ref(parameter))


def _reduce(reference: Callable[[], Any], _: int) -> tuple[Any, ...]:
    parameter = reference()
    return nn.Parameter, (picklable(parameter.detach().clone()), parameter.requires_grad)


def holder_of(parameters: dict[str, Any]) -> nn.Module:
    """A module whose own dict is `parameters`, so that it sees whatever is put there later."""
    holder = nn.Module()
    holder._parameters = parameters
    return holder


def submodules_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict, which is faster to read than an attribute."""
    return module._modules
