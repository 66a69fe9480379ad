"""Sends each rank's batches to every other, and joins them in the order of the ranks.

A rank's message is bytes: a few int64 words that describe each batch, then the batches' tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from kernelgen.embedding.batch import Batch, merge
from kernelgen.runtime.checks import FLOAT_TYPES
from kernelgen.runtime.faults import FaultRecord
from kernelgen.tables.layout import Layout
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.virtual.cache import Ids

_PARTS = ("entries", "routes", "winners", "ids")
_TYPES = (torch.int64, torch.int32, *FLOAT_TYPES)
_WORD = 8  # bytes. Every tensor starts at a multiple of it
_ABSENT = -1
_BROADCAST_VALUES = 1 << 26  # at a time, since a host table's pass through the device


def gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's tensor, stacked."""
    gathered = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(gathered), own, group)
    return gathered


def broadcast(tensor: Tensor, device: torch.device, group: dist.ProcessGroup | None) -> None:
    """Give it the first rank's values, by way of `device`."""
    for part in torch.split(tensor.view(-1), _BROADCAST_VALUES):
        moved = part.to(device)
        dist.broadcast(moved.view(torch.uint8), group=group, group_src=0)  # gloo has no fp8
        part.copy_(moved)


def average_bucket(
    group: dist.ProcessGroup,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP. It gathers a sparse gradient, which NCCL cannot reduce."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    if not (own := bucket.buffer()).is_sparse:
        return allreduce_hook(group, bucket)
    own = own.coalesce()
    counts = gather(torch.tensor(len(own.values()), device=own.device), group).tolist()
    rows, values = (_joined(each, counts, group) for each in (own.indices()[0], own.values()))
    average = torch.sparse_coo_tensor(
        rows[None], values.div_(len(counts)), own.shape, check_invariants=False
    )
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(average)
    return future


def _joined(own: Tensor, counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor, one after another. `counts` are their lengths."""
    padded = own.new_empty(max(counts), *own.shape[1:])
    padded[: len(own)] = own
    parts = zip(gather(padded, group), counts, strict=True)
    return torch.cat([part[:count] for part, count in parts])


class Message:
    """`batches` are this rank's, each with the tables that it is still a gradient of."""

    def __init__(self, batches: Sequence[tuple[Batch, frozenset[int]]], layout: Layout) -> None:
        self._layout, self._every_table = layout, frozenset(range(len(layout)))
        words, self._tensors = [len(batches)], []
        for batch, tables in batches:
            others = self._every_table - tables
            words += len(others), *others
            for tensor in (batch.gradient, *(getattr(batch.saved, name) for name in _PARTS)):
                if tensor is None:
                    words += _ABSENT, 0
                else:
                    words += _TYPES.index(tensor.dtype), tensor.numel()
                    self._tensors.append(tensor.view(-1))
        self._tensors.insert(0, torch.tensor(words, device="cpu"))
        self.word_count = len(words)
        self.size = sum(_padded(each.nbytes) for each in self._tensors)

    def exchange(
        self, most_words: int, size: int, group: dist.ProcessGroup | None, faults: FaultRecord
    ) -> list[Batch]:
        """The average of the ranks' gradients. The first two are the largest of any rank's.

        The n-th batches of all ranks become one, as if one process had looked them up together.
        """
        own, start = torch.empty(size, dtype=torch.uint8, device=self._layout.device), 0
        for tensor in self._tensors:
            own[start : start + tensor.nbytes].view(tensor.dtype).copy_(tensor)
            start += _padded(tensor.nbytes)
        messages = gather(own, group)
        descriptions = messages[:, : most_words * _WORD].view(torch.int64).tolist()
        alike: dict[tuple[int, frozenset[int]], list[Batch]] = {}
        for message, words in zip(messages, descriptions, strict=True):
            for number, batch in enumerate(self._unpack(message, words, faults)):
                alike.setdefault((number, batch.tables), []).append(batch)
        return [_average(batches, len(messages)) for batches in alike.values()]

    def _unpack(self, message: Tensor, words: list[int], faults: FaultRecord) -> Iterator[Batch]:
        rest, described = iter(words), []
        for _ in range(next(rest)):
            others = [*islice(rest, next(rest))]
            kinds = [(next(rest), next(rest)) for _ in range(1 + len(_PARTS))]
            described.append((others, kinds))
        start = (len(words) - len([*rest])) * _WORD
        for others, kinds in described:
            tensors = {}
            for name, (kind, count) in zip(("gradient", *_PARTS), kinds, strict=True):
                if kind != _ABSENT:
                    size = count * _TYPES[kind].itemsize
                    tensors[name] = message[start : start + size].view(_TYPES[kind])
                    start += _padded(size)
            # With no stamp, a cache finds this rank's own slots from the ids.
            saved = SavedLookup(self._layout, faults, 0, tensors["entries"])
            saved.routes, saved.winners, saved.ids = map(tensors.get, _PARTS[1:])
            yield Batch.of(saved, tensors["gradient"], self._every_table.difference(others))


def _average(batches: list[Batch], ranks: int) -> Batch:
    merged, lookups = merge(batches), [batch.saved for batch in batches]
    if copies := [(each.ids, len(each.entries)) for each in lookups if each.ids is not None]:
        merged.saved.ids = Ids.joined_copy([Ids.of_copy(*each) for each in copies])
    # In fp32, since a small fp16 gradient would underflow.
    average = Batch.of(merged.saved, merged.gradient.float().div_(ranks), batches[0].tables)
    return replace(average, is_merged=True, is_shared=True)


def _padded(size: int) -> int:
    return size + -size % _WORD
