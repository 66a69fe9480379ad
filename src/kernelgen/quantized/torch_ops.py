"""What a tracer records in place of the eager forward pass."""

import json
import weakref

import torch
from torch import Tensor

from kernelgen.quantized.engine import Engine, memory_of
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.quantized.lookups import CHANGES, Lookups, Options
from kernelgen.runtime.operators import operator
from kernelgen.tables.forward import output_shape
from kernelgen.torch_compat.autograd import version_of
from kernelgen.torch_compat.tracing import is_exporting

# A program's engine, its tensors' versions, and their memory, so that no other takes its address.
_programs: dict[object, tuple[Engine, list[object], list[torch.UntypedStorage]]] = {}


def forward(engine: Lookups, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    shape = output_shape(engine.widths, engine.pooling, indices.numel(), offsets.numel() - 1, [])
    batch = indices, offsets, None if weights is None else weights.detach()
    dtype = engine.options.output_dtype
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        return quantized_look_up(*batch, engine.handle, shape, dtype)
    if not isinstance(engine, Engine):
        raise RuntimeError(
            "a ServingBags cannot be exported or traced, since its rows change. Ship its file, "
            "and call the module itself or through torch.compile"
        )
    rows, remappings = engine.buffers()
    tables = rows, list(remappings.values()), list(remappings)
    return quantized_embedding_bags(*batch, *tables, engine.description, shape, dtype)


def _fake(indices: Tensor, shape: list[int], dtype: torch.dtype, **_: object) -> Tensor:
    return indices.new_empty(shape, dtype=dtype)


@operator("quantized_look_up", _fake)
def quantized_look_up(
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    handle: int,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """For the compiler, which would guard every table that was an operand."""
    return Lookups.by_number[handle // CHANGES].look_up(indices, offsets, sample_weights)


@operator("quantized_embedding_bags", _fake)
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
    # AOTInductor passes None for an empty list.
    remappings, remapped_tables = remappings or [], remapped_tables or []
    by_index = dict(zip(remapped_tables, remappings, strict=True))
    memory = memory_of(rows, by_index)
    for reference in Lookups.by_number.valuerefs():  # a copy, as threads may be making engines
        own = reference()
        if isinstance(own, Engine) and (own.description, own.memory) == (description, memory):
            own.refresh()
            if own.memory == memory:
                return own.look_up(indices, offsets, sample_weights)
    # No module has these tensors. If they do not lie as the kernels need, the engine takes copies,
    # and takes them again after a write. A tensor of inference mode does not count its writes.
    key, tensors = (description, memory), [*rows, *remappings]
    versions = [object() if each.is_inference() else version_of(each) for each in tensors]
    engine, seen, _ = _programs.get(key, (None, None, None))
    if engine is None:
        engine = engine_from(description, dtype)
        engine.adopt(rows, by_index, indices.device)
        weakref.finalize(rows[0], _programs.pop, key, None)
    elif seen != versions:
        engine.load(dict(enumerate(rows)), by_index, assigns=False)
    _programs[key] = engine, versions, [each.untyped_storage() for each in tensors]
    return engine.look_up(indices, offsets, sample_weights)


def engine_from(description: str, dtype: torch.dtype, **overrides: object) -> Engine:
    """It has no memory yet. `overrides` replace fields of every table."""
    described, options = json.loads(description)
    tables = [QuantizedTable.from_described(each | overrides) for each in described]
    return Engine(tables, Options(**options | {"output_dtype": dtype}))
