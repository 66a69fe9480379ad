"""Registers torch operators. Eager calls skip these; traced programs use them.

A binding or a `runtime.functions.Function` registers its own, from its spec. `operator` is for the
rest: those that keep state or do work on the host.
"""

import copy
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from kernelgen.genscript.signatures import Signature
from kernelgen.torch_compat.tracing import is_tracing

Function = TypeVar("Function", bound=Callable[..., Any])

_library: Any = torch.library.Library("kernelgen", "FRAGMENT")  # type: ignore[no-untyped-call]
_defined: set[str] = set()
# The operators that can be rendered in C++, by name.
SIGNATURES: dict[str, Signature] = {}


class LastFailure(threading.local):
    """AOTInductor turns an operator's exception into a status, so it is kept here too."""

    error: Exception | None = None

    def keep(self, error: Exception) -> None:
        self.error = copy.copy(error)  # without the traceback, whose frames hold tensors

    def take(self) -> Exception | None:
        error, self.error = self.error, None
        return error


last_failure = LastFailure()


def schema_of(function: Callable[..., Any]) -> str:
    return torch.library.infer_schema(function, mutates_args=())


def define_operator(
    name: str, schema: str, real: Function, fake: Function, *tags: torch.Tag
) -> Function:
    """It has no gradient, and is called several times sooner than a `torch.library.custom_op`."""
    # The same binding can be imported from two folders. Its name holds its spec's hash.
    if name not in _defined:
        _define(name, schema, real, fake, tags)
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return cast(Function, getattr(torch.ops.kernelgen, name).default)


def define_differentiable_operator(
    name: str,
    schema: str,
    real: Function,
    fake: Function,
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Function:
    """`save` and `backward` are as `torch.library.register_autograd` takes them."""
    _define(name, schema, real, fake)
    torch.library.register_autograd(
        f"kernelgen::{name}", backward, setup_context=save, lib=_library
    )
    return cast(Function, getattr(torch.ops.kernelgen, name).default)


def operator(
    name: str, fake: Callable[..., Any], *tags: torch.Tag
) -> Callable[[Function], Function]:
    """Decorates a function whose work on the host a tracer must not follow.

    The schema comes from its annotations. `fake` gets the arguments by name. The result is
    the operator under a trace, and otherwise the function itself.
    """

    def decorate(real: Function) -> Function:
        names = tuple(inspect.signature(real).parameters)

        def named_fake(*values: object, **named: object) -> object:
            return fake(**dict(zip(names, values, strict=False)), **named)

        traced = define_operator(name, schema_of(real), real, named_fake, *tags)

        def call(*values: object, **named: object) -> object:
            return (traced if is_tracing() else real)(*values, **named)

        return cast(Function, call)

    return decorate


def composite_operator(function: Function) -> Function:
    """An operator that Dynamo does not look into, and that the compiler behind it traces."""
    name = function.__name__
    _library.define(name + schema_of(function), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return cast(Function, getattr(torch.ops.kernelgen, name).default)


def _define(
    name: str, schema: str, real: Function, fake: Function, tags: tuple[torch.Tag, ...] = ()
) -> None:
    _defined.add(name)
    if not hasattr(torch.ops.kernelgen, name):  # or a library of native operators came first
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgen::{name}", fake, lib=_library)
