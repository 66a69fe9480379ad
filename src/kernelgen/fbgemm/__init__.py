"""FBGEMM's table-batched embedding classes and their options, over kernelgen's modules."""

from kernelgen.fbgemm.converter import SplitEmbInferenceConverter
from kernelgen.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    CounterWeightDecayMode,
    EmbeddingLocation,
    EmbeddingSpecInfo,
    EmbOptimType,
    GradSumDecay,
    LearningRateMode,
    PoolingMode,
    SparseType,
    StepMode,
    UVMCacheStatsIndex,
    WeightDecayMode,
)
from kernelgen.fbgemm.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.options import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    RESParams,
    TailIdThreshold,
    UserEnabledConfigDefinition,
)
from kernelgen.fbgemm.quantization_config import FP8QuantizationConfig, QuantizationConfig
from kernelgen.fbgemm.sizes import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    ELEMENT_SIZE,
    INT8_EMB_ROW_DIM_OFFSET,
    align_to_cacheline,
    round_up,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from kernelgen.fbgemm.training import SplitTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.views import DoesNotHavePrefix
from kernelgen.tables.tiers import BackendType

OptimType = EmbOptimType
get_available_compute_device = ComputeDevice.get_available
get_new_embedding_location = EmbeddingLocation.from_device_and_clf

__all__ = [
    "DEFAULT_SCALE_BIAS_SIZE_IN_BYTES",
    "ELEMENT_SIZE",
    "INT8_EMB_ROW_DIM_OFFSET",
    "BackendType",
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "CounterBasedRegularizationDefinition",
    "CounterWeightDecayMode",
    "CowClipDefinition",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "DoesNotHavePrefix",
    "EmainplaceModeDefinition",
    "EmbOptimType",
    "EmbeddingLocation",
    "EmbeddingSpecInfo",
    "EnsembleModeDefinition",
    "FP8QuantizationConfig",
    "GlobalWeightDecayDefinition",
    "GradSumDecay",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "LearningRateMode",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "QuantizationConfig",
    "RESParams",
    "RecordCacheMetrics",
    "SparseType",
    "SplitEmbInferenceConverter",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "StepMode",
    "TailIdThreshold",
    "UVMCacheStatsIndex",
    "UserEnabledConfigDefinition",
    "WeightDecayMode",
    "align_to_cacheline",
    "get_available_compute_device",
    "get_new_embedding_location",
    "round_up",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]
