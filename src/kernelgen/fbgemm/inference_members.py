"""The attributes with which FBGEMM's inference module describes itself. Each is made when read."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm.enums import EmbeddingLocation, SparseType
from kernelgen.fbgemm.sizes import align_to_cacheline, rounded_row_size_in_bytes
from kernelgen.fbgemm.state_dict import table_layout

_HOST, _DEVICE = EmbeddingLocation.HOST, EmbeddingLocation.DEVICE
_MANAGED = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING


def _layout(name: str, module: Any) -> Tensor:
    shapes = [spec[1:3] for spec in module.embedding_specs]
    return table_layout(shapes, module.feature_table_map)[name].to(module.current_device)


def _types(module: Any) -> Tensor:
    kinds = [SparseType(module.embedding_specs[at][3]).as_int() for at in module.feature_table_map]
    return torch.tensor(kinds, dtype=torch.uint8, device=module.current_device)


def _widest(kind: SparseType, module: Any) -> int:
    dims = (dim for _, _, dim, own, _ in module.embedding_specs if SparseType(own) is kind)
    return max(dims, default=0)


def _size(locations: tuple[EmbeddingLocation, ...], module: Any) -> int:
    return sum(
        align_to_cacheline(rows * rounded_row_size_in_bytes(dim, kind, module.row_alignment))
        for _, rows, dim, kind, location in module.embedding_specs
        if EmbeddingLocation(location) in locations
    )


def _remappings(module: Any) -> list[Tensor]:
    """Empty for a table that has none."""
    own, empty = module.bags.remappings, _zeros((0,), torch.int32, module)
    return [own.get(table.name, empty) for table in module.bags.tables]


def _remapping_offsets(module: Any) -> Tensor:
    ends = accumulate(map(len, _remappings(module)), initial=0)
    return torch.tensor(list(ends), device=module.current_device)


def _rows_before_pruning(module: Any) -> Tensor:
    pairs = zip(_remappings(module), module.embedding_specs, strict=True)
    rows = [len(remapping) or spec[1] for remapping, spec in pairs]
    return torch.tensor([rows[at] for at in module.feature_table_map], device=module.current_device)


def _if_remapped(member: Callable[[Any], Tensor], module: Any) -> Tensor:
    return member(module) if module.bags.remappings else _zeros((0,), torch.int64, module)


def _table_misses(module: Any) -> Tensor:
    is_recorded = module.record_cache_metrics.record_tablewise_cache_miss
    return _zeros((len(module.feature_table_map) * is_recorded,), torch.int64, module)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, module: Any) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=module.current_device)


def _fp8(field: str, module: Any) -> int:
    return next((getattr(each, field) for each in module.bags.formats if hasattr(each, field)), -1)


MEMBERS: dict[str, Callable[[Any], Any]] = {
    **{name: partial(_layout, name) for name in ("D_offsets", "rows_per_table")},
    "weights_tys": _types,
    "feature_names": lambda module: [spec[0] for spec in module.embedding_specs],
    **{f"max_int{bits}_D": partial(_widest, SparseType[f"INT{bits}"]) for bits in (2, 4, 8)},
    **{f"max_float{bits}_D": partial(_widest, SparseType[f"FP{bits}"]) for bits in (8, 16, 32)},
    "host_size": partial(_size, (_HOST,)),
    "dev_size": partial(_size, (_DEVICE,)),
    "uvm_size": partial(_size, _MANAGED),
    **{f"fp8_{name}": partial(_fp8, name) for name in ("exponent_bits", "exponent_bias")},
    "index_remappings_array": lambda module: torch.cat(_remappings(module)),
    "index_remappings_array_offsets": partial(_if_remapped, _remapping_offsets),
    "original_rows_per_table": partial(_if_remapped, _rows_before_pruning),
    # There is no hash table and no cache, so these are as in a module of FBGEMM's that has none.
    "index_remapping_hash_table": partial(_zeros, (0,), torch.int32),
    "index_remapping_hash_table_offsets": partial(_zeros, (0,), torch.int64),
    "index_remapping_hash_table_cpu": lambda module: None,
    "lxu_cache_weights": partial(_zeros, (0, 0), torch.uint8),
    **dict.fromkeys(("max_D_cache", "total_cache_hash_size"), lambda module: 0),
    "cache_miss_counter": lambda module: module.get_cache_miss_counter(),
    "table_wise_cache_miss": _table_misses,
    "uvm_cache_stats": lambda module: module.get_uvm_cache_stats(),
    "uvm_cache_stats_size": lambda module: len(module.get_uvm_cache_stats()),
}
