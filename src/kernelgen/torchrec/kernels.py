"""What TorchRec calls a kernel: the module that serves one group of a rank's shards."""

from collections.abc import Iterator
from typing import Any

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as original

from kernelgen import fbgemm
from kernelgen.fbgemm.flat_buffers import flat_view
from kernelgen.torchrec.optimizer import ShardOptimizer
from kernelgen.torchrec.rebind import find, rebound

_WIDTH_CHECK = "_assert_local_cols_divisible_by_4"
_Slice = find("composable.table_batched_embedding_slice:TableBatchedEmbeddingSlice")


class FusedTables(
    fbgemm.SplitTableBatchedEmbeddingBagsCodegen, original.SplitTableBatchedEmbeddingBagsCodegen
):
    """FBGEMM's class is a base only for TorchRec's `isinstance` tests.

    A module that fails them gets no variable batch sizes, and drifts from its replicas.
    """

    @staticmethod
    def _rounding_seed() -> int:
        """It is the same on every rank and in every run, so no checkpoint has to hold it."""
        return 0

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: torch.Tensor,
        pruned_indices_offsets: torch.Tensor,
        logical_table_ids: torch.Tensor,
        buffer_ids: torch.Tensor,
    ) -> None:
        """TorchRec's managed collisions give numbers of tables, where FBGEMM takes features'."""
        features = [self.feature_table_map.index(table) for table in logical_table_ids.tolist()]
        super().reset_embedding_weight_momentum(
            pruned_indices, pruned_indices_offsets, torch.tensor(features), buffer_ids
        )


class DenseTables(
    fbgemm.DenseTableBatchedEmbeddingBagsCodegen, original.DenseTableBatchedEmbeddingBagsCodegen
):
    """The same for the tables that are data parallel."""


def _parameters_by_table(kernel: Any) -> Iterator[tuple[str, Any]]:
    """One parameter for all of a table's shards here. A GPU maps each host table apart."""
    module, config = kernel.emb_module, kernel.config
    weights, states = module.split_embedding_weights(), module.get_optimizer_state()
    shards: dict[str, list[torch.Tensor]] = {}
    for table, view in zip(config.embedding_tables, weights, strict=True):
        shards.setdefault(table.name, []).append(view)
    for name, views in shards.items():
        if (flat := flat_view(views)) is None:
            raise NotImplementedError(
                f"table {name!r} has several shards on a rank that keeps tables in host memory"
            )
        parameter = _Slice(flat, 0, len(flat), -1, views[0].shape[1])
        parameter._in_backward_optimizers = [
            ShardOptimizer(config, module, kernel._pg, name, parameter, weights, states)
        ]
        yield name, parameter


def fused_kernel(name: str) -> type:
    """A subclass of TorchRec's kernel of that name, which runs our module."""
    base = find(f"batched_embedding_kernel:{name}")
    find(f"batched_embedding_kernel:{name}.named_parameters_by_table")
    constructor = rebound(
        base.__init__,
        {_WIDTH_CHECK: lambda config: None},  # only FBGEMM's kernels need it
        SplitTableBatchedEmbeddingBagsCodegen=FusedTables,
        EmbeddingFusedOptimizer=ShardOptimizer,
    )
    members = {"__init__": constructor, "named_parameters_by_table": _parameters_by_table}
    return type(name, (base,), members)


def dense_kernel(name: str) -> type:
    base = find(f"batched_embedding_kernel:{name}")
    constructor = rebound(base.__init__, DenseTableBatchedEmbeddingBagsCodegen=DenseTables)
    return type(name, (base,), {"__init__": constructor})
