"""An entry as Ascend kernels that all take its argument list, so Python and C++ can launch them."""

from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen.genscript.arguments import Entry, Tensor
from kernelgen.genscript.dtypes import BOOL, FP8, FP64, INT8, INT32, INT64, UINT8, DType
from kernelgen.genscript.errors import SpecError

REPORT_WORDS = 16  # of workspace for each core, in a pipeline that reports faults

_INTEGERS = {INT64: "i64", INT32: "i32", INT8: "i8", UINT8: "u8", BOOL: "i1"}


@dataclass(frozen=True)
class Parameter:
    """One argument of the kernels, with the expression that each launcher passes for it."""

    name: str
    dtype: DType
    is_pointer: bool
    python: str
    cpp: str

    @property
    def triton_type(self) -> str:
        return "*" * self.is_pointer + triton_type(self.dtype)

    @property
    def declaration(self) -> str:
        """Left to itself, Triton types a number by its size and compiles again when it grows."""
        return self.name if self.is_pointer else f"{self.name}: tl.{self.dtype.torch_name}"

    @property
    def size(self) -> int:
        return 8 if self.is_pointer else self.dtype.size


@dataclass(frozen=True)
class Kernel:
    name: str
    on_every_core: bool = True

    @property
    def programs(self) -> str:
        return "cores" if self.on_every_core else "1"


@dataclass(frozen=True)
class Pipeline:
    """The kernels of an entry, which run one after another.

    They share `workspace`, which starts as zeros. Its length in 64-bit words is an expression over
    the entry's sizes and `cores`, valid in Python and in C++. A tile has `ROWS` x `COLUMNS`
    elements, at most `tile_size`.
    """

    entry: Entry
    kernels: list[Kernel]
    workspace_words: str = "0"
    tile_size: int = 2048

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Widest first, which leaves no padding between them."""
        entry = self.entry
        found = [each for tensor in entry.tensors for each in _tensor_parameters(tensor)]
        found.append(Parameter("workspace", INT64, True, "workspace", "workspace"))
        found += [Parameter(name, INT64, False, name, f"args.{name}") for name in entry.sizes]
        for scalar in entry.scalars:
            name, is_narrow = scalar.name, scalar.dtype.size < 4  # the scalar unit is slow on those
            dtype, value = (INT32, f"int({name})") if is_narrow else (scalar.dtype, name)
            found.append(Parameter(name, dtype, False, value, f"args.{name}"))
        found.append(Parameter("cores", INT32, False, "cores", "cores"))
        return sorted(found, key=lambda each: -each.size)

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """The choices of rows and columns, narrowest first. A wider row takes several tiles."""
        return [self._tile(columns) for columns in (32, 64, 128, 256)]

    @property
    def general_tile(self) -> tuple[int, int]:
        """The choice when the width of the rows is not known."""
        return self._tile(128)

    def _tile(self, columns: int) -> tuple[int, int]:
        return min(self.tile_size // columns, 32), columns


def triton_type(dtype: DType) -> str:
    return _INTEGERS.get(dtype, str(dtype))


def launched_type(tensor: Tensor) -> DType:
    """Triton compiles for the type that it is given, so C++ offers one: the widest."""
    return max(tensor.dtypes, key=lambda dtype: dtype.size)


def c_type(tensor: Tensor) -> str:
    return replace(tensor, dtype=launched_type(tensor)).c_type


def _tensor_parameters(tensor: Tensor) -> list[Parameter]:
    if tensor.strided:
        raise SpecError(f"{tensor.name!r} is strided, which an Ascend pipeline does not take")
    name = value = tensor.name
    dtype = launched_type(tensor)
    if dtype is FP64:  # the chips have none, so kernels read the bits
        dtype, value = INT64, f"{name}.view(torch.int64)"
    elif dtype is FP8:  # nor has a 910B this
        dtype, value = INT8, f"{name}.view(torch.int8)"
    if not tensor.optional:
        return [Parameter(name, dtype, True, value, f"args.{name}")]
    # Triton would drop a None from the signature, and compile a kernel for each combination.
    value = f"ascend.absent(torch.{dtype.torch_name}, device) if {name} is None else {value}"
    return [
        Parameter(name, dtype, True, value, f"args.{name}"),
        Parameter(
            f"has_{name}", INT32, False, f"int({name} is not None)", f"args.{name} != nullptr"
        ),
    ]
