"""What a tracer records in place of the eager forward pass. The operators find an engine by handle.

A fused optimizer's tables are never an operand, so no compiler can copy them. A `SavedLookup`
travels as a list: a host tensor of its numbers, then the tensors that `parts` names.
"""

import math
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.engine import Engine
from kernelgen.embedding.exported import embedding_bags
from kernelgen.embedding.inference import pool
from kernelgen.runtime.faults import FaultRecord
from kernelgen.runtime.operators import composite_operator, operator
from kernelgen.tables.forward import output_shape
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.tables.variable_batch import BatchSizes, by_feature, flatten
from kernelgen.torch_compat.tracing import is_exporting, never_compiled, refuse_tracing

# Each operator has effects on the host, which a CUDA graph made by the compiler would not repeat.
_ON_HOST = torch.Tag.cudagraph_unsafe


def forward(
    engine: Engine,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: BatchSizes | None,
    output_dtype: torch.dtype,
    training: bool,
    sparse: bool,
) -> Tensor:
    """Whatever this reads becomes a guard on every call, so it visits no fused table."""
    updater, pooling = engine.updater, engine.forward_pass.pooling
    trains = torch.is_grad_enabled() and engine.has_trained_table()
    weighs = torch.is_grad_enabled() and sample_weights is not None and sample_weights.requires_grad
    is_sparse = trains and (sparse if updater is None else updater.recorder.has_hooked_table)
    if engine.cache is not None and is_exporting():
        raise RuntimeError("a module with virtual or host tables cannot be exported")
    is_cached = engine.cache is not None
    if (is_cached and trains and updater is None) or (is_sparse and not is_exporting()):
        batch = indices, offsets, sample_weights, batch_sizes
        return _eagerly(engine, *batch, output_dtype, training, sparse)
    tables: list[Tensor] = [*engine.store.parameters()] if updater is None and not is_cached else []
    needs_host = updater is not None and (
        engine.store.may_have_changed or (training and updater.acts_before_lookup)
    )
    if batch_sizes is None and not (trains or weighs or is_cached or needs_host or is_exporting()):
        return pool(engine, tables, indices, offsets, sample_weights, output_dtype)
    sizes = [] if batch_sizes is None else flatten(batch_sizes, len(engine.widths))
    shape = output_shape(engine.widths, pooling, indices.numel(), offsets.numel() - 1, sizes)
    if is_exporting():
        operands = engine.store.table_views(), indices, offsets, sample_weights, sizes
        return embedding_bags(*operands, engine.description, shape, output_dtype)
    parts = ""
    if trains or weighs:
        parts = "entries"
        if sample_weights is not None or pooling in ("mean", "max"):
            parts += " routes"
        if pooling == "max":
            parts += " winners"
        if updater is not None and updater.scales_reads and training:
            parts += " read_scales"
        if is_cached:
            parts += " ids"
    output: Tensor = differentiable_look_up(
        tables=tables,
        anchor=updater.recorder.compiled_anchor if updater is not None and trains else None,
        indices=indices,
        offsets=offsets,
        sample_weights=sample_weights,
        batch_sizes=sizes,
        features=len(engine.widths),
        handle=engine.handle,
        modes=[training, trains, weighs],
        parts=parts,
        shape=shape,
        dtype=output_dtype,
    )
    return output


@never_compiled
def _eagerly(engine: Engine, *arguments: Any) -> Tensor:
    """The compiler has no sparse tensors, and a cached table cannot be its operand."""
    refuse_tracing("a lookup with sparse gradients, or with cached tables and no fused optimizer")
    return engine.forward(*arguments)


def _fake_results(
    indices: Tensor, features: int, parts: str, shape: list[int], dtype: torch.dtype, **_: object
) -> list[Tensor]:
    output, ids = indices.new_empty(shape, dtype=dtype), indices.numel()
    if not parts:
        return [output]
    kinds = {
        "entries": (ids, torch.int64),
        "routes": (ids, torch.int64),
        "winners": (math.prod(shape), torch.int32),
        "read_scales": (ids, torch.float32),
        "ids": (ids + 2 * features + 1, torch.int64),
    }
    tensors = [indices.new_empty(kinds[name][0], dtype=kinds[name][1]) for name in parts.split()]
    return [output, torch.empty(4, dtype=torch.int64, device="cpu"), *tensors]


