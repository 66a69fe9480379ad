"""Tables in one ordinary parameter, for any optimizer to train."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kernelgen.embedding.autograd import sample_weight_gradient, table_gradient
from kernelgen.embedding.batch import Batch
from kernelgen.embedding.gradients import Gradients
from kernelgen.embedding.hazards import refuse_jit_trace
from kernelgen.embedding.lookup import Lookups
from kernelgen.tables.table import Table
from kernelgen.fbgemm.batches import with_feature_mask
from kernelgen.fbgemm.common import PRUNED_ID, device_from, float_type, refuse
from kernelgen.fbgemm.enums import PoolingMode, SparseType
from kernelgen.fbgemm.packed import packed_layout
from kernelgen.runtime.memory import allocate


class _FlatGradients(Gradients):
    """Gives all the tables' gradient as one tensor."""

    def __init__(self, lookups: Lookups) -> None:
        super().__init__(lookups)
        self._every = tuple(range(len(lookups.layout)))
        self._packed = self._accumulation(lookups.layout, self._every)

    def flat(self, batch: Batch, _: object) -> list[Tensor]:
        (first_table,) = self._sum(batch, self._packed, (0,))
        return [first_table.as_strided(self.lookups.storage[0].shape, (1,))]

    def rows(self, batch: Batch, _: object) -> list[Tensor]:
        return [torch.cat(self.sparse(batch, self._every))]


class FlatBags(nn.Module):
    """Like `EmbeddingBags`, with every table in `weights`.

    That is flat and gets a dense gradient, or if `sparse` has a row for each row. It starts at 0.
    """

    _slow_forward = refuse_jit_trace

    def __init__(
        self,
        tables: Sequence[Table],
        feature_tables: Sequence[int],
        pooling: str,
        device: torch.device,
        output_dtype: torch.dtype,
        bad_ids: str = "raise",
        sparse: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # by name, since a subclass may also derive from FBGEMM's class
        if set(feature_tables) != set(range(len(tables))) or not tables:
            raise ValueError(
                f"feature_table_map must name each of {len(tables)} tables, got {feature_tables}"
            )
        if (pooling == "none" or sparse) and len({each.dim for each in tables}) > 1:
            raise ValueError("PoolingMode.NONE and OptimType.NONE need tables of one dim")
        self.tables, self.feature_table_map = tuple(tables), list(feature_tables)
        count = packed_layout(tables, feature_tables).groups[0].weight_count  # checks the limits
        weights = allocate((count,), tables[0].dtype, device).zero_()
        self.weights = nn.Parameter(weights.view(-1, tables[0].dim) if sparse else weights)
        self._settings = (pooling, bad_ids == "skip")
        self._output_dtype = output_dtype
        self._gradients: _FlatGradients | None = None

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def skipped_ids(self) -> int:
        return 0 if self._gradients is None else self._gradients.lookups.monitor.skipped

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        if self._gradients is not None:
            self._gradients.lookups.check()

    def split_embedding_weights(self) -> list[Tensor]:
        """A writable [rows, dim] view of each table."""
        parts = torch.split(self.weights.detach().view(-1), [t.rows * t.dim for t in self.tables])
        return [part.view(t.rows, t.dim) for part, t in zip(parts, self.tables, strict=True)]

    def look_up(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, batch_sizes: Any
    ) -> Tensor:
        if is_compiling():
            eager: Callable[..., Tensor] = torch.compiler.disable(self.look_up)  # type: ignore[no-untyped-call]
            return eager(indices, offsets, sample_weights, batch_sizes)
        weights = self.weights
        gradients = self._ready_gradients(weights)
        trains = torch.is_grad_enabled() and weights.requires_grad
        weighs = False
        if sample_weights is not None:
            sample_weights = sample_weights.float().contiguous()
            weighs = torch.is_grad_enabled() and sample_weights.requires_grad
        batch = (indices.contiguous(), offsets.contiguous(), sample_weights)
        output, trail = gradients.lookups.run(
            *batch, self._output_dtype, trains or weighs, batch_sizes
        )
        if trains:
            compute = gradients.rows if weights.ndim == 2 else gradients.flat
            output = table_gradient((output, trail), compute, weights)
        if weighs:
            output = sample_weight_gradient(output, sample_weights, trail, gradients)
        return output

    def _ready_gradients(self, weights: Tensor) -> _FlatGradients:
        """Follows the parameter, wherever `.to()` or an assignment has put it."""
        known = self._gradients
        if known is not None and known.lookups.monitor.mailbox.value:
            self.check()
        if known is None or known.lookups.storage[0].data_ptr() != weights.data_ptr():
            self.check()
            tables = [Table(t.rows, t.dim, t.name, weights.dtype, PRUNED_ID) for t in self.tables]
            layout = packed_layout(tables, self.feature_table_map)
            with torch.inference_mode(False):
                flat = weights.detach().view(layout.groups[0].weight_count)
                known = self._gradients = _FlatGradients(Lookups(layout, [flat], *self._settings))
        return known

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gradients": None}


class DenseTableBatchedEmbeddingBagsCodegen(FlatBags):
    """Tables whose flat `weights` parameter gets an ordinary dense gradient."""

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
        refuse(use_mtia=use_mtia)
        dtype = float_type("weights_precision", weights_precision)
        specs = enumerate(embedding_specs)
        tables = [Table(rows, dim, f"table{index}", dtype) for index, (rows, dim) in specs]
        features = range(len(tables)) if feature_table_map is None else feature_table_map
        pooling, device = PoolingMode(pooling_mode).name.lower(), device_from(None, use_cpu)
        super().__init__(
            tables, features, pooling, device, float_type("output_dtype", output_dtype)
        )
        self.weights.detach().normal_()
        starts = [0, *accumulate(table.rows * table.dim for table in tables)]
        self.embedding_specs, self.weights_physical_offsets = embedding_specs, starts
        self.pooling_mode, self.use_cpu = PoolingMode(pooling_mode), use_cpu
        self.weights_precision = SparseType(weights_precision)
        self.output_dtype = SparseType(output_dtype).as_int()
        dims = [tables[index].dim for index in features]
        self.total_D, self.max_D = sum(dims), max(dims)
        buffers = feature_layout(tables, features)
        buffers["weights_offsets"] = torch.tensor([starts[index] for index in features])
        for name, values in buffers.items():  # only so that checkpoints have FBGEMM's keys
            self.register_buffer(name, values.to(device))

    @property
    def current_device(self) -> torch.device:
        return self.device

    def forward(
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
        output: Tensor = self.look_up(indices, offsets, per_sample_weights, sizes)
        return output

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weights in self.split_embedding_weights():
            weights.uniform_(min_val, max_val)


def feature_layout(tables: Sequence[Table], features: Sequence[int]) -> dict[str, Tensor]:
    """How FBGEMM's checkpoints describe the features."""
    dims, first_rows = [tables[i].dim for i in features], [0, *accumulate(t.rows for t in tables)]
    return {
        "D_offsets": torch.tensor([0, *accumulate(dims)], dtype=torch.int32),
        "feature_dims": torch.tensor(dims),
        "hash_size_cumsum": torch.tensor([*(first_rows[i] for i in features), first_rows[-1]]),
    }
