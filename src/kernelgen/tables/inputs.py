"""Turns every form of a batch into flat ids and offsets, and the lookup's output into its result.

TorchRec's classes are known by their methods, so that it need not be imported.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kernelgen.tables.feature_ids import (
    FeatureIds,
    check_flat,
    given_offsets,
    read_ids,
    sample_weights_for,
    torchrec_offsets,
)
from kernelgen.tables.features import Features, suggestion
from kernelgen.tables.offsets import (
    can_read,
    concatenated,
    even_offsets,
    evened,
    id_counts,
    joined,
    reordered,
)
from kernelgen.tables.variable_batch import BatchSizes, flatten
from kernelgen.torch_compat.nested import jagged
from kernelgen.torch_compat.tracing import is_tracing

Ids: TypeAlias = Any  # a tensor, a mapping by name, or one of TorchRec's jagged tensors
ForIds: TypeAlias = Any  # None, a tensor, or a mapping of them if the ids are a mapping
Output = Tensor | dict[str, Tensor]


@dataclass(slots=True)
class FlatBatch:
    """What a lookup takes. The fields after those say how its output is to be arranged."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    batch_sizes: BatchSizes | None = None
    sizes: Sequence[int] | None = None  # each feature's number of bags, if they may differ
    parts: Sequence[FeatureIds] = ()  # each feature's ids, if they came apart
    counts: Sequence[int] | None = None  # each feature's number of ids, if the host has them
    is_jagged: bool = False  # whether each feature's unpooled rows become a nested tensor
    inverse: Sequence[Tensor] = ()  # for each feature, the bag of each sample


def are_flat(indices: object, offsets: object, weights: object) -> bool:
    return (
        isinstance(offsets, Tensor)
        and isinstance(indices, Tensor)
        and (weights is None or isinstance(weights, Tensor))
    )


def flat_batch(
    features: Features,
    ids: Ids,
    offsets: ForIds,
    weights: ForIds,
    lengths: ForIds,
    batch_sizes: BatchSizes | None,
    by_name: bool,
) -> FlatBatch:
    if by_name:
        features.check_names()
        if weights is lengths is batch_sizes is None and are_flat(ids, offsets, None):
            return FlatBatch(ids, offsets, None)  # the lookup checks them
    if isinstance(ids, Tensor) and (offsets is not None or lengths is not None):
        batch = _from_flat(features, ids, offsets, weights, lengths, batch_sizes)
    elif batch_sizes is not None:
        raise TypeError("batch_sizes goes only with flat ids and their offsets or lengths")
    elif isinstance(ids, Tensor):
        return _from_one_feature(features, ids, weights)
    elif isinstance(ids, (dict, Mapping)):
        batch = _from_mapping(features, ids, offsets, weights, lengths, by_name)
    elif isinstance(ids, torch.fx.Proxy):
        raise TypeError(
            "torch.fx cannot trace a lookup. Make its module a leaf, or use torch.export"
        )
    elif not hasattr(ids, "offsets_or_none"):
        raise TypeError(
            "indices must be a tensor, a dict of them by feature name, or a KeyedJaggedTensor; "
            f"got {type(ids).__name__}"
        )
    elif offsets is not None or lengths is not None:
        raise TypeError(f"a {type(ids).__name__} has its own offsets and lengths")
    elif hasattr(ids, "keys"):
        batch = _from_keyed(features, ids, weights)
    else:
        return _from_one_feature(features, ids, weights)
    if batch.sizes is not None:
        _lay_out_sizes(features, batch, batch.sizes, by_name)
    return batch


def arranged(features: Features, batch: FlatBatch, output: Tensor, by_name: bool) -> Output:
    if by_name:
        parts = (_pooled_parts if features.pools else _unpooled_parts)(features, batch, output)
        return dict(zip(features.names, parts, strict=True))
    if batch.inverse:
        return torch.cat(_pooled_parts(features, batch, output), 1)
    return output if features.pools or len(batch.parts) != 1 else batch.parts[0].shaped(output)


def _from_flat(
    features: Features,
    ids: Tensor,
    offsets: object,
    weights: object,
    lengths: Any,
    batch_sizes: BatchSizes | None,
) -> FlatBatch:
    bounds, count = given_offsets("", offsets, lengths), len(features.names)
    check_flat("indices", ids)
    batch = FlatBatch(ids, bounds, sample_weights_for("the batch", ids, weights), batch_sizes)
    if batch_sizes is not None:
        batch.sizes = _summed_over_ranks(batch_sizes, count)
    elif lengths is not None and lengths.shape[0] % count:
        raise ValueError(
            f"lengths must have features x batch entries; got {lengths.shape[0]} entries for "
            f"{count} features"
        )
    return batch


