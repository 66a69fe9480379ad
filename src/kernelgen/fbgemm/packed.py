"""Flat views."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flat_view(parts: Sequence[Tensor]) -> Tensor | None:
    """One flat view of contiguous tensors, if they lie back to back in one storage."""
    first, count = parts[0], 0
    for part in parts:
        in_place = part.storage_offset() == first.storage_offset() + count
        if part.numel() and not (in_place and part.untyped_storage() is first.untyped_storage()):
            return None
        count += part.numel()
    return first.as_strided((count,), (1,))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A flat view if there is one, or else a copy, which is on the host if any part is."""
    if (view := flat_view(parts)) is not None:
        return view
    if any(part.is_cpu for part in parts):
        parts = [part.cpu() for part in parts]
    return torch.cat([part.flatten() for part in parts])
