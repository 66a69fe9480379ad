"""Draws a table's weights with torch's samplers, which have no kernels for fp8."""

from collections.abc import Callable

import torch
from torch import Tensor

_PIECE = 1 << 24  # values that are drawn in fp32 at a time


def fill(weights: Tensor, sampler: Callable[[Tensor], Tensor]) -> None:
    """`sampler` works in place, as `Tensor.normal_` does."""
    if weights.itemsize > 1:
        sampler(weights)
        return
    for piece in torch.split(weights.view(-1), _PIECE):
        piece.copy_(sampler(torch.empty_like(piece, dtype=torch.float32)))
