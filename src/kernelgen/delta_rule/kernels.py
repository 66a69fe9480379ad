"""Checks the sizes that choose a variant, and keeps the kernel that they chose."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelgen.delta_rule.faults import monitor_of, raise_fault
from kernelgen.genscript.backends import CUDA
from kernelgen.genscript.dtypes import FLOATS
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.operators.delta_rule import MAX_HEAD_SIZE, MAX_HEADS, Chunked, DeltaRule
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import load, torch_dtype

Function = TypeVar("Function", bound=Callable[..., Any])

_DTYPES = {torch_dtype(each): each for each in FLOATS}


@dataclass(frozen=True, slots=True)
class Kernel:
    variant: DeltaRule
    binding: ModuleType
    monitor: FaultMonitor
    state_dtype: torch.dtype
    device: torch.device

    def raise_pending(self) -> None:
        """Raise for a kernel that has finished. This never waits unless there is a fault."""
        if self.monitor.mailbox.value:
            raise_fault(self.monitor)

    def new_states(self, values: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        batch, _, heads, _ = values.shape
        sequences = batch if cu_seqlens is None else cu_seqlens.numel() - 1
        shape = (sequences, heads, *self.variant.state_shape)
        return torch.empty(shape, dtype=self.state_dtype, device=self.device)

    def as_states(self, states: Tensor | None) -> Tensor | None:
        """A 16-bit or strided initial state is converted. The binding checks the rest."""
        if states is None:
            return None
        if states.dtype is not self.state_dtype and states.dtype in _DTYPES:
            states = states.to(self.state_dtype)
        return states.contiguous()


def untraced(function: Function) -> Function:
    """Choosing a kernel and polling for faults cannot be part of a compiled graph."""
    disable: Callable[[Function], Function] = torch.compiler.disable
    return disable(function) if is_compiling() else function


def kernel_for(
    form: Callable[..., DeltaRule],
    k: Tensor,
    values: Tensor,
    cu_seqlens: Tensor | None,
    v_first: bool,
    name: str = "v",
) -> Kernel:
    """`name` is what the caller calls `values`."""
    key_shape, value_shape = k.shape, values.shape
    if len(key_shape) != 4 or len(value_shape) != 4:
        raise ValueError(
            f"k and {name} must be [batch, tokens, heads, size], "
            f"got shapes {list(key_shape)} and {list(value_shape)}"
        )
    batch, _, key_heads, key_size = key_shape
    if value_shape[2] > MAX_HEADS:
        raise ValueError(f"{name} can have up to {MAX_HEADS} heads, got {value_shape[2]}")
    if not key_heads or value_shape[2] % key_heads:
        raise ValueError(
            f"the {value_shape[2]} heads of {name} must be a multiple of the {key_heads} of k"
        )
    if cu_seqlens is not None:
        if batch != 1:
            raise ValueError(f"cu_seqlens needs a batch of 1 that holds all tokens, got {batch}")
        if cu_seqlens.numel() < 2:
            raise ValueError("cu_seqlens must have 2 or more offsets: one more than sequences")
    return untraced(_kernel)(form, k.dtype, key_size, value_shape[3], v_first, k.device, name)


@cache
def _kernel(
    form: Callable[..., DeltaRule],
    dtype: torch.dtype,
    key_size: int,
    value_size: int,
    v_first: bool,
    device: torch.device,
    name: str,
) -> Kernel:
    if dtype not in _DTYPES:
        raise TypeError(f"k must be {' or '.join(map(str, _DTYPES))}, got {dtype}")
    for label, size in (("k", key_size), (name, value_size)):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ValueError(f"the head size of {label} must be 1 to {MAX_HEAD_SIZE}, got {size}")
    variant = form(_DTYPES[dtype], key_size, value_size, bool(v_first))
    if isinstance(variant, Chunked) and variant.suits_hopper and backend_for(device) is CUDA:
        variant = replace(variant, portable=not _can_use_hopper(variant, device))
    binding, state_dtype = load(variant, device), torch_dtype(variant.state_dtype)
    return Kernel(variant, binding, monitor_of(device), state_dtype, device)


def _can_use_hopper(variant: Chunked, device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device) != (9, 0):
        return False
    try:
        load(variant, device).library.path(device)
    except UnsupportedToolchain:  # not prebuilt, and there is no nvcc
        return False
    return True


def wants_gradient(tensors: tuple[object, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
