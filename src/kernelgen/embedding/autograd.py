"""The ways that an eager lookup joins the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.recorder import Recorder
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.torch_compat.autograd import applier, backward_keeps_graph
from kernelgen.torch_compat.tracing import only_inlined

# From a batch and the positions of some parameters, to their gradients.
TableGradients = Callable[[Batch, tuple[int, ...]], Sequence[Tensor]]


class RecordGradient(torch.autograd.Function):
    """Hands the output's gradient to a fused optimizer. `anchor` only keeps the node alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, result: tuple[Tensor, SavedLookup, Recorder]) -> Tensor:
        output, ctx.saved, ctx.recorder = result
        ctx.tables = result[2].recorded
        return output

    @staticmethod
    @only_inlined
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.recorder.record(Batch.of(_take_saved(ctx), gradient, ctx.tables))
        return None, None


class TableGradient(torch.autograd.Function):
    """Gives an ordinary gradient to each table that requires one. Others may be passed as None."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        saved: SavedLookup,
        compute: TableGradients,
        *tables: Tensor | None,
    ) -> Tensor:
        ctx.saved, ctx.compute = saved, compute
        ctx.mark_dirty(output)  # or it would come back as a view that cannot be changed in place
        return output

    @staticmethod
    @once_differentiable
    @only_inlined
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        wanted = tuple(index for index, is_needed in enumerate(needed) if is_needed)
        found = iter(ctx.compute(Batch.of(_take_saved(ctx), gradient), wanted))
        return gradient, None, None, *(next(found) if is_needed else None for is_needed in needed)


class SampleWeightGradient(torch.autograd.Function):
    """A node of its own after the tables', so that it can run without them."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        sample_weights: Tensor,
        saved: SavedLookup,
        compute: Callable[[SavedLookup, Tensor], Tensor],
    ) -> Tensor:
        ctx.saved, ctx.compute = saved, compute
        ctx.mark_dirty(output)
        return output

    @staticmethod
    @once_differentiable
    @only_inlined
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.contiguous()  # once, for both nodes
        return gradient, ctx.compute(_take_saved(ctx), gradient), None, None


record_gradient = applier(RecordGradient)
table_gradient = applier(TableGradient)
sample_weight_gradient = applier(SampleWeightGradient)


def _take_saved(ctx: Any) -> SavedLookup:
    """As torch frees a node's saved tensors, so that a loss that is kept does not keep the ids."""
    saved: SavedLookup | None = ctx.saved
    if saved is None:
        raise RuntimeError(
            "backward has already run through this lookup, and freed its ids. To run it a second "
            "time, pass retain_graph=True the first time"
        )
    if not backward_keeps_graph():
        ctx.saved = None
    return saved
