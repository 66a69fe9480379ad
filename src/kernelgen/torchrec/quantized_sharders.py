"""Sharders for TorchRec's quantized collections. The sharded modules are of TorchRec's classes."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torchrec.modules.embedding_configs import PoolingType

from kernelgen.torchrec.quantized_kernels import POOLED, UNPOOLED
from kernelgen.torchrec.rebind import UnsupportedTorchRec, find, rebound


class QuantSharder:
    """Takes the arguments of TorchRec's sharder of the same name."""

    sharded: ClassVar[str]  # where TorchRec has the class of the sharded module

    def shard(self, module: Any, params: Any, *arguments: Any, **keywords: Any) -> Any:
        is_pooled = hasattr(module, "embedding_bag_configs")
        for config in module.embedding_bag_configs() if is_pooled else ():
            _check_pooling(config, params[config.name])
        kind = find(self.sharded)
        make = partial(_sharded_module, kind, POOLED if is_pooled else UNPOOLED)
        shard = rebound(super().shard.__func__, **{kind.__name__: make})  # type: ignore[misc]
        return shard(self, module, params, *arguments, **keywords)


def _check_pooling(config: Any, sharding: Any) -> None:
    is_split = sharding.sharding_type == "row_wise" and len(sharding.ranks) > 1
    if is_split and config.pooling is PoolingType.MEAN:
        raise NotImplementedError(
            f"quantized table {config.name!r} takes means, so it cannot be row-wise: TorchRec "
            "would add up the means of its shards. Constrain it to table_wise or column_wise"
        )


def _sharded_module(
    kind: Any, lookup: Mapping[str, object], *arguments: Any, **keywords: Any
) -> Any:
    """Not a subclass, since TorchRec's tools test for the very class."""
    module = kind.__new__(kind)

    def create_lookups(fused_params: Any, device: Any = None) -> None:
        del vars(module)["_create_lookups"]
        for sharding in module._sharding_type_device_group_to_sharding.values():
            create = rebound(type(sharding).create_lookup, **lookup)
            module._lookups.append(create(sharding, device=device, fused_params=fused_params))

    vars(module)["_create_lookups"] = create_lookups
    module.__init__(*arguments, **keywords)
    if "_create_lookups" in vars(module):
        raise UnsupportedTorchRec("it built kernels of its own, past our hooks")
    return module


def _their(module: str, name: str) -> Any:
    return find(f"{module}:Quant{name}CollectionSharder")


class QuantEmbeddingBagCollectionSharder(
    QuantSharder,
    _their("quant_embeddingbag", "EmbeddingBag"),  # type: ignore[misc]
):
    __doc__ = QuantSharder.__doc__
    sharded = "quant_embeddingbag:ShardedQuantEmbeddingBagCollection"


class QuantEmbeddingCollectionSharder(QuantSharder, _their("quant_embedding", "Embedding")):  # type: ignore[misc]
    __doc__ = QuantSharder.__doc__
    sharded = "quant_embedding:ShardedQuantEmbeddingCollection"


class QuantFeatureProcessedSharder(
    QuantSharder,
    _their("quant_embeddingbag", "FeatureProcessedEmbeddingBag"),  # type: ignore[misc]
):
    sharded = "quant_embeddingbag:ShardedQuantFeatureProcessedEmbeddingBagCollection"


class QuantManagedCollisionBagSharder(
    QuantSharder,
    _their("quant_embeddingbag", "ManagedCollisionEmbeddingBag"),  # type: ignore[misc]
):
    sharded = "quant_embeddingbag:ShardedQuantManagedCollisionEmbeddingBagCollection"


class QuantManagedCollisionSharder(
    QuantSharder,
    _their("quant_embedding", "ManagedCollisionEmbedding"),  # type: ignore[misc]
):
    sharded = "quant_embedding:ShardedQuantManagedCollisionEmbeddingCollection"


def quantized_sharders(fused_params: Mapping[str, Any] | None) -> list[Any]:
    collisions = find("mc_modules:InferManagedCollisionCollectionSharder")
    pooled = QuantEmbeddingBagCollectionSharder(fused_params)
    unpooled = QuantEmbeddingCollectionSharder(fused_params)
    return [
        pooled,
        unpooled,
        QuantFeatureProcessedSharder(fused_params),
        QuantManagedCollisionBagSharder(pooled, collisions()),
        QuantManagedCollisionSharder(unpooled, collisions()),
    ]
