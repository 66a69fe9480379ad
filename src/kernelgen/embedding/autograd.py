"""The two ways that a lookup joins the autograd graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgen.embedding.batch import Batch, Trail
from kernelgen.embedding.lookup import Lookups
from kernelgen.embedding.update import Updates
from kernelgen.genscript import spec
from kernelgen.genscript.operators.embedding import Accumulate
from kernelgen.runtime.memory import allocate

Result = tuple[Tensor, Trail]


class RecordGradient(torch.autograd.Function):
    """Hands the output's gradient to a fused optimizer. `anchor` only keeps the node alive."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, result: Result, record: Callable[[Batch], None]
    ) -> Tensor:
        output, ctx.trail = result
        ctx.record = record
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.record(Batch.of(ctx.trail, gradient))
        return None, None, None


class DenseGradient(torch.autograd.Function):
    """Gives each table an ordinary gradient."""

    @staticmethod
    def forward(ctx: Any, result: Result, updates: Updates, *tables: Tensor) -> Tensor:
        output, ctx.trail = result
        ctx.updates = updates
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, device = ctx.updates.lookups.layout, gradient.device
        sums = [
            allocate((each.weight_count,), each.dtype, device).zero_() for each in layout.groups
        ]
        ctx.updates.run(
            Batch.of(ctx.trail, gradient),
            [[flat] for flat in sums],
            settings=torch.empty(len(layout.tables), 0, dtype=torch.float64, device=device),
            clock=torch.zeros(2, dtype=torch.int64, device=device),
        )
        places = map(layout.locate, range(len(layout.tables)))
        return None, None, *(place.elements(sums[group]) for group, place in places)


def gradient_updates(lookups: Lookups) -> Updates:
    return Updates(lookups, spec.parsed(Accumulate), range(len(lookups.layout.tables)))
