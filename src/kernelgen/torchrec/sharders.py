"""TorchRec's two sharders, and the sharded modules that they make."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from torchrec.optim.fused import EmptyFusedOptimizer

from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.torchrec.kernels import DenseTables, FusedTables
from kernelgen.torchrec.lookups import PooledLookup, UnpooledLookup
from kernelgen.torchrec.plans import DENSE_KERNELS, VIRTUAL_KERNELS, read_plan
from kernelgen.torchrec.rebind import UnsupportedTorchRec, find, rebound
from kernelgen.torchrec.scaling import share_overflows
from kernelgen.torchrec.virtual import Shard, VirtualTables

# By any sharder, since the pooled and the unpooled one may be given the same `virtual_tables`.
_made_virtual: set[str] = set()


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

    def __init__(
        self,
        virtual: Mapping[str, Shard],
        saves_rows: bool,
        named: Iterable[str],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self._virtual, self._saves_rows = virtual, saves_rows
        self._unchecked_names = set(named)
        super().__init__(*arguments, **keywords)
        module: Any = self
        module.register_state_dict_post_hook(_Sharded._save_virtual_tables)
        module.register_load_state_dict_pre_hook(_Sharded._load_virtual_tables)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """A name in `virtual_tables` may be of any collection, so it is checked on first use."""
        if self._unchecked_names:
            if unknown := sorted(self._unchecked_names - _made_virtual):
                raise ValueError(f"virtual_tables names {unknown}, but no such table was sharded")
            self._unchecked_names = set()
        return super().input_dist(ctx, features)  # type: ignore[misc]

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

    def _virtual_shards(self, prefix: str) -> Iterator[tuple[VirtualTables, int, str]]:
        modules = local_modules(self) if self._saves_rows else []  # type: ignore[arg-type]
        for module in modules:
            for index, shard in enumerate(module.shards if type(module) is VirtualTables else ()):
                yield module, index, f"{prefix}{self._tables_attribute}.{shard.table.name}.bucket"

    def _save_virtual_tables(self, saved: dict[str, Any], prefix: str, _: object) -> None:
        for name in self._virtual:
            saved.pop(f"{prefix}{self._tables_attribute}.{name}.weight", None)
        for module, index, key in self._virtual_shards(prefix):
            saved.update({f"{key}{n}": rows for n, rows in module.save_buckets(index).items()})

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
        loads = []
        for module, index, start in self._virtual_shards(prefix):
            keys = [f"{start}{bucket}" for bucket in module.shards[index].own_buckets]
            if absent := [key for key in keys if key not in saved]:
                missing += absent
            else:
                loads.append(module.checked_load(index, [saved[key] for key in keys]))
        for load in loads:
            load()
        for name in self._virtual:
            table = f"{prefix}{self._tables_attribute}.{name}."
            for key in [key for key in saved if key.startswith(f"{table}bucket")]:
                del saved[key]
            saved[f"{table}weight"] = torch.empty(0)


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
        _made_virtual.update(virtual)
        kind = self.sharded_module_type
        ours = {
            kind.__name__: partial(kind, virtual, self._save_virtual_rows, self._virtual_tables)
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
