"""Makes, joins and reorders offsets on their own device, without waiting for it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from kernelgen.runtime.devices import is_capturing
from kernelgen.runtime.streams import stream_getter
from kernelgen.torch_compat.tracing import is_tracing

# For each feature, its number of bags, and the number of ids in every one of them.
Shapes = tuple[tuple[int, int], ...]

_REFUSED = -1  # an offset that every lookup reports


def can_read(tensor: Tensor) -> bool:
    """Whether the host can look at its values at no cost."""
    return tensor.is_cpu and not is_tracing()


def even_offsets(shapes: Shapes, device: torch.device) -> Tensor:
    """The result may be shared, so nothing may write to it."""
    if is_tracing() or is_capturing(device):
        return _even_offsets(shapes, device)
    return _remembered(shapes, device, stream_getter(device)())


@lru_cache(maxsize=16)
def _remembered(shapes: Shapes, device: torch.device, stream: torch.Stream | None) -> Tensor:
    """Only the stream that wrote them reads them, so that they can be freed at any time."""
    return _even_offsets(shapes, device)


def _even_offsets(shapes: Shapes, device: torch.device) -> Tensor:
    parts: list[Tensor] = []
    first = 0
    for bags, length in shapes:
        parts.append(torch.arange(1 if parts else 0, bags + 1, device=device) * length + first)
        first += bags * length
    return concatenated(parts)


def from_lengths(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths, (1, 0)).cumsum(0)


def joined(offsets: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """The offsets of several features as one batch's. `counts` are their numbers of ids.

    Those that do not run from 0 to their count would take ids from a neighbour, unseen. So they
    are made such that the lookup refuses them.
    """
    firsts = [0, *accumulate(counts)][:-1]
    limits = _on_device([*counts, *firsts], offsets[0].device).view(2, -1, 1)
    if all(each.shape == offsets[0].shape for each in offsets):
        groups = [(torch.stack(list(offsets)), limits)]
    else:
        groups = [(each[None], limits[:, at]) for at, each in enumerate(offsets)]
    parts = [limits.new_zeros(1)]
    for rows, (count, first) in groups:
        is_wrong = (rows[:, :1] != 0) | (rows[:, -1:] != count)
        parts.append((rows[:, 1:] + first).masked_fill_(is_wrong, _REFUSED).flatten())
    return torch.cat(parts)


def evened(offsets: Tensor, sizes: Sequence[int]) -> Tensor:
    """Add empty bags after each feature's `sizes`, until all have as many."""
    parts, most = [offsets[:1]], max(sizes)
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        parts += [offsets[end - size + 1 : end + 1], offsets[end].expand(most - size)]
    return torch.cat(parts)


def id_counts(offsets: Tensor, sizes: Sequence[int], total: int) -> list[int]:
    """The number of ids of each feature, from its number of bags. This waits for the device."""
    bounds: list[int] = torch.stack([offsets[at] for at in (0, *accumulate(sizes))]).tolist()
    counts = [bounds[at + 1] - bounds[at] for at in range(len(sizes))]
    if not is_tracing() and (bounds[0] != 0 or bounds[-1] != total or min(counts) < 0):
        raise ValueError(
            f"offsets must start at 0, never decrease, and end at the number of ids, {total}; "
            f"between the features they are {bounds}"
        )
    return counts


def reordered(
    offsets: Tensor,
    sizes: Sequence[int],
    order: Sequence[int],
    total: int,
    counts: Sequence[int] | None,
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The offsets of the features in `order`, and what takes their ids from all `total` of them.

    It waits for the device only if some are left out, and the host lacks the `counts` of ids.
    """

    def picked(values: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        parts = values.split_with_sizes(lengths)
        return [parts[at] for at in order]

    new = torch.cat([offsets[:1], *picked(offsets.diff(), sizes)]).cumsum(0)
    if counts is None and can_read(offsets):
        counts = id_counts(offsets, sizes, total)
    if counts is not None:
        return new, lambda values: torch.cat(picked(values, counts))
    count = total if len(order) == len(sizes) else new[-1].clamp(0, total).item()
    positions = torch.arange(count, device=offsets.device)
    shifts = torch.cat(picked(offsets[:-1], sizes)) - new[:-1]
    sources = positions + shifts[torch.searchsorted(new[1:-1], positions, right=True)]
    sources = sources.clamp_(0, total - 1)  # bad offsets are for the lookup to report
    return new, lambda values: values[sources]


def concatenated(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _on_device(numbers: list[int], device: torch.device) -> Tensor:
    if is_tracing() or is_capturing(device):  # a graph cannot hold a copy from the host
        return torch.stack([torch.full((), x, dtype=torch.int64, device=device) for x in numbers])
    # A GPU's driver has read ordinary host memory by the time that even such a copy returns.
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=device.type == "cuda")
