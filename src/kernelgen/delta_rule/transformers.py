"""Switches a `transformers` Qwen3-Next or Qwen3.5 model to these kernels."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature

from torch import Tensor, nn

from kernelgen.delta_rule.functions import (
    OutputAndState,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
)


def _for_transformers(function: Callable[..., OutputAndState]) -> Callable[..., OutputAndState]:
    """A layer also passes along whatever its model was called with, such as `use_cache`."""
    known = frozenset(signature(function).parameters)

    def call(q: Tensor, k: Tensor, v: Tensor, **options: object) -> OutputAndState:
        return function(q, k, v, **{name: options[name] for name in options if name in known})

    return call


_REPLACEMENTS = {
    "torch_chunk_gated_delta_rule": _for_transformers(chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": _for_transformers(fused_recurrent_gated_delta_rule),
}


def switch_transformers(model: nn.Module) -> ExitStack:
    """Make the model's linear attention use these kernels, for prefill and for decoding.

    The layers call functions of their Python module, so this switches every model of the same
    architecture. To switch back, call `close()` on the result, or use it in a `with` statement.
    """
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    homes = {sys.modules.get(each.__module__) for each in classes}
    found = [home for home in homes if all(hasattr(home, name) for name in _REPLACEMENTS)]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no gated delta rule to switch: expected a Qwen3-Next or "
            "Qwen3.5 model, as transformers 5.17 defines them"
        )
    undo = ExitStack()
    for home in found:
        for name, replacement in _REPLACEMENTS.items():
            undo.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, replacement)
    return undo
