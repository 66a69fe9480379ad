"""Takes jagged nested tensors apart and makes them. The public ways go through a slow dispatch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nested._internal.nested_tensor import NestedTensor

from kernelgen.torch_compat.autograd import applier
from kernelgen.torch_compat.tracing import is_tracing


def jagged_parts(tensor: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Its values, offsets and any lengths, unseen by autograd. None if it is not jagged."""
    if is_compiling():
        is_jagged = tensor.layout == torch.jagged
        return (tensor.values(), tensor.offsets(), tensor.lengths()) if is_jagged else None
    if "_ragged_idx" not in (own := vars(tensor)):
        return None
    return own["_values"], own["_offsets"], own["_lengths"]


def jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """`nested_tensor_from_jagged`, for values that are not used otherwise."""
    if is_tracing():
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    return _around(values, offsets, {})


def jagged_like(model: Any, values: Tensor) -> Tensor:
    """It keeps the least and greatest length, for which attention would wait for the device."""
    if is_tracing():
        least, most = model._maybe_min_seqlen, model._maybe_max_seqlen
        return torch.nested.nested_tensor_from_jagged(values, model.offsets(), None, 1, least, most)
    return _around(values, model._offsets, dict(model._metadata_cache))


def _around(values: Tensor, offsets: Tensor, known_lengths: dict[str, Tensor]) -> Tensor:
    """Not as a view of the values, which takes torch two to four times as long to make."""
    if values.requires_grad:
        return _nest(values, offsets, known_lengths)
    return NestedTensor(values, offsets, _metadata_cache=known_lengths)


class _Nest(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor, offsets: Tensor, known: dict[str, Tensor]) -> Tensor:
        return _around(values.detach(), offsets, known)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.values(), None, None


_nest = applier(_Nest)