def _from_one_feature(features: Features, ids: Ids, weights: object) -> FlatBatch:
    if len(features.names) > 1:
        raise ValueError(
            f"ids without offsets or lengths are those of one feature, but the module has "
            f"{list(features.names)}. Pass a dict by name"
        )
    part = read_ids(features.names[0], ids, None, None, weights, features.pools)
    if features.pools and part.offsets is None and ids.ndim == 1:
        raise ValueError("flat ids need offsets or lengths. For one id in each bag, pass [B, 1]")
    return FlatBatch(part.ids, _offsets_of(part), part.weights, parts=[part])


def _from_mapping(
    features: Features, ids: Any, offsets: object, weights: object, lengths: object, by_name: bool
) -> FlatBatch:
    features.check_names()
    for name in features.names:
        if name not in ids:
            raise features.missing(name, list(ids.keys()))
    starts = _by_name("offsets", offsets, ids)
    counts = _by_name("lengths", lengths, ids)
    factors = _by_name("per_sample_weights", weights, ids)
    parts = [
        read_ids(x, ids[x], starts.get(x), counts.get(x), factors.get(x), features.pools)
        for x in features.names
    ]
    if len(parts) == 1:
        return FlatBatch(parts[0].ids, _offsets_of(parts[0]), parts[0].weights, parts=parts)
    indices = torch.cat([part.ids for part in parts])
    batch = FlatBatch(
        indices, _joined_offsets(features, parts), _joined_weights(parts), parts=parts
    )
    sizes = [part.bag_count for part in parts]
    for name, size in zip(features.names, sizes, strict=True):
        if size != sizes[0]:
            if features.pools and not by_name:
                raise ValueError(
                    f"feature {features.names[0]!r} has {sizes[0]} bags, and {name!r} has {size}. "
                    "If that is meant, ask for their outputs apart, with by_name=True"
                )
            batch.sizes = sizes
    return batch


