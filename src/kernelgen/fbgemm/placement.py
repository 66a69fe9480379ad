"""Turns FBGEMM's specs and cache options into tables."""

import math
from types import SimpleNamespace

import torch

from kernelgen.fbgemm.base import PRUNED_ID, float_type, table_names_from, unsupported
from kernelgen.fbgemm.enums import EmbeddingLocation, SparseType
from kernelgen.tables.table import HostTable, Table

_ROWS_PER_CACHE_SET = 32


def tables_from(given: SimpleNamespace, device: torch.device) -> list[Table]:
    specs = [(rows, dim, EmbeddingLocation(where)) for rows, dim, where, _ in given.embedding_specs]
    dtype = float_type("weights_precision", given.weights_precision)
    cached = sum(rows for rows, _, where in specs if where is EmbeddingLocation.MANAGED_CACHING)
    cache_type = SparseType(given.cache_precision or given.weights_precision).as_dtype()
    unsupported(cache_precision=cached and cache_type is not dtype)
    share = given.cache_load_factor
    if given.cache_sets > 0 and cached:
        share = given.cache_sets * _ROWS_PER_CACHE_SET / cached
    tables = []
    names = table_names_from(given.table_names, len(specs))
    for (rows, dim, location), name in zip(specs, names, strict=True):
        unsupported(EmbeddingLocation=location is EmbeddingLocation.MTIA)
        shape = (rows or 1, dim, name, dtype, PRUNED_ID)  # a shard may have no rows
        resident = EmbeddingLocation.HOST if device.type in ("cpu", "meta") else None
        if location in (resident, EmbeddingLocation.DEVICE) or given.enforce_hbm:
            tables.append(Table(*shape))
        else:
            is_cached = location is EmbeddingLocation.MANAGED_CACHING
            tables.append(HostTable(*shape, cache_rows=math.ceil(rows * share) if is_cached else 0))
    return tables
