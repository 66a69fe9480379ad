"""A lookup together with the gradient of its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kernelgen.genscript.operators.embedding import MAX_IDS, MAX_OUTPUT, Sort
from kernelgen.runtime.loader import Kernel, bind
from kernelgen.runtime.streams import take_over
from kernelgen.tables.forward import too_large
from kernelgen.tables.layout import Layout
from kernelgen.tables.saved_lookup import LOW_WORD, SavedLookup
from kernelgen.torch_compat.autograd import version_of

_UNIT_SCALE = 0x3F800000  # the bits of 1.0f


@dataclass(slots=True, eq=False)
class Batch:
    saved: SavedLookup
    gradient: Tensor
    tables: frozenset[int]  # those that it is a gradient of
    version_stamp: tuple[int, int]  # the gradient's version and address, when it was recorded
    stream: torch.Stream | None  # the last one to use its tensors
    layout: Layout  # `saved` may be ahead of it, since each backward through a lookup shares that
    stamp: int  # and likewise of this, which is the turn of a cache
    is_merged: bool = False  # of several lookups, so that its ids do not come by feature
    occurrences: Tensor | None = None  # how many ids each entry is the sum of, if not one
    is_shared: bool = False  # with other ranks, which must all get the same bits from it
    # These are made when they are first wanted. Clipping and the update then share them.
    ordered: Tensor | None = None
    squared_norms: Tensor | None = None
    sparse_gradients: list[Tensor] | None = None
    # Earlier batches with their stamps, and the result.
    merged_with: "tuple[list[tuple[Batch, int]], Batch] | None" = None

    @classmethod
    def of(
        cls, saved: SavedLookup, gradient: Tensor, tables: frozenset[int] = frozenset()
    ) -> "Batch":
        gradient = (gradient.detach() if gradient.requires_grad else gradient).contiguous()
        version = version_of(gradient), gradient.data_ptr()
        return cls(
            saved,
            gradient,
            tables,
            version,
            saved.layout.current_stream(),
            saved.layout,
            saved.stamp,
        )

    @property
    def tensors(self) -> list[Tensor]:
        saved = self.saved
        own = (self.gradient, saved.entries, saved.routes, saved.winners, saved.read_scales)
        return [
            each for each in (*own, saved.ids, self.ordered, self.squared_norms) if each is not None
        ]

    def make_ready(self) -> None:
        """Before any use that is later than the backward pass that made it."""
        if (version_of(self.gradient), self.gradient.data_ptr()) != self.version_stamp:
            raise RuntimeError(
                "an output gradient was changed in place between backward and step(). Pass "
                "backward a tensor that is left alone, or call zero_grad() to drop the batch"
            )
        if self.stream is not None:
            stream = self.layout.current_stream()
            if stream is not None and stream is not self.stream:
                take_over(self.tensors, self.stream, stream)
                self.stream = stream

    def follow_lookup(self) -> None:
        """After `saved` has been translated to another layout, or other slots."""
        moved = Batch.of(self.saved, self.gradient.to(self.saved.layout.device))
        self.ordered = self.squared_norms = self.sparse_gradients = self.merged_with = None
        self.gradient, self.version_stamp = moved.gradient, moved.version_stamp
        self.stream, self.layout, self.stamp = moved.stream, moved.layout, moved.stamp

    def sorted_entries(self) -> Tensor:
        if (ordered := self.ordered) is None:
            layout = self.saved.layout
            sort = layout.cache.get((Sort, self.is_merged)) or _bind_sort(layout, self.is_merged)
            ordered = self.ordered = sort(entries=self.saved.entries)
        return ordered

    def kernel_arguments(self) -> dict[str, Tensor | None]:
        """What each kernel that sums gradients by row takes."""
        saved = self.saved
        arguments = {
            "entries": self.sorted_entries(),
            "routes": saved.routes,
            "gradient": self.gradient,
            "fault": saved.faults.tensor,
        }
        if saved.winners is not None:
            arguments["winners"] = saved.winners
        return arguments


def check_step_size(ids: int, outputs: int) -> None:
    if ids > MAX_IDS or outputs > MAX_OUTPUT:
        raise too_large(ids, outputs)


def merge(batches: Sequence[Batch]) -> Batch:
    """One batch whose gradients sum to those of all of them. They have one layout."""
    lookups = [batch.saved for batch in batches]
    ids = sum(saved.entries.numel() for saved in lookups)
    outputs = sum(batch.gradient.numel() for batch in batches)
    check_step_size(ids, outputs)
    is_routed = any(saved.routes is not None for saved in lookups)
    entries, routes = [], []
    first_position = first_output = 0
    for batch, saved in zip(batches, lookups, strict=True):
        if is_routed:
            own_entries, own_routes = _with_routes(saved)
            entries.append(own_entries + first_position)
            routes.append(own_routes.add(first_output, alpha=1 << 32))
        else:
            entries.append(saved.entries + first_output)
        first_position += saved.entries.numel()
        first_output += batch.gradient.numel()
    winners = [saved.winners for saved in lookups if saved.winners is not None]
    joined = SavedLookup(
        lookups[-1].layout,
        lookups[-1].faults,
        lookups[-1].call,
        torch.cat(entries),
        torch.cat(routes) if routes else None,
        torch.cat(winners) if winners else None,
    )
    merged = Batch.of(joined, torch.cat([each.gradient.view(-1) for each in batches]))
    merged.is_merged = True
    return merged


def _bind_sort(layout: Layout, is_merged: bool) -> Kernel:
    if is_merged:
        sort: Kernel = partial(bind(Sort(), layout.device), key_bits=layout.key_bits)
    else:
        sort = bind(Sort(), layout.device, key_bits=layout.key_bits, cuts=layout.cuts)
    layout.cache[Sort, is_merged] = sort
    return sort


def _with_routes(saved: SavedLookup) -> tuple[Tensor, Tensor]:
    if saved.routes is not None:
        return saved.entries, saved.routes
    starts = saved.entries & LOW_WORD
    positions = torch.arange(len(starts), device=starts.device)
    return saved.entries - starts + positions, starts << 32 | _UNIT_SCALE
