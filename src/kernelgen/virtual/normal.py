"""Fills a host table with N(0, 1). torch's generator takes 20 s for 16 GB, on one thread."""

import math

import torch
from torch import Tensor

from kernelgen.genscript.backends import CPU
from kernelgen.genscript.operators.virtual import Caching
from kernelgen.runtime.loader import load_for

_LARGE = 1 << 24  # a smaller table gets the numbers that a `Table` would
_ROW, _ROWS_AT_ONCE = 1024, 256  # so that a piece stays in the processor's cache
_PIECE_ON_GPU = 1 << 26


def fill_normal(weights: Tensor, device: torch.device) -> None:
    """It follows `torch.manual_seed`. `device` is that of the table's module."""
    flat = weights.view(-1)
    if len(flat) < _LARGE:
        flat.normal_()
    elif device.type not in ("cpu", "meta"):
        for piece in torch.split(flat, _PIECE_ON_GPU):
            piece.copy_(torch.randn(len(piece), device=device))
    else:
        draw, seed = load_for(Caching(), CPU).draw, int(torch.randint(2**62, (), device="cpu"))
        rows = torch.arange(_ROWS_AT_ONCE * torch.get_num_threads(), device="cpu")
        for number, piece in enumerate(torch.split(flat, len(rows) * _ROW)):
            uniform = draw(rows + number * len(rows), _ROW, seed, 0.5, 0.5, True)  # never 0 or 1
            piece.copy_(_box_muller(uniform).view(-1)[: len(piece)])


def _box_muller(uniform: Tensor) -> Tensor:
    """In place, within each row."""
    left, right = uniform.chunk(2, dim=1)
    radius, angle = left.log().mul_(-2).sqrt_(), right * (2 * math.pi)
    torch.mul(angle.cos(), radius, out=left)
    torch.mul(angle.sin_(), radius, out=right)
    return uniform
