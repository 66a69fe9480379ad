"""FBGEMM's moving averages, for a caller who applies one by hand, with settings of their own.

The optimizers that keep such an average apply theirs in a kernel, before a lookup.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kernelgen.fbgemm.enums import StepMode

_VALUES_AT_ONCE = 1 << 24


def average_halves(tables: Sequence[Tensor], step: int, mode: Mapping[str, float]) -> None:
    """If it is due, move the second half of each row towards the first."""
    if odd := [table.shape[1] for table in tables if table.shape[1] % 2]:
        raise ValueError(f"ema_inplace needs rows of two equal halves, but a dim is {odd[0]}")
    if step % int(mode["step_ema"]) or step < int(mode["step_start"]):
        return
    for rows in _pieces(tables):
        first, second = rows.chunk(2, dim=1)
        second.copy_(second.float().lerp(first.float(), mode["step_ema_coef"]))


def average_and_swap(
    tables: Sequence[Tensor], averages: Sequence[Tensor], step: int, mode: Mapping[str, float]
) -> None:
    """Whichever is due: take the weights into their averages, and replace them by those."""
    takes, swaps = (step % int(mode[name]) == 0 for name in ("step_ema", "step_swap"))
    kept = mode["step_ema_coef"] if step > int(mode["step_start"]) else 0.0
    resets = takes and StepMode(int(mode["step_mode"])) is StepMode.NONE
    for rows, average in zip(_pieces(tables), _pieces(averages), strict=True):
        if takes:
            average.copy_(average.float().lerp(rows.float(), 1 - kept))
        if swaps:
            rows.copy_(average)
        if resets:
            average.zero_()


def _pieces(tables: Sequence[Tensor]) -> Iterator[Tensor]:
    """So that a table need not fit the device in fp32."""
    for table in tables:
        yield from torch.split(table, max(1, _VALUES_AT_ONCE // table.shape[1]))
