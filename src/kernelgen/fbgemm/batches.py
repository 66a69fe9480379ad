"""What FBGEMM's forward does around a lookup: masks, clipping and placed outputs."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.tables.variable_batch import flatten
from kernelgen.torch_compat.amp import current_scale


def features_of_ids(count: int, offsets: Tensor, features: int, batch_sizes: Any) -> Tensor:
    """The number of each id's feature."""
    if batch_sizes is None:
        bag_ends = [(len(offsets) - 1) // features * feature for feature in range(1, features)]
    else:
        sizes = flatten(batch_sizes, features)
        bag_ends = list(accumulate(sizes, initial=0))[:: len(sizes) // features][1:-1]
    positions = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets[bag_ends], positions, right=True)


def with_feature_mask(
    weights: Tensor, requires_grad: Tensor, offsets: Tensor, features: int, batch_sizes: Any
) -> Tensor:
    """The same sample weights, but those of features marked 0 get a gradient of 0."""
    if requires_grad.shape != (features,):
        raise ValueError(
            f"feature_requires_grad must have shape [{features}], got {list(requires_grad.shape)}"
        )
    feature = features_of_ids(len(weights), offsets, features, batch_sizes)
    return weights.where(requires_grad.to(weights.device)[feature] != 0, weights.detach())


def clip_gradient(output: Tensor, limit: float, scaler: GradScaler | None) -> None:
    """The optimizer clips for the tables only, and FBGEMM for the sample weights too."""

    def clipped(gradient: Tensor) -> Tensor:
        if scaler is None or (scale := current_scale(scaler)) is None:
            return gradient.clamp(-limit, limit)
        bound = (limit * scale).to(gradient)
        # An overflow stays as it is, so that the scaler learns of it.
        return gradient.clamp(-bound, bound).where(gradient.isfinite(), gradient)

    if output.requires_grad:
        output.register_hook(clipped)  # type: ignore[no-untyped-call]


def scatter_blocks(
    blocks: Tensor, batch_sizes: list[list[int]], dims: list[int], output: Tensor, starts: Tensor
) -> Tensor:
    """Write the block of each rank and feature at `starts[rank, feature]` of `output`."""
    sizes = (torch.tensor(batch_sizes).T * torch.tensor(dims)).to(blocks.device)
    if starts.shape != sizes.shape:
        raise ValueError(
            f"vbe_output_offsets must be {list(sizes.shape)}, got {list(starts.shape)}"
        )
    sizes = sizes.flatten()
    shifts = starts.flatten().to(sizes) - (sizes.cumsum(0) - sizes)
    places = shifts.repeat_interleave(sizes, output_size=len(blocks))
    places += torch.arange(len(blocks), device=blocks.device)
    # The caller's own tensor stays out of the graph, so that it can serve the next step too.
    target = output if output.requires_grad else output.detach()
    return target.view(-1).index_copy_(0, places, blocks).view(output.shape)
