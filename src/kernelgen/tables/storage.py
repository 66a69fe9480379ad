"""The memory that kernels read a module's tables from."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelgen.runtime.memory import allocate
from kernelgen.tables.layout import Layout
from kernelgen.torch_compat.storage import sliceable


class Storage:
    """A flat tensor for each group of a layout. When any of them moves, a new `Storage` is made.

    So whatever is bound to these addresses is kept in `kernels`, and goes when they do.
    """

    def __init__(self, layout: Layout, flats: Sequence[Tensor]) -> None:
        self.layout = layout
        # `.data` has its own version, so that an update does not seem to change a frozen table.
        self.flats = [flat.data for flat in flats]
        self.row_ids: list[Tensor | None] = [None] * len(flats)  # the id in each slot of a slab
        self.kernels: dict[Hashable, Any] = {}
        self.is_on_host = layout.device.type == "cpu"
        self.new = layout.allocators
        self.segments = layout.segments  # made now, since a CUDA graph cannot capture the copy

    @classmethod
    def reusing(
        cls, layout: Layout, tables: Sequence[Tensor], earlier: "Storage | None" = None
    ) -> "Storage":
        """Keeps any flat tensor that `tables` are views of, and the slabs that have not changed.

        The rest is allocated, and not initialised.
        """
        device, slabs = layout.device, {}
        if earlier is not None and earlier.layout.device == device:
            parts = zip(earlier.layout.groups, earlier.flats, earlier.row_ids, strict=True)
            slabs = {group.members: (flat, ids) for group, flat, ids in parts if group.holds_slabs}
        flats, row_ids = [], []
        for group in layout.groups:
            flat, ids = slabs.get(group.members, (None, None))
            if tables and not group.holds_slabs:
                flat = group.flat_behind(tables)
            if flat is None or flat.device != device:
                flat = allocate((group.weight_count,), group.dtype, device)
                if group.holds_slabs:
                    ids = allocate((group.row_count,), torch.int64, device)
                else:  # never the user's own tensor, whose storage they may still move
                    flat = sliceable(flat)
            flats.append(flat)
            row_ids.append(ids)
        storage = cls(layout, flats)
        storage.row_ids = row_ids
        return storage

    def table(self, index: int) -> Tensor:
        group, place = self.layout.locate(index)
        return place.elements(self.flats[group])
