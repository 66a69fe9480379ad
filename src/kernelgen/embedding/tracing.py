"""The module under `torch.compile`: operators that reach it by its handle.

A fused optimizer's tables are never an operand, so no compiler can copy them.
"""

import itertools
import math
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kernelgen.embedding.batch import Batch, Trail
from kernelgen.embedding.exported import embedding_bags
from kernelgen.embedding.variable_batch import BatchSizes, by_feature, flatten

if TYPE_CHECKING:
    from kernelgen.embedding.bags import EmbeddingBags

_modules: "weakref.WeakValueDictionary[int, EmbeddingBags]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(bags: "EmbeddingBags") -> int:
    handle = next(_handles)
    _modules[handle] = bags
    return handle


def forward(
    bags: "EmbeddingBags",
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: BatchSizes | None,
) -> Tensor:
    """What is traced in place of the eager forward pass."""
    exports = torch.compiler._is_exporting_flag  # torch 2.11's is_exporting() is true of any trace
    if bags._residence is not None:  # the host serves their misses
        if exports:
            raise RuntimeError("a module with virtual or host tables cannot be exported")
        return _eagerly(bags, indices, offsets, sample_weights, batch_sizes=batch_sizes)
    indices, offsets, dtype = indices.contiguous(), offsets.contiguous(), bags.output_dtype
    widths = [bags.tables[index].dim for index in bags.feature_tables]
    sizes = [] if batch_sizes is None else flatten(batch_sizes, len(widths))
    if bags.pooling == "none":
        shape = [indices.numel(), widths[0]]
    elif sizes:
        shape = [sum(size * widths[i * len(widths) // len(sizes)] for i, size in enumerate(sizes))]
    else:
        shape = [(offsets.numel() - 1) // len(widths), sum(widths)]
    batch = indices, offsets, sample_weights, sizes
    output: Tensor
    if exports:
        output = embedding_bags(bags._table_parameters(), *batch, bags._description, shape, dtype)
        return output

    trainer = bags._trainer
    trains = torch.is_grad_enabled() and bags._has_trained_table()
    weighs = torch.is_grad_enabled() and sample_weights is not None and sample_weights.requires_grad
    if trains and trainer is None and bags.sparse:  # the compiler has no sparse tensors
        return _eagerly(bags, *batch[:3], batch_sizes=batch_sizes)
    # The lengths of the trail's tensors. They are operands so that the compiler's cache sees them.
    ids = indices.numel() if trains or weighs else 0
    has_routes = sample_weights is not None or bags.pooling in ("mean", "max")
    has_scales = trainer is not None and trainer.scales_reads and bags.training
    winners = math.prod(shape) if trains and bags.pooling == "max" else 0
    lengths = [ids, ids if has_routes else 0, winners, ids if has_scales else 0]
    tables = bags._table_parameters() if trainer is None else []
    anchor = trainer.compiled_anchor if trainer is not None and trains else None
    results: list[Tensor] = look_up(
        tables, anchor, *batch, bags._handle, trains, weighs, lengths, shape, dtype
    )
    return results[0]


def _eagerly(bags: "EmbeddingBags", *arguments: Any, **keywords: Any) -> Tensor:
    eager = torch.compiler.disable(bags.forward)  # type: ignore[no-untyped-call]
    output: Tensor = eager(*arguments, **keywords)
    return output


# Each has effects on the host, which a CUDA graph made by the compiler would not repeat.
def _operator(name: str) -> Any:
    tags = (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(f"kernelgen::{name}", mutates_args=(), tags=tags)


_TRAIL_DTYPES = (torch.int64, torch.int64, torch.int32, torch.float32)


@_operator("look_up")  # type: ignore[untyped-decorator]
def look_up(
    tables: list[Tensor],
    anchor: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: list[int],
    handle: int,
    trains: bool,
    weighs: bool,
    lengths: list[int],
    shape: list[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    """The output, the number of the call, then the trail's tensors, empty where it has none."""
    bags = _modules[handle]
    sizes = by_feature(batch_sizes, len(bags.feature_tables))
    output, trail = bags._look_up(indices, offsets, sample_weights, sizes, trains, trains or weighs)
    parts = (trail.entries, trail.routes, trail.winners, trail.read_scales) if trail else [None] * 4
    tensors = [
        output.new_empty(0, dtype=kind) if part is None else part
        for part, kind in zip(parts, _TRAIL_DTYPES, strict=True)
    ]
    return [output, torch.tensor(trail.call if trail else 0, device="cpu"), *tensors]


@look_up.register_fake  # type: ignore[untyped-decorator]
def _(tables: list[Tensor], anchor: Tensor | None, indices: Tensor, *rest: Any) -> list[Tensor]:
    *_, lengths, shape, dtype = rest
    parts = [indices.new_empty(n, dtype=t) for n, t in zip(lengths, _TRAIL_DTYPES, strict=True)]
    call = torch.empty((), dtype=torch.int64, device="cpu")
    return [indices.new_empty(shape, dtype=dtype), call, *parts]


def _trail(bags: "EmbeddingBags", parts: list[Tensor]) -> Trail:
    call, entries, routes, winners, scales = parts
    return Trail(
        int(call),
        entries,
        routes if len(routes) == len(entries) else None,
        winners if bags.pooling == "max" else None,
        scales if len(scales) else None,
    )


@_operator("offer_batch")  # type: ignore[untyped-decorator]
def offer_batch(gradient: Tensor, trail: list[Tensor], handle: int) -> Tensor:
    """Returns the anchor's gradient. The compiler reuses its operands, so it records copies."""
    bags = _modules[handle]
    assert bags._trainer is not None
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    bags._trainer.offer(Batch.of(_trail(bags, [part.clone() for part in trail]), gradient))
    return gradient.new_zeros(1, dtype=torch.float32)


@offer_batch.register_fake  # type: ignore[untyped-decorator]
def _(gradient: Tensor, trail: list[Tensor], handle: int) -> Tensor:
    return gradient.new_empty(1, dtype=torch.float32)


@_operator("table_gradients")  # type: ignore[untyped-decorator]
def table_gradients(
    gradient: Tensor, trail: list[Tensor], handle: int, wanted: list[int]
) -> list[Tensor]:
    bags = _modules[handle]
    views = bags._gradients.dense(Batch.of(_trail(bags, trail), gradient), tuple(wanted))
    return [view.clone() for view in views]  # an operator's results may not share storage


@table_gradients.register_fake  # type: ignore[untyped-decorator]
def _(gradient: Tensor, trail: list[Tensor], handle: int, wanted: list[int]) -> list[Tensor]:
    tables = [_modules[handle]._lookup.layout.tables[index] for index in wanted]
    return [gradient.new_empty((each.rows, each.dim), dtype=each.dtype) for each in tables]


@_operator("sample_weight_gradient")  # type: ignore[untyped-decorator]
def sample_weight_gradient(gradient: Tensor, trail: list[Tensor], handle: int) -> Tensor:
    bags = _modules[handle]
    return bags._gradients.of_sample_weights(_trail(bags, trail), gradient)


@sample_weight_gradient.register_fake  # type: ignore[untyped-decorator]
def _(gradient: Tensor, trail: list[Tensor], handle: int) -> Tensor:
    return trail[1].new_empty(trail[1].shape, dtype=torch.float32)


def _save_trail(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tables, anchor, _, _, _, ctx.batch_sizes, ctx.handle, _, ctx.weighs, *_ = inputs
    ctx.needed = [table.requires_grad for table in tables]
    ctx.is_fused = anchor is not None
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    operands = gradients[0], list(ctx.saved_tensors), ctx.handle
    wanted = [index for index, is_needed in enumerate(ctx.needed) if is_needed]
    found = iter(table_gradients(*operands, wanted) if wanted else ())
    return (
        [next(found) if is_needed else None for is_needed in ctx.needed],
        offer_batch(*operands) if ctx.is_fused else None,
        *(None, None),
        sample_weight_gradient(*operands) if ctx.weighs else None,
        None if ctx.batch_sizes else [],  # torch takes an empty list for one of tensors
        *(None,) * 6,
    )


look_up.register_autograd(_backward, setup_context=_save_trail)
