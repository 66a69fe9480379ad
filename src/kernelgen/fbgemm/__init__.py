"""FBGEMM's table-batched embedding classes and their options, over kernelgen's modules."""

from kernelgen.fbgemm.converter import SplitEmbInferenceConverter
from kernelgen.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    CounterWeightDecayMode,
    EmbeddingLocation,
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
    FP8QuantizationConfig,
    GlobalWeightDecayDefinition,
    MultiPassPrefetchConfig,
    QuantizationConfig,
    RecordCacheMetrics,
    RESParams,
    TailIdThreshold,
    UserEnabledConfigDefinition,
)
from kernelgen.fbgemm.sizes import (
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

__all__ = [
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
    "round_up",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]
