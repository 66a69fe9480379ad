"""Puts margins around a kernel's tensors, so that a stray access shows, and harms nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kernelgen.runtime import kernel_cache, memory
from kernelgen.testing.report import Mistake

MARGIN = 64 << 10  # in bytes: more than the threads of one block cover
_POISON = 0xFF  # a NaN in every float, and -1 in an integer
_CANARY = 0x5A  # for margins that a kernel might overwrite with a NaN that it had read


class _TorchWith:
    """torch with another `empty`, for the one module that allocates for kernels."""

    def __init__(self, empty: Callable[..., Tensor]) -> None:
        self.empty = empty

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class Guard:
    """Makes the tensors of a call on one device."""

    def __init__(self, device: torch.device, margin: int) -> None:
        self.device, self._margin = device, margin
        self._watched: list[tuple[str, Tensor, int]] = []

    def copy_of(self, tensor: Tensor, name: str, is_written: bool = False) -> Tensor:
        """With the same strides."""
        copy = self._like(tensor, self.device, name, _CANARY if is_written else _POISON)
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        copy[distinct] = tensor.detach()[distinct]
        return copy

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Inside, the results and workspaces that bindings allocate are poisoned, and watched."""
        with patch.object(memory, "torch", _TorchWith(self._empty)):
            try:
                yield
            finally:
                kernel_cache.clear()  # bound kernels keep their allocators

    def verify(self) -> None:
        """Raises if anything that was made since the last time has been overrun."""
        watched, self._watched = self._watched, []
        for name, block, filling in watched:
            before, after = block[: self._margin], block[len(block) - self._margin :]
            for side, margin in (("before the start", before), ("past the end", after)):
                if count := int((margin != filling).sum()):
                    raise Mistake(f"a kernel wrote {count:,} bytes {side} of {name}")

    def _empty(self, *sizes: Any, **options: Any) -> Tensor:
        plain = torch.empty(*sizes, **options)
        if plain.numel():
            name = f"a result or workspace of shape {list(plain.shape)}"
            return self._like(plain, plain.device, name, _CANARY)
        vars(plain)["new_empty"] = partial(self._empty, dtype=plain.dtype, device=plain.device)
        return plain

    def _like(self, tensor: Tensor, device: torch.device, name: str, filling: int) -> Tensor:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        end = self._margin + count * tensor.itemsize
        block = torch.full((end + self._margin,), filling, dtype=torch.uint8, device=device)
        block[self._margin : end] = _POISON
        self._watched.append((name, block, filling))
        made = torch.zeros(0, dtype=tensor.dtype, device=device)
        start = self._margin // tensor.itemsize
        return made.set_(block.untyped_storage(), start, tensor.shape, tensor.stride())
