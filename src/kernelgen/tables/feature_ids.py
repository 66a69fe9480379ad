"""Reads the ids of one feature, in any form. Its unpooled rows are given back in that form."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernelgen.tables.offsets import from_lengths
from kernelgen.torch_compat.nested import jagged, jagged_like, jagged_parts

_INDEX_TYPES = (torch.int64, torch.int32)


@dataclass(slots=True)
class FeatureIds:
    ids: Tensor  # flat
    weights: Tensor | None
    offsets: Tensor | None  # None if all bags have one length
    given: Any

    @property
    def bag_count(self) -> int:
        return self.even_shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    @property
    def even_shape(self) -> tuple[int, int]:
        """The number of bags, and the length of each."""
        bags = self.given.shape[0] if self.given.ndim else 1
        return bags, self.ids.shape[0] // bags if bags else 0

    def shaped(self, rows: Tensor) -> Tensor:
        if self.offsets is None:
            return rows.view(*self.given.shape, rows.shape[1])
        if self.given is self.ids:
            return rows
        if isinstance(self.given, Tensor) and jagged_parts(self.given) is not None:
            return jagged_like(self.given, rows)
        return jagged(rows, self.offsets)


def read_ids(
    name: str, given: Any, offsets: object, lengths: object, weights: object, pools: bool
) -> FeatureIds:
    subject = f"feature {name!r}"
    if (parts := _own_bags(subject, given)) is not None:
        if offsets is not None or lengths is not None:
            raise TypeError(f"{subject} has offsets of its own, so it takes no offsets or lengths")
        ids, bounds, own_weights = parts
        check_indices(f"the ids of {subject}", ids)
        return FeatureIds(
            ids, sample_weights_for(subject, ids, weights, own_weights), bounds, given
        )
    if offsets is not None or lengths is not None:
        check_flat(f"the ids of {subject}", given)
        check_indices(f"the ids of {subject}", given)
        bounds = given_offsets(f" of {subject}", offsets, lengths)
        return FeatureIds(given, sample_weights_for(subject, given, weights), bounds, given)
    _check_index_type(f"the ids of {subject}", given)
    if pools and given.ndim not in (1, 2):
        raise ValueError(f"to be pooled, {subject} must be [B] or [B, L], got {list(given.shape)}")
    flat_weights = sample_weights_for(subject, given, weights)
    if flat_weights is not None:
        flat_weights = flat_weights.flatten()
    return FeatureIds(given.flatten(), flat_weights, None, given)


def given_offsets(owner: str, offsets: object, lengths: object) -> Tensor:
    if lengths is None:
        bounds = check_indices(f"offsets{owner}", offsets)
        if not bounds.shape[0]:
            raise ValueError(f"offsets{owner} must have an entry more than there are bags; got 0")
        return bounds
    if offsets is not None:
        raise TypeError(f"give the offsets or the lengths{owner}, but not both")
    return from_lengths(check_indices(f"lengths{owner}", lengths))


def torchrec_offsets(batch: Any) -> Tensor:
    """Its own `offsets()` would run an operator of FBGEMM's, and write the result into it."""
    offsets: Tensor | None = batch.offsets_or_none()
    return from_lengths(batch.lengths().flatten()) if offsets is None else offsets


def sample_weights_for(
    subject: str, ids: Tensor, weights: object, own: Tensor | None = None
) -> Tensor | None:
    """In the shape of `ids`. They are those given, or those that came with the ids."""
    if weights is None and own is None:
        return None
    if weights is not None and own is not None:
        raise TypeError(f"{subject} has weights of its own, so it takes no per_sample_weights")
    weights = own if weights is None else weights
    if not isinstance(weights, Tensor):
        kind = type(weights).__name__
        raise TypeError(f"per_sample_weights of {subject} must be a tensor, got {kind}")
    if (parts := _own_bags(f"per_sample_weights of {subject}", weights)) is not None:
        is_jagged = jagged_parts(weights) is not None
        weights = weights.values() if is_jagged and weights.requires_grad else parts[0]
    if weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights of {subject} must have the shape of its ids, {list(ids.shape)}; "
            f"got {list(weights.shape)}"
        )
    return weights


def check_flat(subject: str, ids: Tensor) -> None:
    if ids.ndim != 1:
        raise ValueError(
            f"with offsets or lengths, {subject} must be 1-D, got shape {list(ids.shape)}. To "
            "leave the padding out of [B, L] ids, give their table a padding_id"
        )


def check_indices(subject: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{subject} must be a tensor, got {type(tensor).__name__}")
    _check_index_type(subject, tensor)
    if tensor.ndim != 1:
        raise ValueError(f"{subject} must be 1-D, got {tensor.ndim} dimensions")
    return tensor


def _check_index_type(subject: str, tensor: Tensor) -> None:
    if tensor.dtype not in _INDEX_TYPES:
        raise TypeError(f"{subject} must be int32 or int64, got {tensor.dtype}")


def _own_bags(subject: str, given: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The values, offsets and weights of a nested tensor, or of TorchRec's `JaggedTensor`."""
    if not isinstance(given, Tensor):
        if not hasattr(given, "offsets_or_none") or hasattr(given, "keys"):
            raise TypeError(
                f"the ids of {subject} must be a tensor, got {type(given).__name__}. Any offsets "
                "or lengths are arguments of their own"
            )
        return given.values(), torchrec_offsets(given), given.weights_or_none()
    if (parts := jagged_parts(given)) is not None:
        if parts[2] is not None:
            raise ValueError(f"{subject} is a nested tensor with holes; call contiguous() on it")
        return parts[0], parts[1], None
    if not given.is_nested:
        return None
    bags = given.unbind()  # the host has the sizes of torch's older layout
    offsets = torch.tensor([0, *accumulate(map(len, bags))], device="cpu")
    return torch.cat(bags), offsets.to(given.device, non_blocking=given.is_cuda), None
