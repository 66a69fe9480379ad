"""Turns a trained module into its quantized form."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.quantized.bags import Formats, QuantizedEmbeddingBags, dense_table
from kernelgen.quantized.encoding import encode
from kernelgen.tables.table import HostTable, Table

VALUES_AT_ONCE = 2**22  # the encoder's temporaries take some tens of megabytes


def quantize(
    bags: EmbeddingBags,
    formats: Formats = "int8",
    device: torch.device | str | None = None,
    *,
    keep: Mapping[Any, Tensor] | None = None,
    output_dtype: torch.dtype | None = None,
    row_alignment: int | None = None,
) -> QuantizedEmbeddingBags:
    """A module that answers as `bags` does, from rows in `formats`. `bags` is left as it is.

    Args:
        keep: for a table's name or index, a bool for each row. The other rows are pruned.
        device, output_dtype: by default, those of `bags`.
    """
    if not isinstance(bags, EmbeddingBags):
        raise TypeError(f"quantize takes an EmbeddingBags, got {type(bags).__name__}")
    bags.check()
    tables = list(map(_without_cache, bags.tables))
    masks = {bags.table_index(table): mask for table, mask in (keep or {}).items()}
    for index, mask in masks.items():
        tables[index] = _pruned(tables[index], mask)
    served = QuantizedEmbeddingBags(
        tables,
        formats,
        bags.pooling,
        bags.device if device is None else device,
        feature_tables=bags.feature_tables,
        output_dtype=output_dtype or bags.output_dtype,
        bad_ids=bags.bad_ids,
        remappings={index: _remapping(mask) for index, mask in masks.items()},
        row_alignment=row_alignment,
    )
    for index, (source, target) in enumerate(zip(bags.weights, served.weights, strict=True)):
        done = 0
        for rows in _slices(source, masks.get(index)):
            try:
                target[done : done + len(rows)] = encode(rows, served.formats[index])
            except ValueError as error:
                raise ValueError(f"table {tables[index].name!r}: {error}") from None
            done += len(rows)
    return served


def _without_cache(table: Any) -> Table:
    return dense_table(replace(table, cache_rows=None) if isinstance(table, HostTable) else table)


def _pruned(table: Table, mask: Tensor) -> Table:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (table.rows,):
        raise ValueError(f"keep must give {table.name!r} a tensor of {table.rows} bools")
    return replace(table, rows=max(1, int(mask.count_nonzero())))


def _remapping(mask: Tensor) -> Tensor:
    return mask.cumsum(0, dtype=torch.int32).mul_(mask).sub_(1)


def _slices(weights: Tensor, mask: Tensor | None) -> Iterator[Tensor]:
    count = max(1, VALUES_AT_ONCE // weights.shape[1])
    for first in range(0, len(weights), count):
        rows = weights[first : first + count]
        if mask is not None:
            rows = rows[mask[first : first + count].to(rows.device)]
        if len(rows):
            yield rows
