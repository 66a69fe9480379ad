"""The step from a trained module to a quantized one."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kernelgen.fbgemm.enums import EmbeddingLocation, SparseType
from kernelgen.fbgemm.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.quantization_config import QuantizationConfig
from kernelgen.quantized.convert import encoded_rows, remapping_of, write_rows
from kernelgen.quantized.encoding import VALUES_AT_ONCE
from kernelgen.torch_compat.modules import submodules_of

# By name, so that FBGEMM's own modules are converted too.
_TRAINED = {"SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"}


class SplitEmbInferenceConverter:
    """Takes FBGEMM's arguments. `pruning_ratio` is the share of rows to drop, by least norm."""

    def __init__(
        self,
        quantize_type: SparseType,
        pruning_ratio: float | None = None,
        use_array_for_index_remapping: bool = True,
        quantization_config: QuantizationConfig | None = None,
    ) -> None:
        if pruning_ratio is not None and not 0 <= pruning_ratio < 1:
            raise ValueError(f"pruning_ratio must be at least 0 and below 1, got {pruning_ratio!r}")
        self.quantize_type, self.pruning_ratio = SparseType(quantize_type), pruning_ratio
        self.quantization_config = quantization_config

    def convert_model(self, model: nn.Module) -> nn.Module:
        """Replace every training module in `model`, or none. Given one alone, return its twin."""
        twins = {each: self._quantized(each) for each in model.modules() if _is_trained(each)}
        if not twins:
            raise ValueError(f"this {type(model).__name__} has no training module to convert")
        for parent in list(model.modules()):
            for name, child in list(submodules_of(parent).items()):
                if child in twins:
                    setattr(parent, name, twins[child])
        return twins.get(model, model)

    def _quantized(self, module: Any) -> IntNBitTableBatchedEmbeddingBagsCodegen:
        tables = [weights.detach() for weights in module.split_embedding_weights()]
        masks = list(map(self._rows_to_keep, tables))
        names = getattr(module, "table_names", None) or [""] * len(tables)
        device = torch.device(module.current_device)
        location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
        specs = []
        for name, weights, mask in zip(names, tables, masks, strict=True):
            rows, dim = len(weights) if mask is None else int(mask.sum()), weights.shape[1]
            is_aligned = dim % self.quantize_type.align_size() == 0  # FBGEMM's rule
            kind = self.quantize_type if is_aligned else SparseType.FP16
            specs.append((name, rows, dim, kind, location))
        config = self.quantization_config if self.quantize_type == SparseType.FP8 else None
        twin = IntNBitTableBatchedEmbeddingBagsCodegen(
            specs,
            module.feature_table_map,
            [None if mask is None else remapping_of(mask) for mask in masks],
            module.pooling_mode,
            device,
            getattr(module, "bounds_check_mode_int", "FATAL"),  # type: ignore[arg-type]
            fp8_exponent_bits=None if config is None else config.get("exponent_bits"),
            fp8_exponent_bias=None if config is None else config.get("exponent_bias"),
        )
        bags = twin.bags
        parts = zip(bags.tables, bags.formats, bags.weights, tables, masks, strict=True)
        for table, row_format, target, weights, mask in parts:
            write_rows(target, encoded_rows(str(table.name), weights, row_format, mask))
        return twin

    def _rows_to_keep(self, weights: Tensor) -> Tensor | None:
        """Rows that tie with the last one to be kept stay too."""
        count = math.ceil(len(weights) * (1.0 - (self.pruning_ratio or 0)))
        if count == len(weights):
            return None
        pieces = torch.split(weights, max(1, VALUES_AT_ONCE // weights.shape[1]))
        norms = torch.cat([torch.linalg.vector_norm(each.float(), dim=1) for each in pieces])
        norms = norms.nan_to_num(math.inf)  # so that the encoder sees such a row, and refuses it
        return norms >= norms.kthvalue(len(weights) - count + 1).values


def _is_trained(module: nn.Module) -> bool:
    return any(kind.__name__ in _TRAINED for kind in type(module).__mro__)
