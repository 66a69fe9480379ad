"""Fused tables have no `.grad`. These parameters answer for them to torch's own utilities."""

import sys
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
        if self.factor is None and (gradients := self.gradients()):
            extremes = [end for each in gradients if each.numel() for end in each.aminmax()]
            one = torch.ones(1, dtype=torch.float32, device=gradients[0].device)
            self.factor = sum((0 * extreme for extreme in extremes), one)
        return self.factor

    @grad.setter
    def grad(self, factor: Tensor | None) -> None:
        self.factor = factor


class ZeroGradListener(nn.Parameter):
    """An empty parameter of the module, by which `zero_grad()` on any parent reaches the optimizer.

    `Module.zero_grad` has no hook: it only reads each parameter's `grad`. So does a dense
    optimizer's, which must not discard our batches, and only the caller tells the two apart.
    """

    notify: Callable[[], None]

    @property
    def grad(self) -> None:
        if sys._getframe(1).f_code is nn.Module.zero_grad.__code__:
            self.notify()

    @grad.setter
    def grad(self, _: Tensor | None) -> None:
        pass
