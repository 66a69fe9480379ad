"""Registers bindings as torch operators. Eager calls skip these; traced programs use them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("kernelgen", "FRAGMENT")  # type: ignore[no-untyped-call]


def define_operator(name: str, schema: str, real: Function, fake: Function) -> Function:
    # The same binding can be imported from two folders. Its name holds its spec's hash.
    if not hasattr(torch.ops.kernelgen, name):
        _library.define(name + schema)  # type: ignore[no-untyped-call]
        _library.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"kernelgen::{name}", fake, lib=_library)
    return cast(Function, getattr(torch.ops.kernelgen, name).default)
