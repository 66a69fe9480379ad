"""TorchRec's two sharders, and the sharded modules that they make."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.torchrec import id_ranges
from kernelgen.torchrec.in_place import LoadedInPlace
from kernelgen.torchrec.kernels import DenseTables, FusedTables
from kernelgen.torchrec.lookups import PooledLookup, UnpooledLookup
from kernelgen.torchrec.plans import DENSE_KERNELS, VIRTUAL_KERNELS, read_plan
from kernelgen.torchrec.rebind import UnsupportedTorchRec, find, rebound
from kernelgen.torchrec.scaling import share_overflows
from kernelgen.torchrec.virtual import Shard, VirtualTables

# Of any sharder, since the pooled and the unpooled one may be given the same `virtual_tables`.
_collections: "WeakSet[_Sharded]" = WeakSet()


def local_modules(model: nn.Module) -> list[Any]:
    """The modules that serve this rank's shards. A fused one has `bags` and `fused`."""
    found = []
    for lookup in getattr(model, "_lookups", ()) if hasattr(model, "input_dist") else ():
        kernels = getattr(lookup, "module", lookup)._emb_modules
        found += [kernel.emb_module for kernel in kernels]
    return found or [each for child in model.children() for each in local_modules(child)]


class _Sharded:
    """Adds our lookups to a sharded module, and its virtual tables to its state dict."""

    _tables_attribute: ClassVar[str]
    _lookups: list[Any]
    _env: Any
    module_sharding_plan: Mapping[str, Any]

    def __init__(
        self,
        virtual: Mapping[str, Shard],
        saves_rows: bool,
        named: Mapping[str, Any],
        configs: Sequence[Any],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self._virtual, self._saves_rows = virtual, saves_rows
        self._named, self._unchecked_names = named, named.keys() - virtual.keys()
        super().__init__(*arguments, **keywords)
        dedups = getattr(self, "_use_index_dedup", False)
        self._bounded = [
            config
            for config in configs
            if config.name in virtual
            and (dedups or len(self.module_sharding_plan[config.name].ranks) > 1)
        ]
        module: Any = self
        module.register_state_dict_post_hook(_Sharded._save_virtual_tables)
        module.register_load_state_dict_pre_hook(_Sharded._load_virtual_tables)
        _collections.add(self)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        self._check_names()
        if self._bounded:
            features = id_ranges.widened(maybe_td_to_kjt(features))
            ctx.check_ids = id_ranges.start_check(features, self._bounded, self._env.process_group)
        return super().input_dist(ctx, features)  # type: ignore[misc]

    def compute(self, ctx: Any, features: Any) -> Any:
        _finish_id_check(ctx)
        return super().compute(ctx, features)  # type: ignore[misc]

    def compute_and_output_dist(self, ctx: Any, features: Any) -> Any:
        _finish_id_check(ctx)
        return super().compute_and_output_dist(ctx, features)  # type: ignore[misc]

    def _check_names(self) -> None:
        """A name in `virtual_tables` may be of another collection, so this waits for first use.

        That one is of the same model, which has one `env`, or was given the very same options.
        """
        for other in _collections if self._unchecked_names else ():
            if other._env is self._env or other._named is self._named:
                self._unchecked_names -= other._virtual.keys() & other._named.keys()
        if self._unchecked_names:
            raise ValueError(
                f"virtual_tables names {sorted(self._unchecked_names)}, but no such table was "
                f"sharded with those options. This collection has {list(self.module_sharding_plan)}"
            )

    def _add_lookup(self, sharding: Any, replaced: str, lookup: Callable[..., Any]) -> None:
        create = rebound(type(sharding).create_lookup, **{replaced: partial(lookup, self._virtual)})
        self._lookups.append(create(sharding))

    def reset_parameters(self) -> None:
        """TorchRec expects a parameter for every table, so a virtual one gets an empty one."""
        for name in self._virtual:
            placeholder: Any = nn.Parameter(torch.empty(0), requires_grad=False)
            placeholder._in_backward_optimizers = [EmptyFusedOptimizer()]
            getattr(self, self._tables_attribute)[name].weight = placeholder
        super().reset_parameters()  # type: ignore[misc]

    def _local_shards(self) -> dict[str, tuple[VirtualTables, int]]:
        """The module and index of each virtual table that has a shard on this rank."""
        modules = local_modules(self) if self._saves_rows else []  # type: ignore[arg-type]
        return {
            str(shard.table.name): (module, index)
            for module in modules
            if isinstance(module, VirtualTables)
            for index, shard in enumerate(module.shards)
        }

    def _save_virtual_tables(self, saved: dict[str, Any], prefix: str, _: object) -> None:
        self._check_names()
        tables = f"{prefix}{self._tables_attribute}."
        for name in self._virtual:
            saved.pop(f"{tables}{name}.weight", None)
        for name, (module, index) in self._local_shards().items():
            buckets = module.save_buckets(index)
            saved[tables + name] = LoadedInPlace(buckets, name, self._receive_buckets)

    @uninterrupted
    def _receive_buckets(self, name: str, buckets: dict[str, bytes]) -> bool:
        module, index = self._local_shards()[name]
        if is_whole := buckets.keys() >= set(module.shards[index].bucket_keys):
            module.checked_load(index, buckets)()
        elif len(buckets) == 1:  # the others may never come, if the table was saved in fewer
            module.read_bucket(index, *buckets.values())
        return is_whole

    @uninterrupted
    def _load_virtual_tables(
        self,
        saved: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *_: Any,
    ) -> None:
        self._check_names()
        tables, loads = f"{prefix}{self._tables_attribute}.", []
        buckets = {name: _take_buckets(saved, tables + name) for name in self._virtual}
        for name, (module, index) in self._local_shards().items():
            keys = module.shards[index].bucket_keys
            if absent := [f"{tables}{name}.{key}" for key in keys if key not in buckets[name]]:
                missing += absent
            else:
                loads.append(module.checked_load(index, buckets[name]))
        for load in loads:
            load()
        saved.update({f"{tables}{name}.weight": torch.empty(0) for name in self._virtual})


def _finish_id_check(ctx: Any) -> None:
    """By now the ids have arrived, so a pipeline does not wait for the other ranks again."""
    if (check := vars(ctx).pop("check_ids", None)) is not None:
        check()


def _take_buckets(saved: dict[str, Any], table: str) -> dict[str, bytes]:
    """Up to 0.3.0, each bucket had a key of the state dict itself."""
    flat = [key for key in saved if key.startswith(f"{table}.bucket")]
    return {**saved.pop(table, {}), **{key.rpartition(".")[2]: saved.pop(key) for key in flat}}


class ShardedEmbeddingBagCollection(_Sharded, find("embeddingbag:ShardedEmbeddingBagCollection")):  # type: ignore[misc]
    _tables_attribute = "embedding_bags"

    def _create_lookups(self) -> None:
        for sharding in self._embedding_shardings:
            self._add_lookup(sharding, "GroupedPooledEmbeddingsLookup", PooledLookup)


class ShardedEmbeddingCollection(_Sharded, find("embedding:ShardedEmbeddingCollection")):  # type: ignore[misc]
    _tables_attribute = "embeddings"

    def _create_lookups(self) -> None:
        if self.enable_embedding_update:
            raise NotImplementedError("kernelgen does not support enable_embedding_update")
        for sharding in self._sharding_type_to_sharding.values():
            self._add_lookup(sharding, "GroupedEmbeddingsLookup", UnpooledLookup)


class _Sharder:
    """Takes the arguments of TorchRec's sharder, and two more.

    Args:
        virtual_tables: for the name of a table that is to be virtual, options of `VirtualTable`.
        save_virtual_rows: whether state dicts hold those tables' rows.
    """

    sharded_module_type: ClassVar[type]

    def __init__(
        self,
        fused_params: Mapping[str, Any] | None = None,
        *arguments: Any,
        virtual_tables: Mapping[str, Mapping[str, Any]] | None = None,
        save_virtual_rows: bool = True,
        **keywords: Any,
    ) -> None:
        # TorchRec makes deep copies of `fused_params`, and a copy of a scaler never scales a loss.
        self._scaler = (fused_params or {}).get("scaler")
        if fused_params and "scaler" in fused_params:
            fused_params = {key: value for key, value in fused_params.items() if key != "scaler"}
        super().__init__(fused_params, *arguments, **keywords)  # type: ignore[call-arg]
        self._virtual_tables, self._save_virtual_rows = virtual_tables or {}, save_virtual_rows

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in offered if kernel in (*DENSE_KERNELS, *VIRTUAL_KERNELS)]

    def shard(self, module: Any, params: Any, env: Any, *arguments: Any, **keywords: Any) -> Any:
        is_pooled = hasattr(module, "embedding_bag_configs")
        configs = module.embedding_bag_configs() if is_pooled else module.embedding_configs()
        plan, virtual = read_plan(configs, params, env, self._virtual_tables)
        # TorchRec copies a collection's weights into its shards, except from these devices.
        if virtual and module.device.type not in (("meta", "cpu") if is_pooled else ("meta",)):
            raise ValueError(
                f"table {min(virtual)!r} is virtual, so build its collection on the meta device"
            )
        kind = self.sharded_module_type
        ours = {
            kind.__name__: partial(
                kind, virtual, self._save_virtual_rows, self._virtual_tables, configs
            )
        }
        shard = rebound(super().shard.__func__, **ours)  # type: ignore[misc]
        sharded = shard(self, module, plan, env, *arguments, **keywords)
        for each in local_modules(sharded):
            if isinstance(each, FusedTables):
                each.scaler = self._scaler
            elif not isinstance(each, DenseTables):
                raise UnsupportedTorchRec("it built kernels of its own, past our hooks")
        group = getattr(env, "global_pg", env.process_group)
        if self._scaler is not None and group is not None and group.size() > 1:
            for lookup in sharded._lookups:
                share_overflows(lookup, self._scaler, group)
        return sharded


class EmbeddingBagCollectionSharder(_Sharder, find("embeddingbag:EmbeddingBagCollectionSharder")):  # type: ignore[misc]
    __doc__ = _Sharder.__doc__
    sharded_module_type = ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_Sharder, find("embedding:EmbeddingCollectionSharder")):  # type: ignore[misc]
    __doc__ = _Sharder.__doc__
    sharded_module_type = ShardedEmbeddingCollection
