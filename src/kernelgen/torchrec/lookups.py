"""What TorchRec calls a lookup: a rank's kernels for one kind of sharding."""

from collections.abc import Mapping
from typing import Any, cast

from torch import nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel as Kernel

from kernelgen import fbgemm
from kernelgen.torchrec.kernels import dense_kernel, fused_kernel
from kernelgen.torchrec.rebind import find, rebound
from kernelgen.torchrec.virtual import Shard, VirtualEmbedding, VirtualEmbeddingBag

_POOLED = find("embedding_lookup:GroupedPooledEmbeddingsLookup")
_UNPOOLED = find("embedding_lookup:GroupedEmbeddingsLookup")
_create_pooled = rebound(
    find("embedding_lookup:GroupedPooledEmbeddingsLookup._create_embedding_kernel"),
    BatchedFusedEmbeddingBag=fused_kernel("BatchedFusedEmbeddingBag"),
    BatchedDenseEmbeddingBag=dense_kernel("BatchedDenseEmbeddingBag"),
)
_create_unpooled = rebound(
    find("embedding_lookup:GroupedEmbeddingsLookup._create_embedding_kernel"),
    BatchedFusedEmbedding=fused_kernel("BatchedFusedEmbedding"),
    BatchedDenseEmbedding=dense_kernel("BatchedDenseEmbedding"),
)


def local_modules(model: nn.Module) -> list[Any]:
    """Our modules that serve this rank's shards. A fused one has `bags` and `fused`."""
    if hasattr(model, "tbes_configs"):  # a quantized collection, with the shards of every device
        ours = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen
        return [each for each in cast(Any, model).tbes_configs() if isinstance(each, ours)]
    found = []
    for lookup in getattr(model, "_lookups", ()) if hasattr(model, "input_dist") else ():
        if isinstance(getattr(lookup, "module", lookup), _Lookup):
            found += modules_of(lookup)
    return found or [each for child in model.children() for each in local_modules(child)]


def modules_of(lookup: Any) -> list[Any]:
    """A lookup of data-parallel tables comes inside a `DistributedDataParallel`."""
    return [kernel.emb_module for kernel in getattr(lookup, "module", lookup)._emb_modules]


class _Lookup:
    def __init__(self, virtual: Mapping[str, Shard], *arguments: Any, **keywords: Any) -> None:
        self._virtual = virtual
        super().__init__(*arguments, **keywords)


class PooledLookup(_Lookup, _POOLED):  # type: ignore[misc, valid-type]
    def _create_embedding_kernel(
        self, config: Any, device: Any, pg: Any, sharding_type: Any, env: Any
    ) -> Any:
        if config.compute_kernel is Kernel.CUSTOMIZED_KERNEL:
            return VirtualEmbeddingBag(self._virtual, config, pg, device, sharding_type)
        return _create_pooled(self, config, device, pg, sharding_type, env)


class UnpooledLookup(_Lookup, _UNPOOLED):  # type: ignore[misc, valid-type]
    def _create_embedding_kernel(self, config: Any, pg: Any, device: Any, env: Any = None) -> Any:
        if config.compute_kernel is Kernel.CUSTOMIZED_KERNEL:
            self._need_prefetch = True
            return VirtualEmbedding(self._virtual, config, pg, device)
        return _create_unpooled(self, config, pg, device, env)
