"""FBGEMM's flat storage: for each kind of value, the tables of a placement lie back to back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelgen.fbgemm.enums import EmbeddingLocation
from kernelgen.runtime.memory import zeros_in_own_pages
from kernelgen.tables.checkpoint import refuse_checkpoint

STATE_ORDER = ("momentum1", "momentum2", "prev_iter", "row_counter")
_BUFFERS = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
}


class Flat(NamedTuple):
    """One kind of value, such as the weights. `placements` and `offsets` are by table."""

    dev: Tensor
    host: Tensor
    uvm: Tensor
    placements: Tensor
    offsets: Tensor


def flatten(views: Sequence[Tensor], locations: Sequence[int], is_weights: bool) -> Flat:
    """A buffer is a view if its tables lie back to back, and otherwise a copy."""
    members: dict[str, list[Tensor]] = {"dev": [], "host": [], "uvm": []}
    sizes, placements, offsets = dict.fromkeys(members, 0), [], []
    for view, location in zip(views, map(EmbeddingLocation, locations), strict=True):
        if not is_weights and _BUFFERS[location] == "uvm":
            location = EmbeddingLocation.DEVICE if view.ndim == 1 else EmbeddingLocation.MANAGED
        buffer = _BUFFERS[location]
        members[buffer].append(view)
        placements.append(location.value)
        offsets.append(sizes[buffer])
        sizes[buffer] += view.numel()
    dev, host, uvm = (_joined(own) if own else views[0].new_empty(0) for own in members.values())
    codes = torch.tensor(placements, dtype=torch.int32, device="cpu")
    return Flat(dev, host, uvm, codes, torch.tensor(offsets, device="cpu"))


def entries(name: str, flat: Flat, features: list[int]) -> dict[str, Tensor]:
    """A checkpoint lists placements and offsets by feature."""
    by_feature = flat._replace(placements=flat.placements[features], offsets=flat.offsets[features])
    return {f"{name}_{part}": values for part, values in by_feature._asdict().items()}


def member(name: str, flat: Flat, features: list[int]) -> Any:
    """What an attribute such as `weights_dev` or `weights_physical_offsets` holds."""
    prefix, _, part = name.rpartition("_")
    if prefix.endswith("_physical"):
        return getattr(flat, part).tolist()
    return entries(prefix, flat, features)[name]


def tables_in(
    saved: Mapping[str, Tensor], name: str, like: Sequence[Tensor], features: list[int]
) -> list[Tensor]:
    """Each table's values, wherever the module that saved them kept it."""
    placements, offsets = (saved[f"{name}_{part}"].tolist() for part in ("placements", "offsets"))
    keys = [f"{name}_{_BUFFERS[EmbeddingLocation(each)]}" for each in placements]
    count = sum(saved[key].numel() for key in set(keys))
    if count != (wanted := sum(view.numel() for view in like)):
        refuse_checkpoint([f"{name} has {count:,} values, not {wanted:,}"], RuntimeError)
    tables = []
    for index, view in enumerate(like):
        feature = features.index(index)  # all the features of a table have the same entries
        buffer = saved[keys[feature]].detach().flatten()
        tables.append(buffer.narrow(0, offsets[feature], view.numel()).view(view.shape))
    return tables


def cached_rows(
    saved: Mapping[str, Tensor], weights: Sequence[Tensor], features: list[int]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Tables, ids and values: FBGEMM's cache has the newer rows, unless it was flushed."""
    if "lxu_cache_state" not in saved or not saved["lxu_cache_weights"].numel():
        return []
    keys, first_keys = saved["lxu_cache_state"].flatten(), saved["cache_hash_size_cumsum"].tolist()
    found = []
    for index, table in enumerate(weights):
        if (first := first_keys[features.index(index)]) >= 0:
            is_own = (keys >= first) & (keys < first + len(table))
            rows = saved["lxu_cache_weights"][is_own].narrow(1, 0, table.shape[1])
            found.append((table, (keys[is_own] - first).to(table.device), rows.to(table)))
    return found


def flat_view(parts: Sequence[Tensor]) -> Tensor | None:
    """One flat view of contiguous tensors, if they lie back to back in one storage."""
    first, count = parts[0], 0
    for part in parts:
        in_place = part.storage_offset() == first.storage_offset() + count
        if part.numel() and not (in_place and part.untyped_storage() is first.untyped_storage()):
            return None
        count += part.numel()
    return first.as_strided((count,), (1,))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A flat view if there is one, or else a copy, which is on the host if any part is."""
    if (view := flat_view(parts)) is not None:
        return view
    if not any(part.is_cpu for part in parts):
        return torch.cat([part.flatten() for part in parts])
    sizes = [part.numel() for part in parts]
    joined = zeros_in_own_pages((sum(sizes),), parts[0].dtype)  # so that a GPU can map it
    for target, part in zip(joined.split_with_sizes(sizes), parts, strict=True):
        target.copy_(part.flatten())
    return joined
