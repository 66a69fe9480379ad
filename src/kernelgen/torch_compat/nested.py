"""The parts of a jagged nested tensor. Its public accessors go through Python's dispatch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling


def jagged_parts(tensor: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Its values, offsets and any lengths, unseen by autograd. None if it is not jagged."""
    if is_compiling():
        is_jagged = tensor.layout == torch.jagged
        return (tensor.values(), tensor.offsets(), tensor.lengths()) if is_jagged else None
    if "_ragged_idx" not in (own := vars(tensor)):
        return None
    return own["_values"], own["_offsets"], own["_lengths"]


def jagged_like(model: Any, values: Tensor) -> Tensor:
    """It keeps the least and greatest length, for which attention would wait for the device."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        model.offsets(),
        min_seqlen=model._maybe_min_seqlen,
        max_seqlen=model._maybe_max_seqlen,
    )
