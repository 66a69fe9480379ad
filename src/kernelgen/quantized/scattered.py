"""Tables that a CPU reads where a loader left them, such as in a mapped file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import SEGMENT
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.tables.layout import Layout
from kernelgen.tables.storage import Storage

_CPU = torch.device("cpu")
_TABLE, _FIRST_WEIGHT = map(SEGMENT.fields.index, ("table", "first_weight"))


def can_stay(rows: Sequence[Tensor], remappings: Mapping[int, Tensor]) -> bool:
    """Whether the kernels can read these as they are."""
    is_plain = all(each.is_cpu and each.is_contiguous() for each in (*rows, *remappings.values()))
    return is_plain and all(
        each.dtype is torch.int32 and each.data_ptr() % 4 == 0 for each in remappings.values()
    )


class Scattered:
    """One launch still serves a format, since each table is located relative to the first."""

    def __init__(
        self,
        tables: Sequence[QuantizedTable],
        feature_tables: Sequence[int],
        rows: Sequence[Tensor],
        remappings: Mapping[int, Tensor],
    ) -> None:
        # `.data` has its own version, so that a load does not seem to change the source.
        self.remappings = {index: each.data for index, each in remappings.items()}
        self.first_remapping = min(self.remappings.values(), key=Tensor.data_ptr, default=None)
        tables = [
            replace(table, padded_bytes=each.shape[1])
            for table, each in zip(tables, rows, strict=True)
        ]
        for index, each in self.remappings.items():
            assert self.first_remapping is not None
            first = (each.data_ptr() - self.first_remapping.data_ptr()) // each.element_size()
            tables[index] = replace(tables[index], remapped_ids=len(each), first_remapping=first)
        alone = Layout(tables, feature_tables, _CPU, groups=[[at] for at in range(len(tables))])
        self.storage = Storage(alone, [each.view(-1) for each in rows])
        self.layout, flats = Layout(tables, feature_tables, _CPU), self.storage.flats
        self.operands = []
        for group in self.layout.groups:
            base, segments = flats[min(group.places)], self.layout.segment_rows(group)
            for segment in segments:
                segment[_FIRST_WEIGHT] = flats[segment[_TABLE]].data_ptr() - base.data_ptr()
            self.operands.append((base, torch.tensor(segments, device=_CPU)))
        self._tensors = [*flats, *self.remappings.values()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def has_moved(self) -> bool:
        """Whoever gave a tensor may still move its memory, as `share_memory_()` does."""
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses
