"""A sharder for every kind of collection, in one call."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from kernelgen.torchrec.quantized_sharders import quantized_sharders
from kernelgen.torchrec.rebind import find
from kernelgen.torchrec.sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

_FEATURE_PROCESSED = find("fp_embeddingbag:FeatureProcessedEmbeddingBagCollectionSharder")
_MANAGED_BAGS = find("mc_embeddingbag:ManagedCollisionEmbeddingBagCollectionSharder")
_MANAGED = find("mc_embedding:ManagedCollisionEmbeddingCollectionSharder")


class _Wrapping:
    """The sharder of a collection that wraps another, which `inner` shards."""

    def __init__(self, inner: Any, **options: Any) -> None:
        super().__init__(inner, **options)  # type: ignore[call-arg]
        self.inner = inner

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """TorchRec would offer the planner kernels that we lack, or that need a GPU."""
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        available = self.inner.compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in offered if kernel in available]


class FeatureProcessedSharder(_Wrapping, _FEATURE_PROCESSED):  # type: ignore[misc, valid-type]
    pass


class ManagedCollisionBagSharder(_Wrapping, _MANAGED_BAGS):  # type: ignore[misc, valid-type]
    pass


class ManagedCollisionSharder(_Wrapping, _MANAGED):  # type: ignore[misc, valid-type]
    pass


def get_default_sharders(
    fused_params: Mapping[str, Any] | None = None,
    qcomm_codecs_registry: Mapping[str, Any] | None = None,
    *,
    virtual_tables: Mapping[str, Mapping[str, Any]] | None = None,
    save_virtual_rows: bool = True,
    use_index_dedup: bool = False,
) -> list[Any]:
    """TorchRec's default sharders, with our kernels.

    They serve pooled, unpooled, position-weighted and managed-collision collections, and the
    quantized form of each. `fused_params` are for those that are trained.
    """
    codecs = {"qcomm_codecs_registry": qcomm_codecs_registry}
    options: dict[str, Any] = {"virtual_tables": virtual_tables, **codecs}
    options["save_virtual_rows"] = save_virtual_rows
    pooled = EmbeddingBagCollectionSharder(fused_params, **options)
    unpooled = EmbeddingCollectionSharder(fused_params, use_index_dedup=use_index_dedup, **options)
    ours: list[Any] = [
        pooled,
        unpooled,
        FeatureProcessedSharder(pooled, **codecs),
        ManagedCollisionBagSharder(pooled, **codecs),
        ManagedCollisionSharder(unpooled, **codecs),
        *quantized_sharders(None),
    ]
    served = {sharder.module_type for sharder in ours}
    theirs = find("sharding_plan:get_default_sharders")()
    return ours + [sharder for sharder in theirs if sharder.module_type not in served]


def get_inference_sharders(fused_params: Mapping[str, Any] | None = None) -> list[Any]:
    """For `shard_quant_model`. `fused_params` are added to those of its own sharders."""
    defaults = import_module("torchrec.inference.modules").DEFAULT_FUSED_PARAMS
    return quantized_sharders({**defaults, **(fused_params or {})})
