"""The modules that serve a device's quantized shards, and the lookups that hold them."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as original
from torch import Tensor, fx, nn

from kernelgen import fbgemm
from kernelgen.torchrec.rebind import builder, find

# What FBGEMM's module puts in a state dict. The collection saves the rows.
_SAVED = (
    *("D_offsets", "rows_per_table", "bounds_check_warning", "weights_tys"),
    *("index_remappings_array_offsets", "index_remappings_array"),
    *("index_remapping_hash_table_offsets", "index_remapping_hash_table"),
    *("original_rows_per_table", "table_wise_cache_miss", "lxu_cache_weights"),
)


class IntNBitTableBatchedEmbeddingBagsCodegen(
    fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen, original.IntNBitTableBatchedEmbeddingBagsCodegen
):
    """TorchRec's tools know it by FBGEMM's class, and its tracer by that name."""

    named_modules = nn.Module.named_modules  # so none of those tools is refused

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if isinstance(indices, fx.Proxy):
            raise NotImplementedError(
                f"torch.fx cannot trace into kernelgen's tables. Give the tracer leaf_modules="
                f"[{type(self).__name__!r}], and register them as get_inference_sharders() does"
            )
        return super().forward(indices, offsets, per_sample_weights)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "TorchScript cannot run kernelgen's tables. Shard with TorchRec's own sharders for that"
        )

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        saved = {} if destination is None else destination
        saved.update({prefix + name: getattr(self, name) for name in _SAVED})
        return saved

    def _has_own_rows(self, loading: object) -> bool:
        return False


class IntNBitTableBatchedEmbeddingBagsCodegenWithLength(IntNBitTableBatchedEmbeddingBagsCodegen):
    def forward(
        self, indices: Tensor, lengths: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        return super().forward(indices, offsets, per_sample_weights)


def _lookup(kernel: str, on_device: str, on_all: str) -> dict[str, Callable[..., Any]]:
    """Each of these classes of TorchRec makes those of the one before."""
    names = {"IntNBitTableBatchedEmbeddingBagsCodegen": IntNBitTableBatchedEmbeddingBagsCodegen}
    if kernel.endswith("Bag"):
        with_lengths = IntNBitTableBatchedEmbeddingBagsCodegenWithLength
        names[with_lengths.__name__] = with_lengths
    make = builder(find(f"quant_embedding_kernel:{kernel}"), **names)
    make = builder(find(f"embedding_lookup:{on_device}"), **{kernel: make})
    return {on_all: builder(find(f"embedding_lookup:{on_all}"), **{on_device: make})}


# The global names to rebind in a sharding's `create_lookup`.
POOLED = _lookup(
    "QuantBatchedEmbeddingBag",
    "MetaInferGroupedPooledEmbeddingsLookup",
    "InferGroupedPooledEmbeddingsLookup",
)
UNPOOLED = _lookup(
    "QuantBatchedEmbedding", "MetaInferGroupedEmbeddingsLookup", "InferGroupedEmbeddingsLookup"
)