@operator("look_up", _fake_results, _ON_HOST)
def look_up(
    tables: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: list[int],
    features: int,
    handle: int,
    modes: list[bool],
    parts: str,
    shape: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    """The output, then what is saved if there are any `parts`."""
    engine = Engine.by_handle[handle]
    sizes = by_feature(batch_sizes, features)
    with engine.lock:
        own = map(Tensor.data_ptr, engine.store.parameters() if tables else ())
        is_own = list(map(Tensor.data_ptr, tables)) == list(own)
        # The compiler may reuse a buffer that backward has yet to read, so those are copied.
        with nullcontext() if is_own else engine.borrowing([x.detach().clone() for x in tables]):
            engine.refresh()
            output, saved = engine.look_up(indices, offsets, sample_weights, sizes, dtype, *modes)
    if saved is None:
        return [output]
    numbers = array("q", (saved.faults.address, saved.call, saved.version, saved.stamp))
    tensors = (getattr(saved, name) for name in parts.split())
    return [output, torch.frombuffer(numbers, dtype=torch.int64), *tensors]


def _unpack(engine: Engine, saved: list[Tensor], parts: str) -> SavedLookup:
    (address, call, version, stamp), layout = saved[0].tolist(), engine.store.storage.layout
    tensors: dict[str, Any] = dict(zip(parts.split(), saved[1:], strict=True))
    faults = FaultRecord.at(layout.device, address)
    return SavedLookup(layout, faults, call, **tensors, stamp=stamp, version=version)


@operator("offer_batch", lambda gradient, **_: gradient.new_empty(1).float(), _ON_HOST)
def offer_batch(gradient: Tensor, saved: list[Tensor], parts: str, handle: int) -> Tensor:
    """Returns the anchor's gradient. The compiler reuses its operands, so it records copies."""
    engine = Engine.by_handle[handle]
    assert engine.updater is not None
    recorder = engine.updater.recorder
    copies = _unpack(engine, [saved[0], *map(torch.clone, saved[1:])], parts)
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    recorder.offer(Batch.of(copies, gradient, recorder.recorded))
    return gradient.new_zeros(1, dtype=torch.float32)


def _fake_gradients(gradient: Tensor, sizes: list[int], dtypes: str, **_: object) -> list[Tensor]:
    shapes: Any = by_feature(sizes, len(dtypes.split()))
    kinds = zip(shapes, dtypes.split(), strict=True)
    return [gradient.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in kinds]


@operator("table_gradients", _fake_gradients, _ON_HOST)
def table_gradients(
    gradient: Tensor,
    saved: list[Tensor],
    parts: str,
    handle: int,
    wanted: list[int],
    sizes: list[int],
    dtypes: str,
) -> list[Tensor]:
    """The last two describe the parameters in `wanted`, one after another, for the compiler."""
    engine = Engine.by_handle[handle]
    batch = Batch.of(_unpack(engine, saved, parts), gradient)
    views = engine.table_gradients(batch, tuple(wanted), sparse=False)
    return [view.clone() for view in views]  # an operator's results may not share storage


@operator("sample_weight_gradient", lambda saved, **_: saved[1].float(), _ON_HOST)
def sample_weight_gradient(
    gradient: Tensor, saved: list[Tensor], parts: str, handle: int
) -> Tensor:
    engine = Engine.by_handle[handle]
    return engine.sample_weight_gradient(_unpack(engine, saved, parts), gradient)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, others: Any, anchor: Tensor | None, weights: Tensor | None, *tables: Tensor
    ) -> Any:
        ctx.handle, ctx.parts = others["handle"], others["parts"]
        output, *saved = look_up(tables=list(tables), sample_weights=weights, **others)
        ctx.save_for_backward(*saved)
        ctx.kinds = [(table.shape, table.dtype) for table in tables]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = gradient, list(ctx.saved_tensors), ctx.parts, ctx.handle
        _, is_fused, weighs, *needed = ctx.needs_input_grad
        wanted = [index for index, is_needed in enumerate(needed) if is_needed]
        found: Iterator[Tensor] = iter(())
        if wanted:
            kinds = [ctx.kinds[index] for index in wanted]
            sizes = [size for shape, _ in kinds for size in shape]
            dtypes = " ".join(str(dtype).removeprefix("torch.") for _, dtype in kinds)
            found = iter(table_gradients(*operands, wanted, sizes, dtypes))
        return (
            None,
            offer_batch(*operands) if is_fused else None,
            sample_weight_gradient(*operands) if weighs else None,
            *(next(found) if is_needed else None for is_needed in needed),
        )


@composite_operator
def differentiable_look_up(
    tables: list[Tensor],
    anchor: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: list[int],
    features: int,
    handle: int,
    modes: list[bool],
    parts: str,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """The compiler takes this apart, so that a compiled call does not pay for autograd."""
    batch = {
        "indices": indices,
        "offsets": offsets,
        "batch_sizes": batch_sizes,
        "features": features,
    }
    others = batch | {
        "handle": handle,
        "modes": modes,
        "parts": parts,
        "shape": shape,
        "dtype": dtype,
    }
    output: Tensor = _LookUp.apply(others, anchor, sample_weights, *tables)  # type: ignore[no-untyped-call]
    return output
