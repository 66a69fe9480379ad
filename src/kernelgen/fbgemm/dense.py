"""Tables in one ordinary parameter, for any optimizer to train."""

from itertools import accumulate

import torch
from torch import Tensor

from kernelgen.fbgemm.bags import FlatBags
from kernelgen.fbgemm.base import Logged, device_from, float_type, unsupported
from kernelgen.fbgemm.batches import with_feature_mask
from kernelgen.fbgemm.enums import PoolingMode, SparseType
from kernelgen.fbgemm.fixed import FixedOptions
from kernelgen.fbgemm.state_dict import feature_layout
from kernelgen.tables.table import Table


class DenseTableBatchedEmbeddingBagsCodegen(FlatBags, FixedOptions, Logged):
    """Tables whose flat `weights` parameter gets an ordinary dense gradient."""

    use_mtia = False

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        unsupported(use_mtia=use_mtia)
        dtype = float_type("weights_precision", weights_precision)
        specs = enumerate(embedding_specs)
        tables = [Table(rows or 1, dim, f"table{index}", dtype) for index, (rows, dim) in specs]
        features = range(len(tables)) if feature_table_map is None else feature_table_map
        pooling, device = PoolingMode(pooling_mode).name.lower(), device_from(None, use_cpu)
        output = float_type("output_dtype", output_dtype)
        empty = [index for index, (rows, _) in enumerate(embedding_specs) if not rows]
        super().__init__(
            tables, pooling, device, feature_tables=features, output_dtype=output, empty=empty
        )
        self.weights.detach().normal_()
        starts = [0, *accumulate(rows * dim for rows, dim in embedding_specs)]
        self.embedding_specs, self.weights_physical_offsets = embedding_specs, starts
        self.pooling_mode, self.use_cpu = PoolingMode(pooling_mode), use_cpu
        self.output_dtype = SparseType(output_dtype).as_int()
        dims = [tables[index].dim for index in features]
        self.total_D, self.max_D = sum(dims), max(dims)
        buffers = feature_layout(embedding_specs, features)
        buffers["weights_offsets"] = torch.tensor([starts[at] for at in features], device="cpu")
        for name, values in buffers.items():  # only so that checkpoints have FBGEMM's keys
            self.register_buffer(name, values.to(device))

    @property
    def current_device(self) -> torch.device:
        return self.device

    @property
    def weights_precision(self) -> SparseType:
        return SparseType.from_dtype(self.weights.dtype)

    @property
    def total_hash_size_bits(self) -> int:
        return sum(rows for rows, _ in self.embedding_specs).bit_length()

    def forward(  # type: ignore[override]
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        sizes, features = batch_size_per_feature_per_rank, len(self.feature_table_map)
        if feature_requires_grad is not None and per_sample_weights is not None:
            per_sample_weights = with_feature_mask(
                per_sample_weights, feature_requires_grad, offsets, features, sizes
            )
        return FlatBags.forward(self, indices, offsets, per_sample_weights, batch_sizes=sizes)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weights in self.split_embedding_weights():
            weights.uniform_(min_val, max_val)
