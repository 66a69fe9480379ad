"""FBGEMM's table-batched embedding classes and their options, over kernelgen's modules."""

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
    GlobalWeightDecayDefinition,
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    TailIdThreshold,
    UserEnabledConfigDefinition,
)
from kernelgen.fbgemm.training import SplitTableBatchedEmbeddingBagsCodegen
from kernelgen.fbgemm.views import DoesNotHavePrefix
from kernelgen.tables.tiers import BackendType

OptimType = EmbOptimType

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
    "GlobalWeightDecayDefinition",
    "GradSumDecay",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "LearningRateMode",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "RecordCacheMetrics",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "StepMode",
    "TailIdThreshold",
    "UVMCacheStatsIndex",
    "UserEnabledConfigDefinition",
    "WeightDecayMode",
]
