"""What tensor subclasses need from torch."""

from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["WrapperTensor", "is_pure", "tree_leaves", "tree_map_only", "without_overrides"]

# A context in which no subclass's `__torch_function__` is called.
without_overrides = torch._C.DisableTorchFunctionSubclass


class WrapperTensor(Tensor):
    """A tensor with no memory. Every operator on it reaches the subclass's `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        # Or else gradient clipping would take the model's dense gradients one at a time too.
        import_module("torch.utils._foreach_utils")._foreach_supported_types.append(cls)

    @classmethod
    def of_shape(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_pure(operator: Any) -> bool:
    """Whether it neither changes an argument nor returns a view of one.

    Only ATen's schemas are trusted. Those of the collectives do not declare their writes.
    """
    arguments = operator._schema.arguments
    return operator.namespace == "aten" and not any(each.alias_info for each in arguments)
