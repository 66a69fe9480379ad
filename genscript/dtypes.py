"""Element types, with their spelling in each language."""

from enum import Enum

from kernelgen.genscript.errors import SpecError


class DType(Enum):
    """An element type. `code` is its format in the `struct` module, where it has one."""

    FP64 = ("float64", "double", 8, "d")
    FP32 = ("float32", "float", 4, "f")
    FP16 = ("float16", "Half", 2, "")
    BF16 = ("bfloat16", "BFloat16", 2, "")
    INT64 = ("int64", "int64_t", 8, "q")
    INT32 = ("int32", "int32_t", 4, "i")
    UINT8 = ("uint8", "uint8_t", 1, "B")
    INT8 = ("int8", "int8_t", 1, "b")
    FP8 = ("float8_e4m3fn", "Float8", 1, "")
    BOOL = ("bool", "bool", 1, "?")

    def __init__(self, torch_name: str, c_name: str, size: int, code: str) -> None:
        self.torch_name = torch_name
        self.c_name = c_name
        self.size = size
        self.code = code

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__

    @property
    def is_float(self) -> bool:
        return "float" in self.torch_name

    @property
    def accumulator(self) -> "DType":
        """The type that holds running sums of this one. Every state's type is derived here."""
        return DType.FP32 if self in (DType.FP16, DType.BF16, DType.FP8) else self

    @classmethod
    def parse(cls, text: object) -> "DType":
        """The type called "fp16" or "float16", in any letter case, or a `torch.dtype`."""
        name = str(text).strip().lower().removeprefix("torch.")
        for dtype in cls:
            if name in (str(dtype), dtype.torch_name):
                return dtype
        raise SpecError(f"unknown type {text!r}: expected one of {', '.join(map(str, cls))}")


FP64, FP32, FP16, BF16, INT64, INT32, UINT8, INT8, FP8, BOOL = DType
FLOATS = (FP32, FP16, BF16)
WEIGHTS_TYPES = (*FLOATS, FP8)  # of a table that is trained
INDICES = (INT32, INT64)
