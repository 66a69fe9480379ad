"""Host memory for the columns of several dense tables, in which they lie back to back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelgen.runtime.memory import zeros_in_own_pages
from kernelgen.stores.records import Field
from kernelgen.torch_compat.storage import sliceable


class SharedPages:
    """The first table to ask for a column has it made for all, and the others take their parts."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self._shapes = shapes  # each table's rows and dim
        self._untaken: dict[tuple[str, torch.dtype, bool, int], Tensor] = {}

    def zeros(self, table: int, field: Field) -> Tensor:
        kind = field.name, field.dtype, bool(field.shape)
        if (*kind, table) not in self._untaken:
            sizes = [rows * dim if field.shape else rows for rows, dim in self._shapes]
            parts = sliceable(zeros_in_own_pages((sum(sizes),), field.dtype)).split_with_sizes(
                sizes
            )
            self._untaken.update({(*kind, at): part.data for at, part in enumerate(parts)})
        return self._untaken.pop((*kind, table)).view(-1, *field.shape)
