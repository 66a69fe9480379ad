"""Reads a sharding plan: refuses what has no kernel, and describes the virtual tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchrec.distributed.embedding_types import EmbeddingComputeKernel as Kernel
from torchrec.distributed.types import ShardingEnv2D, ShardingStrategy
from torchrec.modules.embedding_configs import NoEvictionPolicy, data_type_to_dtype

from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torchrec.virtual import Shard

DENSE_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")
VIRTUAL_KERNELS = {
    "dram_virtual_table": "dram",
    "ssd_virtual_table": "ssd",
    "dram_ssd_virtual_table": "dram_ssd",
}


def read_plan(
    configs: Sequence[Any],
    plan: Mapping[str, Any],
    env: Any,
    options: Mapping[str, Any],
    saves_rows: bool,
) -> tuple[dict[str, Any], dict[str, Shard]]:
    """The plan, with virtual tables marked so that TorchRec leaves them to us, and those tables."""
    if isinstance(env, ShardingEnv2D) and env.sharding_strategy is ShardingStrategy.FULLY_SHARDED:
        raise NotImplementedError("kernelgen does not support ShardingStrategy.FULLY_SHARDED")
    marked, virtual = dict(plan), {}
    for config in configs:
        name, kernel = config.name, plan[config.name].compute_kernel
        if is_virtual(config, kernel, options):
            table = virtual_table(config, kernel, options.get(name, {}), saves_rows)
            _check_sharding(table, config, plan[name], env)
            ids = config.num_embeddings
            virtual[name] = Shard(table, 0, ids, ids, config.total_num_buckets or 1)
            marked[name] = replace(plan[name], compute_kernel=Kernel.CUSTOMIZED_KERNEL.value)
        elif kernel not in DENSE_KERNELS:
            known = ", ".join([*DENSE_KERNELS, *VIRTUAL_KERNELS])
            raise NotImplementedError(f"table {name!r} has the kernel {kernel!r}; we have {known}")
    return marked, virtual


def is_virtual(config: Any, kernel: str, options: Mapping[str, Any]) -> bool:
    return config.use_virtual_table or config.name in options or kernel in VIRTUAL_KERNELS


def virtual_table(
    config: Any, kernel: str, options: Mapping[str, Any], saves_rows: bool
) -> VirtualTable:
    subject = f"virtual table {config.name!r}"
    if not isinstance(options, Mapping):
        raise TypeError(
            f"virtual_tables must give {subject} a dict of options, got {type(options).__name__}"
        )
    if not isinstance(config.virtual_table_eviction_policy, NoEvictionPolicy | None):
        raise NotImplementedError(
            f"{subject} takes an `eviction` in virtual_tables, not a virtual_table_eviction_policy"
        )
    defaults = {
        "checkpoint": "rows" if saves_rows else "commit",
        "backend": VIRTUAL_KERNELS.get(kernel, "dram"),
        "dtype": data_type_to_dtype(config.data_type),
        "init_range": (config.get_weight_init_min(), config.get_weight_init_max()),
    }
    try:
        return VirtualTable(config.embedding_dim, config.name, **{**defaults, **options})
    except (TypeError, ValueError) as error:
        context = "" if saves_rows else ", with save_virtual_rows=False"
        raise type(error)(f"{subject}{context}: {error}") from None


def check_shards(table: VirtualTable, config: Any, kind: str, shard_rows: Sequence[int]) -> None:
    """Raise unless a virtual table can be cut so."""
    subject = f"virtual table {config.name!r}"
    if kind not in ("table_wise", "row_wise"):
        raise NotImplementedError(f"{subject} must be table-wise or row-wise")
    if len(shard_rows) == 1:
        return
    buckets = config.total_num_buckets
    if not buckets or buckets % len(shard_rows) or config.num_embeddings % buckets:
        raise ValueError(
            f"{subject} needs a total_num_buckets that divides num_embeddings and is a "
            f"multiple of its {len(shard_rows)} ranks, got {buckets}"
        )
    if len(set(shard_rows)) > 1:
        raise NotImplementedError(f"{subject} needs shards of equal size")
    if table.url:
        raise NotImplementedError(f"{subject} has one writer on its server, so is table-wise")


def _check_sharding(table: VirtualTable, config: Any, sharding: Any, env: Any) -> None:
    subject = f"virtual table {config.name!r}"
    if isinstance(env, ShardingEnv2D):
        raise NotImplementedError(f"{subject} must be table-wise or row-wise, with no replicas")
    if sharding.key_value_params is not None or config.enable_embedding_update:
        raise NotImplementedError(f"{subject} takes no key_value_params or enable_embedding_update")
    shards = sharding.sharding_spec.shards if sharding.sharding_spec else ()
    check_shards(table, config, sharding.sharding_type, [each.shard_sizes[0] for each in shards])
