"""Refuses the ids that TorchRec would fold onto other rows of a virtual table."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import torch
import torch.distributed as dist


def widened(features: Any) -> Any:
    """TorchRec casts a shard's size to the type of the ids, and int32 may not hold it."""
    if features.values().dtype == torch.int64:
        return features
    wide = copy(features)
    wide._values = features.values().long()
    return wide


def start_check(
    features: Any, configs: Sequence[Any], group: dist.ProcessGroup | None
) -> Callable[[], None]:
    """The result raises on every rank if any has a bad id, so that none is left waiting."""
    ids: Mapping[str, torch.Tensor] = dict(
        zip(features.keys(), features.values().split(features.length_per_key()), strict=True)
    )
    lasts = [config.num_embeddings - 1 for config in configs]
    tables = [torch.cat([ids[name] for name in config.feature_names]) for config in configs]
    counts = torch.stack(
        [(own.clamp(0, last) != own).sum() for own, last in zip(tables, lasts, strict=True)]
    )
    summing = None if group is None else dist.all_reduce(counts, group=group, async_op=True)

    def finish() -> None:
        if summing is not None:
            summing.wait()
        for config, count in zip(configs, counts.tolist(), strict=True):
            if count:
                raise IndexError(
                    f"virtual table {config.name!r} takes ids in [0, {config.num_embeddings}) when "
                    f"it is row-wise or its ids are deduplicated, and this batch has {count} "
                    "outside that. Take ids modulo num_embeddings"
                )

    return finish
