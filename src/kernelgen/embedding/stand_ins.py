"""Fused tables have no `.grad`. This is how `GradScaler` and `zero_grad()` still reach them."""

import sys
import traceback
from collections.abc import Callable

import torch
from torch import Tensor, nn


class Carrier(nn.Parameter):
    """The optimizer's only parameter, which `GradScaler` inspects and unscales.

    Its gradient is 1, or NaN if a recorded gradient is not finite. Once unscaled, it is the factor
    for the update kernel. It is made when first read, since that costs a pass over the gradients.
    """

    gradients: Callable[[], list[Tensor]]
    factor: Tensor | None = None

    @property
    def grad(self) -> Tensor | None:
        # To anyone else, such as gradient clipping, the factor would pass for a gradient of 1.
        if not isinstance(sys._getframe(1).f_locals.get("self"), torch.amp.GradScaler):
            return None
        if self.factor is None and (gradients := self.gradients()):
            extremes = [end for each in gradients if each.numel() for end in each.aminmax()]
            one = torch.ones(1, dtype=torch.float32, device=gradients[0].device)
            self.factor = sum((0 * extreme for extreme in extremes), one)
        return self.factor

    @grad.setter
    def grad(self, factor: Tensor | None) -> None:
        self.factor = factor


def is_in_zero_grad() -> bool:
    """`Module.zero_grad` has no hook, and skips parameters that have no `.grad`.

    A stand-in parameter would not do: a dense optimizer's `zero_grad()` would clear it too.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code is nn.Module.zero_grad.__code__ for frame, _ in frames)
