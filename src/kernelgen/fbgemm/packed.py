"""Tables that lie back to back, because FBGEMM's users see them as one flat tensor."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.tables.layout import Layout
from kernelgen.tables.table import Table


def packed_layout(tables: Sequence[Table], feature_tables: Sequence[int]) -> Layout:
    """The kernels only need a table to start at a multiple of `alignment`, as each still does."""
    layout = Layout(tables, feature_tables)
    for group in layout.groups:
        group.weight_count = 0
        for index, place in group.places.items():
            group.places[index] = replace(place, first_weight=group.weight_count)
            group.weight_count += place.table.rows * place.table.dim
    return layout


class PackedBags(EmbeddingBags):
    def reset_parameters(self) -> None:
        for weights in self.weights:
            weights.zero_()

    def _dense_layout(self, tables: Sequence[Table]) -> Layout:
        return packed_layout(tables, self.feature_tables)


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
