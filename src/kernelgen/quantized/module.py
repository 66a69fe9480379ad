"""What the two quantized modules have in common."""

import torch

from kernelgen.quantized import torch_ops
from kernelgen.quantized.lookups import Lookups
from kernelgen.tables.inputs import ForIds, Ids, Output, are_flat, arranged, flat_batch
from kernelgen.tables.options import index_of
from kernelgen.torch_compat.modules import StoringModule
from kernelgen.torch_compat.tracing import is_tracing


class QuantizedModule(StoringModule):
    engine: Lookups
    _indices: dict[str, int]

    def forward(
        self,
        indices: Ids,
        offsets: ForIds = None,
        per_sample_weights: ForIds = None,
        *,
        lengths: ForIds = None,
        by_name: bool = False,
    ) -> Output:
        """Takes and returns what `EmbeddingBags` does, without a gradient."""
        engine, batch = self.engine, None
        if by_name or lengths is not None or not are_flat(indices, offsets, per_sample_weights):
            given = indices, offsets, per_sample_weights, lengths
            batch = flat_batch(engine.features, *given, None, by_name)
            indices, offsets, per_sample_weights = batch.indices, batch.offsets, batch.weights
        if is_tracing():
            output = torch_ops.forward(engine, indices, offsets, per_sample_weights)
        else:
            output = engine.look_up_eagerly(indices, offsets, per_sample_weights)
        return output if batch is None else arranged(engine.features, batch, output, by_name)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.engine.features.names

    @property
    def output_dtype(self) -> torch.dtype:
        return self.engine.options.output_dtype

    @property
    def skipped_ids(self) -> int:
        """How many ids of dense tables `bad_ids="skip"` has left out. Waits for the device."""
        return self.engine.faults.skipped

    def table_index(self, table: int | str) -> int:
        return index_of(table, self._indices)

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        self.engine.faults.check()
