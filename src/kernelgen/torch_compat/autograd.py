"""The state of the autograd engine, and the versions by which it notices a changed tensor."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_engine: Any = torch.autograd.Variable._execution_engine

# Takes a tuple of tensors. The public `increment_version` adds a Python call to every launch.
mark_written: Callable[[tuple[Tensor, ...]], None] = torch._C._increment_version
# Rises with each change in place. A tensor made in inference mode has none, and raises.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# These four may only be called during a backward pass.
after_backward: Callable[[Callable[[], object]], None] = _engine.queue_callback
backward_id: Callable[[], int] = torch._C._current_graph_task_id
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# False in `autograd.grad` and `backward(inputs=...)`.
backward_reaches_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def applier(function: Any) -> Callable[..., Tensor]:
    """`function.apply`, less its preparation for `torch.func`, which is a fifth of a small call.

    The engine also gets `backward` directly. It runs on a cold thread, where torch's search for
    that method is a few percent of a small step on a GPU.
    """
    function._backward_cls.apply = function.backward
    directly = super(torch.autograd.Function, function).apply
    is_transformed = torch._C._are_functorch_transforms_active
    return lambda *arguments: (function.apply if is_transformed() else directly)(*arguments)


def gradient_hooks(tensor: Tensor) -> list[Callable[..., object]]:
    """Those that run before a leaf's gradient is accumulated, and those that run after."""
    kinds = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]
