"""Fills a host table with N(0, 1). One generator would take 20 s for 16 GB."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kernelgen.tables.filling import fill

_PIECE = 1 << 24  # a table of one piece gets the numbers that a `Table` would


def fill_normal(weights: Tensor) -> None:
    """It follows `torch.manual_seed`, on any number of threads."""
    if weights.numel() <= _PIECE:
        fill(weights, Tensor.normal_)
        return
    # A generator takes 32 bits of its seed, so seeds drawn one by one might repeat.
    first_seed = int(torch.randint(2**32, (), device="cpu"))

    def fill_piece(number: int, piece: Tensor) -> None:
        generator = torch.Generator().manual_seed(first_seed + number)
        fill(piece, lambda values: values.normal_(generator=generator))

    pieces = torch.split(weights.view(-1), _PIECE)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(fill_piece, range(len(pieces)), pieces))
