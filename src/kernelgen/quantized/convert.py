"""Turns a trained module into its quantized form."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.genscript.row_formats import RowFormat
from kernelgen.quantized import models
from kernelgen.quantized.bags import (
    Formats,
    QuantizedEmbeddingBags,
    checked_options,
    formats_of,
    padded_bytes,
)
from kernelgen.quantized.encoding import VALUES_AT_ONCE, encode_table
from kernelgen.quantized.lookups import OutputType
from kernelgen.quantized.serving import sources
from kernelgen.quantized.serving.bags import ServingBags
from kernelgen.quantized.serving.building import Part, build
from kernelgen.quantized.serving.homes import File, Memory
from kernelgen.quantized.serving.sections import KeyedSection, Section
from kernelgen.runtime.checks import choice
from kernelgen.tables.options import AnyTable
from kernelgen.tables.table import HostTable, Table

_Model = TypeVar("_Model", bound=nn.Module)
_Device = torch.device | str | None


@overload
def quantize(
    bags: EmbeddingBags, formats: Formats = ..., device: _Device = ..., **options: Any
) -> QuantizedEmbeddingBags | ServingBags: ...
@overload
def quantize(
    bags: _Model, formats: Formats = ..., device: _Device = ..., **options: Any
) -> _Model: ...
def quantize(  # type: ignore[misc]
    bags: nn.Module,
    formats: Formats = "int8",
    device: _Device = None,
    *,
    keep: Mapping[Any, Tensor] | None = None,
    output_dtype: OutputType = None,
    row_alignment: int | None = None,
    path: str | os.PathLike[str] | None = None,
    unknown_ids: str | None = None,
) -> nn.Module:
    """A module that answers as `bags` does, from rows in `formats`. `bags` is left as it is.

    An `EmbeddingBags` gives a `QuantizedEmbeddingBags`, or with a virtual table or a `path` a
    `ServingBags`. Any other module gives a copy, with one of those for each `EmbeddingBags` in it.
    There the keys of `formats` and `keep` may also be `<module's name>.<table's name>`.

    Args:
        keep: for a dense table's name or index, a bool for each row. The other rows are pruned.
        device, output_dtype: by default, those of `bags`.
        path: write the rows to this file, and serve them from it. For a whole model it is a
            folder, in which each file is named after its module.
        unknown_ids: an id with no row reads as its "first" weights, or as "zeros". By default, as
            it does in its virtual table.
    """
    if not isinstance(bags, nn.Module):
        raise TypeError(f"quantize takes an EmbeddingBags or a model, got {type(bags).__name__}")
    options = output_dtype, row_alignment, unknown_ids
    if isinstance(bags, EmbeddingBags):
        return _quantized(bags, formats, device, keep, path, *options)
    modules, twins = models.bags_in(bags), {}
    if len(modules) > 1 and isinstance(formats, Sequence) and not isinstance(formats, str):
        raise TypeError(f"a list of formats cannot serve all of {list(modules)}; pass a mapping")
    own_formats = models.for_each_module("formats", formats, modules)
    own_masks = models.for_each_module("keep", keep, modules)
    if path is not None:
        Path(path).mkdir(parents=True, exist_ok=True)
    for (name, each), own, masks in zip(modules.items(), own_formats, own_masks, strict=True):
        file = None if path is None else Path(path, name.replace(os.sep, "%2F"))
        twins[each] = _quantized(each, own, device, masks, file, *options).train(each.training)
    model = models.copy_with(bags, twins)
    return model if device is None else model.to(device)


def _quantized(
    bags: EmbeddingBags,
    formats: Formats,
    device: _Device,
    keep: Mapping[Any, Tensor] | None,
    path: str | os.PathLike[str] | None,
    output_dtype: OutputType,
    row_alignment: int | None,
    unknown_ids: str | None,
) -> QuantizedEmbeddingBags | ServingBags:
    bags.check()
    if unknown_ids is not None:
        unknown_ids = choice("unknown_ids", unknown_ids, ("first", "zeros"))
    tables = list(map(_without_cache, bags.tables))
    masks = {bags.table_index(table): mask for table, mask in (keep or {}).items()}
    for index, mask in masks.items():
        tables[index] = _pruned(tables[index], mask)
    remappings = {index: remapping_of(mask) for index, mask in masks.items()}
    row_formats, weights = formats_of(tables, formats), bags.weights
    device = bags.device if device is None else device
    if output_dtype is None and bags.keeps_output_dtype:
        output_dtype = bags.output_dtype
    named = dict(zip(bags.feature_names, bags.feature_tables, strict=True))
    features = named if len(named) == len(bags.feature_tables) else bags.feature_tables

    def encoded(index: int) -> Iterator[Tensor]:
        name = str(tables[index].name)
        return encoded_rows(name, weights[index], row_formats[index], masks.get(index))

    dense = [table for table in tables if isinstance(table, Table)]
    is_skeleton = path is None and len(dense) == len(tables) and torch.device(device).type == "meta"
    if bags.device.type == "meta" and not is_skeleton:
        raise ValueError(
            "tables on the meta device have no rows to convert. quantize takes only dense ones "
            "there, with no path or other device"
        )
    if path is None and len(dense) == len(tables):
        served = QuantizedEmbeddingBags(
            dense,
            row_formats,
            bags.pooling,
            device,
            feature_tables=features,
            output_dtype=output_dtype,
            bad_ids=bags.bad_ids,
            remappings=remappings,
            row_alignment=row_alignment,
        )
        for index, target in enumerate(() if is_skeleton else served.weights):
            write_rows(target, encoded(index))
        return served.to(bags.output_dtype)  # which leaves an `output_dtype` that was chosen

    options = checked_options(tables, features, bags.pooling, output_dtype, bags.bad_ids)
    if output_dtype is None:
        options = replace(options, output_dtype=bags.output_dtype)
    elif options.output_dtype is torch.uint8:
        raise NotImplementedError('a ServingBags has no output_dtype="stored". Use torch.uint8')

    def part_of(index: int, table: AnyTable) -> Part:
        fields = _section_fields(table, row_formats[index], row_alignment)
        if isinstance(table, Table):
            section = Section(rows=table.rows, **fields)
            return Part(section, table.rows, encoded(index), remappings.get(index))
        rows = bags.virtual_table(index)
        draws = (unknown_ids or table.unknown_ids) == "first"
        first = rows.first_weights
        return sources.part_of(
            KeyedSection(rows=0, first_weights=first, draws=draws, **fields), rows
        )

    home = Memory() if path is None else File(path)
    with home.writing(), bags.engine.lock:  # so that no step comes between two rows
        parts = [part_of(index, table) for index, table in enumerate(tables)]
        build(home, options, parts, sources.commit_of(bags))
        return ServingBags(home, device)


def _section_fields(
    table: AnyTable, row_format: RowFormat, row_alignment: int | None
) -> dict[str, Any]:
    return {
        **{name: getattr(table, name) for name in ("name", "dim", "padding_id")},
        "dtype": torch.uint8,
        "format": row_format,
        "padded_bytes": padded_bytes(table, row_format, row_alignment),
        "on_host": isinstance(table, HostTable),
    }


def _without_cache(table: AnyTable) -> AnyTable:
    return replace(table, cache_rows=None) if isinstance(table, HostTable) else table


def _pruned(table: AnyTable, mask: Tensor) -> Table:
    if not isinstance(table, Table):
        raise ValueError(f"keep cannot prune virtual table {table.name!r}; evict its rows first")
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (table.rows,):
        raise ValueError(f"keep must give {table.name!r} a tensor of {table.rows} bools")
    return replace(table, rows=max(1, int(mask.count_nonzero())))


def remapping_of(mask: Tensor) -> Tensor:
    """The stored row of each id, if only the rows that `mask` marks are kept."""
    return mask.cumsum(0, dtype=torch.int32).mul_(mask).sub_(1)


def encoded_rows(
    name: str, weights: Tensor, row_format: RowFormat, mask: Tensor | None
) -> Iterator[Tensor]:
    """The bytes of a table's rows, or of those that `mask` marks, some at a time."""
    count = max(1, VALUES_AT_ONCE // weights.shape[1])
    for first in range(0, len(weights), count):
        rows = weights[first : first + count]
        if mask is not None:
            rows = rows[mask[first : first + count].to(rows.device)]
        if len(rows):
            yield encode_table(name, rows, row_format)


def write_rows(target: Tensor, parts: Iterator[Tensor]) -> None:
    done = 0
    for rows in parts:
        target[done : done + len(rows)] = rows
        done += len(rows)
