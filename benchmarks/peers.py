"""The real FBGEMM, holding the same weights as a module of ours."""

from typing import Any

import torch

from kernelgen import EmbeddingBags


def fbgemm_twin(bags: EmbeddingBags, optimizer: str, **options: Any) -> Any:
    """`optimizer` names a member of FBGEMM's `EmbOptimType`."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    on_cpu = bags.device.type == "cpu"
    location = fbgemm.EmbeddingLocation.HOST if on_cpu else fbgemm.EmbeddingLocation.DEVICE
    compute = fbgemm.ComputeDevice.CPU if on_cpu else fbgemm.ComputeDevice.CUDA
    twin = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, location, compute) for table in bags.tables],
        weights_precision=fbgemm.SparseType.from_dtype(bags.tables[0].dtype),
        pooling_mode=fbgemm.PoolingMode[bags.pooling.upper()],
        optimizer=fbgemm.OptimType[optimizer],
        stochastic_rounding=False,
        device=bags.device,
        **options,
    )
    with torch.no_grad():
        for theirs, ours in zip(twin.split_embedding_weights(), bags.weights, strict=True):
            theirs.copy_(ours)
    return twin
