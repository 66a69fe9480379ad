"""How a quantized row is stored. Kernels, sizes and the encoder all follow from one line here.

A row is an optional header, then a code for each column, packed from the low bits of each byte up.
"""

import re
from dataclasses import dataclass
from typing import ClassVar

from kernelgen.genscript import dtypes
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.errors import SpecError

_WORD_BITS = 32


@dataclass(frozen=True)
class RowFormat:
    kind: ClassVar[str]
    header_bytes: ClassVar[int] = 0
    code_sizes: ClassVar[tuple[int, ...]]

    bits: int

    def __post_init__(self) -> None:
        if self.bits not in self.code_sizes:
            raise SpecError(f"{self.kind} codes have {self.code_sizes} bits, got {self.bits!r}")

    @property
    def name(self) -> str:
        raise NotImplementedError

    def row_bytes(self, dim: int) -> int:
        """Before any padding."""
        return self.header_bytes + -(-dim * self.bits // 8)

    @property
    def chunk_bytes(self) -> int:
        """What a GPU thread loads at once: whole words, and at least four codes."""
        return max(_WORD_BITS, 4 * self.bits) // 8


@dataclass(frozen=True)
class Scaled(RowFormat):
    """An fp16 scale and an fp16 bias, then unsigned codes. A value is `scale * code + bias`."""

    kind = "scaled"
    header_bytes = 4
    code_sizes = (1, 2, 4, 8)

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def largest_code(self) -> int:
        return (1 << self.bits) - 1


@dataclass(frozen=True)
class Minifloat(RowFormat):
    """A sign, an exponent and a fraction, with subnormals but no infinity or NaN."""

    kind = "minifloat"
    code_sizes = (4, 8)

    exponent_bits: int
    exponent_bias: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exponent_bits not in range(1, self.bits):
            raise SpecError(
                f"exponent_bits must be from 1 to {self.bits - 1}, got {self.exponent_bits!r}"
            )
        if self.exponent_bias not in range(120):  # so that every value is a normal float
            raise SpecError(f"exponent_bias must be from 0 to 119, got {self.exponent_bias!r}")

    @property
    def name(self) -> str:
        return f"fp{self.bits}_e{self.exponent_bits}_b{self.exponent_bias}"

    @property
    def fraction_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.exponent_bias)


@dataclass(frozen=True)
class Plain(RowFormat):
    """Values of a type that the hardware knows."""

    kind = "plain"
    code_sizes = (16, 32)

    dtype: DType

    @classmethod
    def of(cls, dtype: DType) -> "Plain":
        return cls(8 * dtype.size, dtype)

    @property
    def name(self) -> str:
        return str(self.dtype)


FORMATS: dict[str, RowFormat] = {
    "int8": Scaled(8),
    "int4": Scaled(4),
    "int2": Scaled(2),
    "fp8": Minifloat(8, exponent_bits=4, exponent_bias=7),
    **{str(dtype): Plain.of(dtype) for dtype in dtypes.FLOATS},
}


def parse_format(value: object) -> RowFormat:
    """A format, given itself or its name in any letter case."""
    found = value if isinstance(value, RowFormat) else FORMATS.get(str(value).strip().lower())
    if found is None:
        raise ValueError(f"unknown row format {value!r}: expected one of {', '.join(FORMATS)}")
    return found


def format_named(name: str) -> RowFormat:
    """Undoes `name`, for any format."""
    numbers = map(int, re.findall(r"\d+", name))
    return FORMATS.get(name) or (Scaled if name.startswith("int") else Minifloat)(*numbers)
