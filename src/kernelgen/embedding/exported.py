"""The lookup as an operator that needs no module, so that an exported program can be shipped."""

import json
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.runtime.graph_pools import outside_graph_pools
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
    storage = storage_behind(tables, description)
    # AOTInductor passes None for an empty list.
    sizes = by_feature(batch_sizes or [], len(storage.layout.feature_tables))
    forward = prepared_for(tables, description).forward
    return forward.run(storage, indices, offsets, sample_weights, sizes, dtype)[0]


class Prepared(NamedTuple):
    forward: ForwardPass
    together: list[Layout]  # a module's, then that of FBGEMM's adapters
    apart: Layout


def storage_behind(tables: Sequence[Tensor], description: str) -> Storage:
    """One launch serves tables that still share a flat tensor. Others take one each."""
    _, together, apart = prepared_for(tables, description)
    for layout in together:
        flats = [flat for group in layout.groups if (flat := group.flat_behind(tables)) is not None]
        if len(flats) == len(layout.groups):
            return Storage(layout, flats)
    return Storage(apart, [table.contiguous().view(-1) for table in tables])


def prepared_for(tables: Sequence[Tensor], description: str) -> Prepared:
    return _prepare(description, tuple((x.shape, x.dtype) for x in tables), tables[0].device)


@cache  # nothing is dropped, since a CUDA graph may hold the segments
def _prepare(
    description: str, kinds: Sequence[tuple[torch.Size, torch.dtype]], device: torch.device
) -> Prepared:
    options = json.loads(description)
    tables = [
        Table(shape[0], shape[1], dtype=dtype, **own)
        for (shape, dtype), own in zip(kinds, options["tables"], strict=True)
    ]
    placed = list(map(StoredTable.of, tables)), options["feature_tables"], device
    together = [Layout(*placed, CACHE_LINE), Layout(*placed, table_alignment=1)]
    apart = Layout(*placed, groups=[[index] for index in range(len(tables))])
    outside_graph_pools(device, lambda: [each.segments for each in (*together, apart)])
    return Prepared(ForwardPass(tables, options["pooling"], options["bad_ids"]), together, apart)
