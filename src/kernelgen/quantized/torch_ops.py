"""What a tracer records in place of the eager forward pass."""

import json
import re
import weakref
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.row_formats import FORMATS, Minifloat, RowFormat, Scaled
from kernelgen.quantized.engine import CHANGES, Engine, Options, memory_of
from kernelgen.runtime.operators import define_operator, schema_of
from kernelgen.tables.forward import output_shape
from kernelgen.tables.table import HostTable, Table
from kernelgen.torch_compat.tracing import is_exporting


def forward(engine: Engine, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    shape = output_shape(engine.widths, engine.pooling, indices.numel(), offsets.numel() - 1, [])
    batch = indices, offsets, None if weights is None else weights.detach()
    dtype = engine.options.output_dtype
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        return _by_handle(*batch, engine.handle, shape, dtype)
    rows, remappings = engine.buffers()
    tables = rows, list(remappings.values()), list(remappings)
    return _by_buffers(*batch, *tables, engine.description, shape, dtype)


def quantized_look_up(
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    handle: int,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """For the compiler, which would guard every table that was an operand."""
    return Engine.by_number[handle // CHANGES].look_up(indices, offsets, sample_weights)


def quantized_embedding_bags(
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    rows: list[Tensor],
    remappings: list[Tensor],
    remapped_tables: list[int],
    description: str,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """It needs no module, so that an exported program can be shipped."""
    by_index = dict(zip(remapped_tables, remappings, strict=True))
    memory = memory_of(rows, by_index)
    if (engine := Engine.by_memory.get((description, dtype, memory))) is not None:
        engine.refresh()
    if engine is None or engine.memory != memory:
        engine = _engine_from(description, dtype)
        engine.device = indices.device
        engine.adopt(rows, by_index)
        if engine.memory == memory:
            weakref.finalize(rows[0], id, engine)  # it lives as long as the program's tensors
    output = engine.look_up(indices, offsets, sample_weights)
    if engine.memory != memory:  # it holds copies, so no later call will come to raise its fault
        engine.faults.check()
    return output


def _engine_from(description: str, dtype: torch.dtype) -> Engine:
    options = json.loads(description)
    tables, formats, padded_bytes = [], [], []
    for fields in options.pop("tables"):
        formats.append(_format_named(fields.pop("format")))
        padded_bytes.append(fields.pop("padded_bytes"))
        tables.append((HostTable if fields.pop("on_host") else Table)(**fields))
    return Engine(tables, formats, padded_bytes, Options(**options | {"output_dtype": dtype}))


def _format_named(name: str) -> RowFormat:
    numbers = map(int, re.findall(r"\d+", name))
    return FORMATS.get(name) or (Scaled if name.startswith("int") else Minifloat)(*numbers)


def _fake(indices: Tensor, *arguments: Any) -> Tensor:
    *_, shape, dtype = arguments
    return indices.new_empty(shape, dtype=dtype)


_by_handle = define_operator(
    "quantized_look_up", schema_of(quantized_look_up), quantized_look_up, _fake
)
_by_buffers = define_operator(
    "quantized_embedding_bags", schema_of(quantized_embedding_bags), quantized_embedding_bags, _fake
)
