"""What the two quantized modules have in common."""

import torch

from kernelgen.genscript.operators.quantized import ENCODE, RANGE_BYTES
from kernelgen.quantized import torch_ops
from kernelgen.quantized.lookups import Lookups
from kernelgen.runtime.functions import Function
from kernelgen.tables.inputs import ForIds, Ids, Output, are_flat, arranged, flat_batch
from kernelgen.tables.options import index_of
from kernelgen.torch_compat.modules import StoringModule
from kernelgen.torch_compat.tracing import is_tracing

_encode = Function(ENCODE).call


def _encoded(values: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    if values.is_meta:
        rows, columns = values.shape
        return values.new_empty(rows, columns + RANGE_BYTES * len(starts), dtype=torch.uint8)
    encoded: torch.Tensor = _encode(values=values, starts=starts)
    return encoded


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
        if engine.options.encodes_output:
            output = _encoded(output, engine.starts)
        return output if batch is None else arranged(engine.outputs, batch, output, by_name)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.engine.features.names

    @property
    def output_dtype(self) -> torch.dtype:
        options = self.engine.options
        return torch.uint8 if options.encodes_output else options.output_dtype

    @property
    def skipped_ids(self) -> int:
        """How many ids of dense tables `bad_ids="skip"` has left out. Waits for the device."""
        return self.engine.faults.skipped

    def table_index(self, table: int | str) -> int:
        return index_of(table, self._indices)

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        self.engine.faults.check()
