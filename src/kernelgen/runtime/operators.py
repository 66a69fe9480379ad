"""Registers torch operators. Eager calls skip these; traced programs use them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library: Any = torch.library.Library("kernelgen", "FRAGMENT")  # type: ignore[no-untyped-call]


def schema_of(function: Callable[..., Any]) -> str:
    return torch.library.infer_schema(function, mutates_args=())


def define_operator(
    name: str, schema: str, real: Function, fake: Function, *tags: torch.Tag
) -> Function:
    """It has no gradient, and is called several times sooner than a `torch.library.custom_op`."""
    # The same binding can be imported from two folders. Its name holds its spec's hash.
    if not hasattr(torch.ops.kernelgen, name):
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, real, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"kernelgen::{name}", fake, lib=_library)
    return cast(Function, getattr(torch.ops.kernelgen, name).default)


def composite_operator(function: Function) -> Function:
    """An operator that Dynamo does not look into, and that the compiler behind it traces."""
    name = function.__name__
    _library.define(name + schema_of(function), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return cast(Function, getattr(torch.ops.kernelgen, name).default)