def _by_name(argument: str, given: Any, ids: Any) -> Any:
    """It may leave features out, so a key that is misspelt must not pass."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        kind = type(given).__name__
        raise TypeError(f"with ids by name, {argument} must be a dict by name too; got {kind}")
    own = dict(given.items())
    for key in own:
        if key not in ids:
            hint = suggestion(key, list(ids.keys()))
            raise ValueError(f"{argument} has feature {key!r}, which has no ids{hint}")
    return own


def _offsets_of(part: FeatureIds) -> Tensor:
    if part.offsets is not None:
        return part.offsets
    return even_offsets((part.even_shape,), part.ids.device)


def _joined_offsets(features: Features, parts: Sequence[FeatureIds]) -> Tensor:
    if all(part.offsets is None for part in parts):
        return even_offsets(tuple(part.even_shape for part in parts), parts[0].ids.device)
    for name, part in zip(features.names, parts, strict=True):
        if part.offsets is not None and (can_read(part.offsets) or not part.bag_count):
            _check_ends(name, part.offsets, part.ids.shape[0])
    return joined([_offsets_of(part) for part in parts], [part.ids.shape[0] for part in parts])


def _check_ends(name: str, offsets: Tensor, count: int) -> None:
    ends = [offsets[0].item(), offsets[-1].item()] if can_read(offsets) else [0, 0]
    if ends != [0, count]:
        raise ValueError(
            f"feature {name!r} has {count} ids, but its bags run from {ends[0]} to {ends[1]}"
        )


def _joined_weights(parts: Sequence[FeatureIds]) -> Tensor | None:
    if all(part.weights is None for part in parts):
        return None
    one = torch.ones((), dtype=torch.float32, device=parts[0].ids.device)
    return concatenated([one.expand_as(x.ids) if x.weights is None else x.weights for x in parts])


def _from_keyed(features: Features, keyed: Any, weights: object) -> FlatBatch:
    features.check_names()
    keys, ids, offsets = keyed.keys(), keyed.values(), torchrec_offsets(keyed)
    factors = sample_weights_for("the KeyedJaggedTensor", ids, weights, keyed.weights_or_none())
    batch = FlatBatch(ids, offsets, factors, is_jagged=True)
    # As constants of a graph, these would have it compiled again for each batch.
    batch.counts = None if is_tracing() else keyed.length_per_key_or_none()
    if keyed.variable_stride_per_key():
        batch.batch_sizes = keyed.stride_per_key_per_rank()
        batch.sizes = _summed_over_ranks(keyed.stride_per_key_per_rank(), len(keys))
    if tuple(keys) != features.names:
        _reorder(batch, features.positions_in(keys), len(keys))
    if (inverse := keyed.inverse_indices_or_none()) is not None:
        if not features.pools:
            raise ValueError('inverse_indices cannot be used with pooling="none"')
        batch.inverse = [inverse[1][at] for at in features.positions_in(inverse[0])]
    return batch


def _reorder(batch: FlatBatch, order: list[int], keys: int) -> None:
    sizes = _bag_counts(batch, keys)
    batch.offsets, take = reordered(batch.offsets, sizes, order, len(batch.indices), batch.counts)
    batch.indices = take(batch.indices)
    batch.weights = None if batch.weights is None else take(batch.weights)
    by_key: list[Any] = [batch.counts, batch.sizes, batch.batch_sizes]
    batch.counts, batch.sizes, batch.batch_sizes = (
        None if each is None else [each[at] for at in order] for each in by_key
    )


def _summed_over_ranks(batch_sizes: BatchSizes, features: int) -> list[int]:
    sizes = flatten(batch_sizes, features)
    ranks = len(sizes) // features
    return [sum(sizes[start : start + ranks]) for start in range(0, len(sizes), ranks)]


def _bag_counts(batch: FlatBatch, features: int) -> Sequence[int]:
    bags = batch.offsets.shape[0] - 1
    sizes = [bags // features] * features if batch.sizes is None else batch.sizes
    if not is_tracing() and sum(sizes) != bags:
        raise ValueError(f"{features} features of {list(sizes)} bags do not make the {bags} given")
    return sizes


def _lay_out_sizes(
    features: Features, batch: FlatBatch, sizes: Sequence[int], by_name: bool
) -> None:
    """The flat output has a block for each rank. Any other result has the ranks' bags together."""
    is_flat = features.pools and not by_name and not batch.inverse
    if features.has_variable_batches:
        batch.batch_sizes = batch.batch_sizes if is_flat else list(sizes)
    elif is_flat:
        raise ValueError("this module takes variable batch sizes only with by_name=True")
    else:
        batch.offsets = evened(batch.offsets, _bag_counts(batch, len(sizes)))
        batch.batch_sizes = None


def _pooled_parts(features: Features, batch: FlatBatch, output: Tensor) -> list[Tensor]:
    if batch.sizes is not None and batch.batch_sizes is not None:
        shapes = list(zip(batch.sizes, features.widths, strict=True))
        blocks = _split(output, [size * width for size, width in shapes], 0)
        parts = [block.view(shape) for block, shape in zip(blocks, shapes, strict=True)]
    else:
        parts = _split(output, features.widths, 1)
        if batch.sizes is not None:
            parts = [part[:size] for part, size in zip(parts, batch.sizes, strict=True)]
    if batch.inverse:
        return [part.index_select(0, bags) for part, bags in zip(parts, batch.inverse, strict=True)]
    return parts


def _unpooled_parts(features: Features, batch: FlatBatch, output: Tensor) -> list[Tensor]:
    if batch.parts:
        rows = _split(output, [part.ids.shape[0] for part in batch.parts], 0)
        return [part.shaped(each) for part, each in zip(batch.parts, rows, strict=True)]
    count, offsets = len(features.names), batch.offsets
    # The bags of each feature in `offsets`, which are more than its own if they were evened.
    strides = [(offsets.shape[0] - 1) // count] * count
    if batch.sizes is not None and batch.batch_sizes is not None:
        strides = list(batch.sizes)
    counts = [output.shape[0]] if count == 1 else batch.counts
    rows = _split(output, counts or id_counts(offsets, strides, output.shape[0]), 0)
    if not batch.is_jagged:
        return rows
    firsts = [0, *accumulate(strides)]
    return [
        jagged(own, offsets[at : at + size + 1] - offsets[at])
        for own, at, size in zip(rows, firsts, batch.sizes or strides, strict=False)
    ]


def _split(output: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    """Unlike `split`'s parts, these can be changed in place. That is safe while `output` is not."""
    return [output] if len(sizes) == 1 else list(output.unsafe_split_with_sizes(sizes, dim))
