"""Tells whether torch is recording a program, in which a direct call of a kernel would be lost."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch._C import (
    DispatchKey,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tracing() -> bool:
    """Whether a kernel must be called as an operator, so that a tracer or a dispatch mode sees it.

    Raises under `torch.jit.trace`, which would fix every size at its present value.
    """
    if is_compiling() or _len_torch_dispatch_stack():
        return True
    if _is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record kernelgen's kernels. Use torch.export or torch.compile"
        )
    return _is_torch_function_mode_enabled() and _is_tracing_before_dispatch()


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0


def refuse_tracing(subject: str) -> None:
    """For work that has no operator. A mode that only watches, as a profiler does, may stay."""
    recording = (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE)
    if _is_tracing_before_dispatch() or any(map(torch._C._get_dispatch_mode, recording)):
        raise RuntimeError(
            f"{subject} cannot be traced, since the host does part of the work. Call it eagerly, "
            "or under torch.compile, which runs it at a graph break"
        )


def only_inlined(function: Function) -> Function:
    """Dynamo may trace through it, but never compiles it or its callees as frames of their own."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which as a decorator would import the compiler at start-up."""

    @wraps(function)
    @only_inlined
    def call(*arguments: Any, **keywords: Any) -> Any:
        run = torch.compiler.disable(function) if is_compiling() else function  # type: ignore[no-untyped-call]
        return run(*arguments, **keywords)

    return cast(Function, call)


def is_inside_compiler() -> bool:
    """Whether the caller is the compiler's own code, and not a program that it traces or runs."""
    return torch._guards.CompileContext.try_get() is not None


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def dynamic_int(value: int) -> int:
    """An int that Dynamo makes an input of its graph, where it would take another as a constant."""
    from torch.fx.experimental.sym_node import DynamicInt

    return DynamicInt(value)


def _is_tracing_before_dispatch() -> bool:
    return _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
