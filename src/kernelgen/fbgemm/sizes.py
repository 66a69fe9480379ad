"""FBGEMM's functions for the size of quantized rows and tables."""

from kernelgen.fbgemm.enums import SparseType
from kernelgen.quantized.layout import TABLE_ALIGNMENT

DEFAULT_SCALE_BIAS_SIZE_IN_BYTES = 4  # before a stored row's codes
INT8_EMB_ROW_DIM_OFFSET = 8  # after the codes of an int8 output
ELEMENT_SIZE = {kind: kind.bit_rate() // 8 for kind in SparseType if kind.bit_rate() >= 8}


def round_up(a: int, b: int) -> int:
    return a + -a % b


def align_to_cacheline(a: int) -> int:
    return round_up(a, TABLE_ALIGNMENT)


def unpadded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    kind = SparseType(weight_ty)
    header = 0 if kind.is_float() else scale_bias_size_in_bytes
    return header + round_up(dim * kind.bit_rate(), 8) // 8


def rounded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    size = unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes)
    return round_up(size, row_alignment)
