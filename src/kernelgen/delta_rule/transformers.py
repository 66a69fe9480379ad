"""Switches a `transformers` Qwen3-Next or Qwen3.5 model to these kernels."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature
from types import MethodType
from typing import Any

from torch import Tensor, nn

from kernelgen.delta_rule.functions import (
    OutputAndState,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from kernelgen.delta_rule.qwen_layer import is_usual, mix, project_apart, project_together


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
_PROJECTIONS = {
    "Qwen3NextGatedDeltaNet": project_together,
    "Qwen3_5GatedDeltaNet": project_apart,
    "Qwen3_5MoeGatedDeltaNet": project_apart,
}
# A whole layer relies on how the cache works, so under any other release only the rule is switched.
KNOWN_RELEASES = {f"5.{minor}" for minor in range(17, 28)}


def _whole_forward(kind: Any, home: Any) -> Callable[..., Tensor]:
    project, own_forward = _PROJECTIONS[kind.__name__], kind.forward

    def forward(layer: Any, hidden_states: Tensor, *rest: Any, **options: Any) -> Any:
        given = dict(zip(("cache", "attention_mask"), rest, strict=False)) | options
        cache = given.get("cache", given.get("cache_params"))  # its name before 5.24
        if not is_usual(layer, cache):
            return own_forward(layer, hidden_states, *rest, **options)
        hidden = home.apply_mask_to_padding_states(hidden_states, given.get("attention_mask"))
        mixed = mix(layer, project(layer, hidden), cache, given.get("cu_seq_lens_q"))
        return layer.out_proj(mixed.flatten(2))

    # These two are never called, so nothing else would fetch their weights if they are offloaded.
    hooked: Callable[..., Tensor] = home.force_accelerate_hooks(["conv1d", "norm"])(forward)
    return hooked


def switch_transformers(model: nn.Module) -> ExitStack:
    """Make the model's linear attention use these kernels, for prefill, training and decoding.

    This changes the layers' class and Python module, so it switches every model of the same
    architecture. To switch back, call `close()` on the result, or use it in a `with` statement.
    """
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    homes = {each: sys.modules.get(each.__module__) for each in classes}
    found = {home for home in homes.values() if all(hasattr(home, name) for name in _REPLACEMENTS)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no gated delta rule to switch: expected a Qwen3-Next or "
            "Qwen3.5 model, as transformers 5.17 defines them"
        )
    undo = ExitStack()

    def replace(owner: object, name: str, replacement: object) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    # A layer that keeps a forward of its own still gets the rule through these.
    for home in found:
        for name, replacement in _REPLACEMENTS.items():
            replace(home, name, replacement)
    release = ".".join(sys.modules["transformers"].__version__.split(".")[:2])
    for kind, home in homes.items() if release in KNOWN_RELEASES else ():
        if home in found and kind.__name__ in _PROJECTIONS:
            former, forward = vars(kind)["forward"], _whole_forward(kind, home)
            replace(kind, "forward", forward)
            for layer, name in _bound_copies(model, former):
                replace(layer, name, MethodType(forward, layer))
    return undo


def _bound_copies(model: nn.Module, function: object) -> list[tuple[nn.Module, str]]:
    """A model that was loaded with a `device_map` keeps each layer's forward in an attribute."""
    return [
        (layer, name)
        for layer in model.modules()
        for name, value in vars(layer).items()
        if isinstance(value, MethodType) and value.__func__ is function
    ]
