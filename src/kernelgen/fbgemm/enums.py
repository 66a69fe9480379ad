"""FBGEMM's enums, with its values. Calling one converts FBGEMM's own member, or a name."""

from enum import Enum, IntEnum
from typing import Any, Self

import torch

from kernelgen.fbgemm.quantization_config import FP8QuantizationConfig, QuantizationConfig


class _Named(Enum):
    @classmethod
    def _missing_(cls, value: object) -> Any:
        name = value.name if isinstance(value, Enum) else str(value).strip().upper()
        if name not in cls.__members__:
            raise ValueError(f"a {cls.__name__} is one of {', '.join(cls.__members__)}: {value!r}")
        return cls[name]

    @classmethod
    def from_str(cls, key: str) -> Self:
        return cls(key)

    def __eq__(self, other: object) -> bool:
        """A member equals FBGEMM's own, as those of an `IntEnum` do anyway."""
        return type(other).__name__ == type(self).__name__ and other.name == self.name  # type: ignore[attr-defined]

    __hash__ = Enum.__hash__


class _Numbered(IntEnum, _Named):
    pass


class EmbOptimType(_Named):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    NONE = "none"

    def __str__(self) -> str:
        return self.value


class SparseType(_Named):
    """Listed in the order of `as_int`."""

    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    FP8 = "fp8"
    MX4 = "mx4"
    NFP8 = "nfp8"

    def __str__(self) -> str:
        return self.value

    def as_int(self) -> int:
        return list(SparseType).index(self)

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if ty not in range(len(SparseType)):
            raise ValueError(f"no SparseType has the number {ty!r}")
        return list(SparseType)[ty]

    def as_dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if is_mx and dtype is torch.uint8:
            return SparseType.MX4
        for name, own in _DTYPES.items():
            if own is dtype:
                return SparseType[name]
        raise ValueError(f"no SparseType stands for {dtype}")

    def bit_rate(self) -> int:
        return int("".join(filter(str.isdigit, self.value)))

    def align_size(self) -> int:
        """The elements in four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return "F" in self.name

    def default_config(self) -> QuantizationConfig:
        return FP8QuantizationConfig(4, 7) if self is SparseType.FP8 else QuantizationConfig()


_DTYPES = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.uint8,
    "FP8": torch.uint8,
    "MX4": torch.uint8,
    "INT4": torch.quint4x2,
    "INT2": torch.quint2x4,
    "NFP8": torch.float8_e4m3fn,  # on ROCm too, where FBGEMM has e4m3fnuz
}


class CacheAlgorithm(_Named):
    LRU = 0
    LFU = 1


class EmbeddingLocation(_Numbered):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        return [each.name.lower() for each in cls]

    @classmethod
    def from_device_and_clf(
        cls, device: torch.device, cache_load_factor: float
    ) -> "EmbeddingLocation":
        """Where a table goes if that share of its rows is to be on the device."""
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor must be from 0 to 1, got {cache_load_factor!r}")
        if device.type == "cpu":
            return cls.HOST
        if 0 < cache_load_factor < 1:
            return cls.MANAGED_CACHING
        return cls.DEVICE if cache_load_factor else cls.MANAGED


class EmbeddingSpecInfo(_Numbered):
    """The positions within one of a quantized module's `embedding_specs`."""

    feature_names = 0
    rows = 1
    dims = 2
    sparse_type = 3
    embedding_location = 4


class ComputeDevice(_Numbered):
    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class PoolingMode(_Numbered):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE


class BoundsCheckMode(_Numbered):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(_Numbered):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CounterWeightDecayMode(_Numbered):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class StepMode(_Numbered):
    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


class LearningRateMode(_Numbered):
    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(_Numbered):
    NO_DECAY = -1
    CTR_DECAY = 0


class UVMCacheStatsIndex(_Numbered):
    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5
