"""TorchRec's two sharders, and the sharded modules that they make."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from kernelgen.torchrec import id_ranges
from kernelgen.torchrec.checkpoints import SavesVirtualTables
from kernelgen.torchrec.kernels import DenseTables, FusedTables
from kernelgen.torchrec.lookups import PooledLookup, UnpooledLookup, modules_of
from kernelgen.torchrec.plans import DENSE_KERNELS, VIRTUAL_KERNELS, read_plan
from kernelgen.torchrec.rebind import UnsupportedTorchRec, find, rebound
from kernelgen.torchrec.scaling import share_overflows
from kernelgen.torchrec.virtual import Shard

# Of any sharder, since the pooled and the unpooled one may be given the same `virtual_tables`.
_collections: "WeakSet[_Sharded]" = WeakSet()


class _Sharded(SavesVirtualTables):
    """Adds our lookups to a sharded module, and its virtual tables to its state dict."""

    _lookups: list[Any]
    module_sharding_plan: Mapping[str, Any]

    def __init__(
        self,
        virtual: Mapping[str, Shard],
        named: Mapping[str, Any],
        configs: Sequence[Any],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self._virtual = virtual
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
        module.register_state_dict_post_hook(_Sharded._after_saving)
        module.register_load_state_dict_pre_hook(_Sharded._before_loading)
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
            getattr(self, self.tables_attribute)[name].weight = placeholder
        super().reset_parameters()  # type: ignore[misc]

    def _after_saving(self, saved: dict[str, Any], prefix: str, _: object) -> None:
        self._check_names()
        self.save_virtual_tables(saved, prefix)

    def _before_loading(
        self,
        saved: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *_: Any,
    ) -> None:
        self._check_names()
        self.load_virtual_tables(saved, prefix, missing)


def _finish_id_check(ctx: Any) -> None:
    """By now the ids have arrived, so a pipeline does not wait for the other ranks again."""
    if (check := vars(ctx).pop("check_ids", None)) is not None:
        check()


class ShardedEmbeddingBagCollection(_Sharded, find("embeddingbag:ShardedEmbeddingBagCollection")):  # type: ignore[misc]
    tables_attribute = "embedding_bags"

    def _create_lookups(self) -> None:
        for sharding in self._embedding_shardings:
            self._add_lookup(sharding, "GroupedPooledEmbeddingsLookup", PooledLookup)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """The sums of row-wise shards are divided afterwards, to make a mean.

        TorchRec then divides the outputs of every other sharding too, whatever their pooling.
        """
        if not self._has_mean_pooling_callback:
            return super().input_dist(ctx, features)
        # It goes by a feature's name, but another table may take that feature's mean.
        self._pooling_type_to_rs_features[PoolingType.SUM.value] = []
        awaitable = super().input_dist(ctx, features)
        ctx.divisor = ctx.divisor.where(self._columns_to_divide, 1)
        return awaitable

    @cached_property
    def _columns_to_divide(self) -> torch.Tensor:
        configs, plan = self._embedding_bag_configs, self.module_sharding_plan
        summed = {
            name
            for config, names in zip(configs, get_embedding_names_by_table(configs), strict=True)
            if config.pooling is PoolingType.MEAN
            and plan[config.name].sharding_type in ("row_wise", "table_row_wise")
            for name in names
        }
        outputs = zip(self._embedding_names, self._embedding_dims, strict=True)
        columns = [name in summed for name, dim in outputs for _ in range(dim)]
        return torch.tensor(columns, device=self._device)


class ShardedEmbeddingCollection(_Sharded, find("embedding:ShardedEmbeddingCollection")):  # type: ignore[misc]
    tables_attribute = "embeddings"

    def _create_lookups(self) -> None:
        if self.enable_embedding_update:
            raise NotImplementedError("kernelgen does not support enable_embedding_update")
        for sharding in self._sharding_type_to_sharding.values():
            self._add_lookup(sharding, "GroupedEmbeddingsLookup", UnpooledLookup)


def configs_of(collection: Any) -> Sequence[Any]:
    is_pooled = hasattr(collection, "embedding_bag_configs")
    return list(collection.embedding_bag_configs() if is_pooled else collection.embedding_configs())


class TableSharder:
    """Takes the arguments of TorchRec's sharder, and two more.

    Args:
        virtual_tables: for the name of a table that is to be virtual, options of `VirtualTable`.
        save_virtual_rows: whether state dicts hold those tables' rows, or else name commits.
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
        self.virtual_tables, self.save_virtual_rows = virtual_tables or {}, save_virtual_rows

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in offered if kernel in (*DENSE_KERNELS, *VIRTUAL_KERNELS)]

    def shard(self, module: Any, params: Any, env: Any, *arguments: Any, **keywords: Any) -> Any:
        is_pooled, configs = hasattr(module, "embedding_bag_configs"), configs_of(module)
        plan, virtual = read_plan(configs, params, env, self.virtual_tables, self.save_virtual_rows)
        # TorchRec copies a collection's weights into its shards, except from these devices.
        if virtual and module.device.type not in (("meta", "cpu") if is_pooled else ("meta",)):
            raise ValueError(
                f"table {min(virtual)!r} is virtual, so build its collection on the meta device"
            )
        kind = self.sharded_module_type
        ours = {kind.__name__: partial(kind, virtual, self.virtual_tables, configs)}
        shard = rebound(super().shard.__func__, **ours)  # type: ignore[misc]
        sharded = shard(self, module, plan, env, *arguments, **keywords)
        for each in chain.from_iterable(map(modules_of, sharded._lookups)):
            if isinstance(each, FusedTables):
                each.scaler = self._scaler
            elif not isinstance(each, DenseTables):
                raise UnsupportedTorchRec("it built kernels of its own, past our hooks")
        group = getattr(env, "global_pg", env.process_group)
        if self._scaler is not None and group is not None and group.size() > 1:
            for lookup in sharded._lookups:
                # A virtual shard saves a count of its own.
                own = [m.fused for m in modules_of(lookup) if type(m) is FusedTables and m.fused]
                share_overflows(lookup, own, self._scaler, group)
        return sharded


class EmbeddingBagCollectionSharder(
    TableSharder,
    find("embeddingbag:EmbeddingBagCollectionSharder"),  # type: ignore[misc]
):
    __doc__ = TableSharder.__doc__
    sharded_module_type = ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(TableSharder, find("embedding:EmbeddingCollectionSharder")):  # type: ignore[misc]
    __doc__ = TableSharder.__doc__
    sharded_module_type = ShardedEmbeddingCollection
