"""The compiler's operator for a lookup that trains nothing. A CUDA graph can replay it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.engine import PLACEMENTS, Engine
from kernelgen.embedding.exported import storage_behind
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.graph_pools import outside_graph_pools
from kernelgen.runtime.operators import define_operator, schema_of
from kernelgen.tables.forward import output_shape
from kernelgen.tables.storage import Storage


def pool(
    engine: Engine,
    tables: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """torch's parsing is a third of a small call, so the arguments take the forms that it is
    quickest with: one string for the output, and a sum, which unlike `placement` is a plain int."""
    output = " ".join([str(dtype), engine.forward_pass.pooling, *map(str, engine.widths)])
    pooled: Tensor = _operator(
        tables, indices, offsets, sample_weights, engine.placement + 1, output
    )
    return pooled


def _pool(
    tables: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    placement: int,
    output: str,
) -> Tensor:
    """`tables` are the parameters, or nothing if they are fused.

    The compiler keeps a graph for each `placement`, so none reads memory that the tables have left.
    """
    engine = Engine.by_handle[placement // PLACEMENTS]
    store, run, dtype = engine.store, engine.forward_pass.run, _read(output)[0]
    with engine.lock:
        if store.are_placed(tables) if tables else not store.may_have_changed:
            return run(store.storage, indices, offsets, sample_weights, None, dtype)[0]
    _follow_parameters(engine)
    with engine.lock:
        storage = _storage_of(engine, tables) if tables else store.storage
        return run(storage, indices, offsets, sample_weights, None, dtype)[0]


def _follow_parameters(engine: Engine) -> None:
    device = engine.store.device
    if not is_capturing(device) and (engine.updater is not None or engine.store.has_changed()):
        synchronize(device)  # another thread, on its own stream, may copy the new values
        outside_graph_pools(device, engine.refresh)


def _storage_of(engine: Engine, tables: list[Tensor]) -> Storage:
    """Those of `functional_call`, or replaced just before a capture, are read where they lie."""
    store = engine.store
    if store.are_placed(tables):
        return store.storage
    with engine.borrowing(tables):
        views = store.table_views()
    for index, (table, view) in enumerate(zip(store.tables, views, strict=True)):
        if view.shape != (shape := store.storage.table(index).shape):
            raise ValueError(f"table {table.name!r} is {list(shape)}, got {list(view.shape)}")
    return storage_behind(views, engine.description)


@cache
def _read(output: str) -> tuple[torch.dtype, str, list[int]]:
    dtype, pooling, *widths = output.split()
    return getattr(torch, dtype.removeprefix("torch.")), pooling, list(map(int, widths))


def _fake(tables: object, indices: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    dtype, pooling, widths = _read(others[-1])
    shape = output_shape(widths, pooling, indices.numel(), offsets.numel() - 1, [])
    return indices.new_empty(shape, dtype=dtype)


_operator = define_operator("pool", schema_of(_pool), _pool, _fake)
