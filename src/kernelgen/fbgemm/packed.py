"""Tables that lie back to back, because FBGEMM's users see them as one flat tensor."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.embedding import exported
from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.gradients import Gradients
from kernelgen.embedding.layout import Layout
from kernelgen.embedding.lookup import Lookups
from kernelgen.embedding.parameters import storage_for
from kernelgen.embedding.table import Table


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

    @torch.inference_mode(False)
    def _allocate(self, device: torch.device) -> None:
        if self._residence is not None:
            return super()._allocate(device)
        tables = [table for table in self.tables if isinstance(table, Table)]
        layout = packed_layout(tables, self.feature_tables)
        storage = storage_for(layout, self._table_parameters(), device)
        self._lookups = Lookups(layout, storage, self.pooling, self.bad_ids == "skip")
        self._gradients = Gradients(self._lookups)
        self._description = exported.describe(self)
        self._point_parameters()
        if self._trainer is not None:
            self._trainer.follow(self._lookups)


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
    """A flat view if there is one, or else a copy."""
    view = flat_view(parts)
    return torch.cat([part.flatten() for part in parts]) if view is None else view
