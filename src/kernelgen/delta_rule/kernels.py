"""Checks the sizes that choose a variant, and keeps the kernel that they chose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelgen.delta_rule.faults import monitor_of, raise_fault
from kernelgen.delta_rule.options import Options
from kernelgen.genscript.dtypes import FLOATS
from kernelgen.genscript.operators.delta_rule import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_ROWS,
    MAX_STATES,
    DeltaRule,
)
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import load, runnable, torch_dtype
from kernelgen.runtime.memory import allocate

_DTYPES = {torch_dtype(each): each for each in FLOATS}


@dataclass(frozen=True, slots=True)
class Kernel:
    variant: DeltaRule
    binding: ModuleType
    monitor: FaultMonitor
    state_dtype: torch.dtype
    device: torch.device
    needs_aligned_rows: bool

    def raise_pending(self) -> None:
        """Raise for a kernel that has finished. This never waits unless there is a fault."""
        if self.monitor.mailbox.value:
            raise_fault(self.monitor)

    def settings(self, options: Options) -> dict[str, Any]:
        """The last arguments of every kernel of the whole rule."""
        scale, normalize, beta_limit, _ = options
        return {
            "fault": self.monitor.tensor,
            "scale": float(self.variant.key_size**-0.5 if scale is None else scale),
            "beta_limit": beta_limit,
            "normalize": normalize,
        }

    def new_states(self, values: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        shape = (count_sequences(values, cu_seqlens), values.shape[2], *self.variant.state_shape)
        return allocate(shape, self.state_dtype, self.device)

    def as_rows(self, vectors: Tensor) -> Tensor:
        """Copied if the kernel cannot take them, as when transformers has time as the last axis."""
        if not self.needs_aligned_rows or vectors.dim() != 4:
            return vectors
        batch, token, head, element = vectors.stride()
        if element == 1 and (batch | token | head) % 8 == 0 and vectors.data_ptr() % 16 == 0:
            return vectors
        return vectors.new_empty(vectors.shape).copy_(vectors)

    def as_states(self, states: Tensor | None) -> Tensor | None:
        """A 16-bit or strided initial state is converted. The binding checks the rest."""
        if states is None:
            return None
        if states.dtype is not self.state_dtype and states.dtype in _DTYPES:
            states = states.to(self.state_dtype)
        return states.contiguous()


def count_sequences(values: Tensor, cu_seqlens: Tensor | None) -> int:
    return values.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1


def kernel_for(
    form: Callable[..., DeltaRule],
    k: Tensor,
    values: Tensor,
    cu_seqlens: Tensor | None,
    v_first: bool,
    name: str = "v",
) -> Kernel:
    """`name` is what the caller calls `values`."""
    check_sizes(k, values, cu_seqlens, name)
    return _kernel(form, k.dtype, k.shape[3], values.shape[3], v_first, k.device, name)


def check_sizes(k: Tensor, values: Tensor, cu_seqlens: Tensor | None, name: str = "v") -> None:
    key_shape, value_shape = k.shape, values.shape
    if len(key_shape) != 4 or len(value_shape) != 4:
        raise ValueError(
            f"k and {name} must be [batch, tokens, heads, size], "
            f"got shapes {list(key_shape)} and {list(value_shape)}"
        )
    (batch, tokens, key_heads, _), heads = key_shape, value_shape[2]
    if heads > MAX_HEADS:
        raise ValueError(f"{name} can have up to {MAX_HEADS} heads, got {heads}")
    if not key_heads or heads % key_heads:
        raise ValueError(f"the {heads} heads of {name} must be a multiple of the {key_heads} of k")
    if cu_seqlens is not None:
        if batch != 1:
            raise ValueError(f"cu_seqlens needs a batch of 1 that holds all tokens, got {batch}")
        if cu_seqlens.numel() < 2:
            raise ValueError("cu_seqlens must have 2 or more offsets: one more than sequences")
    if batch * tokens * heads > MAX_ROWS:
        raise ValueError(
            f"tokens times heads can be up to {MAX_ROWS:,}, got {batch * tokens:,} x {heads:,}"
        )
    if (sequences := count_sequences(values, cu_seqlens)) * heads > MAX_STATES:
        raise ValueError(
            f"sequences times heads can be up to {MAX_STATES:,}, got {sequences:,} x {heads:,}"
        )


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
    variant = runnable(form(_DTYPES[dtype], key_size, value_size, bool(v_first)), device)
    binding, state_dtype = load(variant, device), torch_dtype(variant.state_dtype)
    needs_aligned_rows = variant.implementation(backend_for(device)).row_alignment > 1
    return Kernel(variant, binding, monitor_of(device), state_dtype, device, needs_aligned_rows)


def wants_gradient(tensors: tuple[object, ...]) -> bool:
    if is_compiling():  # a tracer cannot follow the quicker way
        tracked = [each.requires_grad for each in tensors if isinstance(each, Tensor)]
        return torch.is_grad_enabled() and any(tracked)
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
