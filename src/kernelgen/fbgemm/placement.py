"""Turns FBGEMM's specs and cache options into tables."""

import math
from collections.abc import Sequence

import torch

from kernelgen.fbgemm.base import PRUNED_ID, float_type, table_names_from, unsupported
from kernelgen.fbgemm.enums import ComputeDevice, EmbeddingLocation, SparseType
from kernelgen.tables.holder import reserved_names
from kernelgen.tables.table import FP8, HostTable, Table

ROWS_PER_CACHE_SET = 32


def tables_from(
    embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
    table_names: Sequence[str] | None,
    device: torch.device,
    precision: SparseType,
    cache_precision: SparseType | None,
    cache_load_factor: float,
    cache_sets: int,
    enforce_hbm: bool,
) -> list[Table]:
    specs = [(rows, dim, EmbeddingLocation(where)) for rows, dim, where, _ in embedding_specs]
    dtype = FP8 if precision is SparseType.NFP8 else float_type("weights_precision", precision)
    cached = sum(rows for rows, _, where in specs if where is EmbeddingLocation.MANAGED_CACHING)
    # FBGEMM caches fp8 rows in fp16, and TorchRec asks for that by name.
    allowed = (precision, SparseType.FP16) if dtype is FP8 else (precision,)
    unsupported(cache_precision=cached and SparseType(cache_precision or precision) not in allowed)
    is_by_sets = cache_sets > 0 and cached
    share = cache_sets * ROWS_PER_CACHE_SET / cached if is_by_sets else cache_load_factor
    # FBGEMM takes any label, such as "training", but a parameter cannot have every name.
    labels = table_names_from(table_names, len(specs))
    taken = reserved_names(labels)
    names = table_names_from([f"{n}_table" if n in taken else n for n in labels], len(specs))
    tables = []
    for (rows, dim, location), name in zip(specs, names, strict=True):
        unsupported(EmbeddingLocation=location is EmbeddingLocation.MTIA)
        # A shard with no rows gets one for the kernels to point at, which no id reads or trains.
        shape = (rows or 1, dim, name, dtype, PRUNED_ID if rows else 0)
        resident = EmbeddingLocation.HOST if device.type in ("cpu", "meta") else None
        if location in (resident, EmbeddingLocation.DEVICE) or enforce_hbm:
            tables.append(Table(*shape))
        else:
            is_cached = location is EmbeddingLocation.MANAGED_CACHING
            tables.append(HostTable(*shape, cache_rows=math.ceil(rows * share) if is_cached else 0))
    return tables
