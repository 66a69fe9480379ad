"""Keeps the ranks' `GradScaler`s at one scale, since a shard sums gradients from all of them.

Only the rank that holds a table sees its gradient overflow, so after backward it tells the others.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler

from kernelgen.optim import FusedOptimizer
from kernelgen.torch_compat.amp import current_scale, overflow_so_far, report_overflow
from kernelgen.torch_compat.autograd import after_backward


def share_overflows(
    lookup: nn.Module,
    optimizers: Sequence[FusedOptimizer],
    scaler: GradScaler,
    group: dist.ProcessGroup,
) -> None:
    """Every rank runs every lookup, even one of which it has no shard."""

    def share() -> None:
        if (scale := current_scale(scaler)) is not None:
            found = overflow_so_far(scaler, scale.device)
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
            report_overflow(scaler, group, found.clamp(max=1))
            if found.item():
                count_alike(scale.device)

    def count_alike(device: torch.device) -> None:
        """A step counts unless every shard skipped it, since a checkpoint has one count a table."""
        counts = [each.step_count for each in optimizers]
        latest = torch.tensor(max(counts, default=0), device=device)
        dist.all_reduce(latest, dist.ReduceOp.MAX, group)
        for each in optimizers:
            each.step_count = int(latest)

    def watch(module: nn.Module, inputs: object, output: Tensor) -> None:
        if output.requires_grad:
            # It is queued twice over, so that it runs after the updates that this pass queues.
            output.register_hook(lambda _: after_backward(lambda: after_backward(share)))  # type: ignore[no-untyped-call]

    lookup.register_forward_hook(watch)
