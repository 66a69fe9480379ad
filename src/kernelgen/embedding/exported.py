"""The lookup as an operator that needs no module, so that an exported program can be shipped."""

import json
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from kernelgen.runtime.operators import operator
from kernelgen.tables.forward import ForwardPass
from kernelgen.tables.layout import CACHE_LINE, Layout, StoredTable
from kernelgen.tables.storage import Storage
from kernelgen.tables.table import Table
from kernelgen.tables.variable_batch import by_feature


def _fake(tables: list[Tensor], shape: list[int], dtype: torch.dtype, **_: object) -> Tensor:
    return tables[0].new_empty(shape, dtype=dtype)


@operator("embedding_bags", _fake)
def embedding_bags(
    tables: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: list[int],
    description: str,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """One launch serves tables that still share a flat tensor. Others take one each."""
    kinds = tuple((table.shape, table.dtype) for table in tables)
    forward, *layouts, apart = prepare(description, kinds, tables[0].device)
    for layout in layouts:
        flats = [flat for group in layout.groups if (flat := group.flat_behind(tables)) is not None]
        if len(flats) == len(layout.groups):
            break
    else:
        layout, flats = apart, [table.contiguous().view(-1) for table in tables]
    # AOTInductor passes None for an empty list.
    sizes = by_feature(batch_sizes or [], len(layout.feature_tables))
    return forward.run(Storage(layout, flats), indices, offsets, sample_weights, sizes, dtype)[0]


@lru_cache(maxsize=256)
def prepare(
    description: str, kinds: Sequence[tuple[torch.Size, torch.dtype]], device: torch.device
) -> tuple[ForwardPass, Layout, Layout, Layout]:
    """The forward pass, then the layouts: a module's, that of FBGEMM's adapters, and one apart."""
    options = json.loads(description)
    tables = [
        Table(shape[0], shape[1], dtype=dtype, **own)
        for (shape, dtype), own in zip(kinds, options["tables"], strict=True)
    ]
    placed = list(map(StoredTable.of, tables)), options["feature_tables"], device
    apart = Layout(*placed, groups=[[index] for index in range(len(tables))])
    forward = ForwardPass(tables, options["pooling"], options["bad_ids"])
    return forward, Layout(*placed, CACHE_LINE), Layout(*placed, table_alignment=1), apart
