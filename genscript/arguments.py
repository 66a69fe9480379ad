"""Argument lists. One list yields the C struct, its packing, the checks and the torch schema."""

import dataclasses
import re
import struct
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import takewhile

from kernelgen.genscript.dtypes import INT32, INT64, DType
from kernelgen.genscript.errors import SpecError

# A size is a number, a name, or a Python expression over names. The first input tensor to use a
# new name defines it, and the kernel receives it as an int64 field.
Size = int | str


class Access(Enum):
    READ = "read"
    MUTATE = "mutate"
    OUTPUT = "output"  # allocated, uninitialised, and returned by the binding


@dataclass(frozen=True)
class Record:
    """A struct of int64 fields. Python passes an array of them as an int64 matrix."""

    name: str
    doc: str
    fields: tuple[str, ...]
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)  # by field

    def row(self, **values: int) -> list[int]:
        return [values[name] for name in self.fields]


@dataclass(frozen=True)
class Column:
    """A named column of a matrix. In a C header, each row of such a matrix is a struct."""

    name: str
    default: float | None = None
    doc: str = ""


@dataclass(frozen=True)
class Scalar:
    name: str
    dtype: DType = INT64
    doc: str = ""

    def __post_init__(self) -> None:
        if not self.dtype.code:
            raise SpecError(f"scalar {self.name!r} cannot be passed as {self.dtype}")

    @property
    def python_type(self) -> str:
        return "float" if self.dtype.is_float else "bool" if self.dtype is DType.BOOL else "int"


@dataclass(frozen=True)
class Text(Scalar):
    """A string. Only a signature can take one, since no kernel does."""

    @property
    def python_type(self) -> str:
        return "str"


@dataclass(frozen=True)
class Tensor:
    """A tensor argument, contiguous unless `strided`.

    With several types, the kernel gets an untyped pointer and a `<name>_type` field that holds the
    position of the actual one. A strided tensor adds a `<name>_stride<axis>` field for each axis.
    An absent optional tensor is a null pointer, and the sizes that it defines are 0.
    A `flat` tensor may come in any shape, and is taken as 1-D. A strided matrix that is
    `pitched` has contiguous rows, any distance apart; the binding copies one that has not.
    """

    name: str
    dtype: DType | tuple[DType, ...]
    shape: tuple[Size, ...]
    access: Access = Access.READ
    optional: bool = False
    strided: bool = False
    record: Record | None = None
    doc: str = ""
    flat: bool = dataclasses.field(default=False, repr=False)
    columns: tuple[Column, ...] = dataclasses.field(default=(), repr=False)
    pitched: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.flat and (self.strided or len(self.shape) != 1):
            raise SpecError(f"flat tensor {self.name!r} must be contiguous and 1-D")
        if self.pitched and not (
            self.strided
            and len(self.shape) == 2
            and self.access is Access.READ
            and not self.optional
        ):
            raise SpecError(f"pitched tensor {self.name!r} must be a required, strided 2-D input")
        if self.is_output and (self.optional or self.strided or self.has_several_types):
            raise SpecError(f"output {self.name!r} must be contiguous, required and of one type")

    @classmethod
    def of(cls, record: Record, name: str, count: Size) -> "Tensor":
        return cls(name, INT64, (count, len(record.fields)), record=record)

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        return self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)

    @cached_property
    def has_several_types(self) -> bool:
        return len(self.dtypes) > 1

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @cached_property
    def is_output(self) -> bool:
        return self.access is Access.OUTPUT

    @property
    def python_type(self) -> str:
        return "Tensor | None" if self.optional else "Tensor"

    @property
    def c_type(self) -> str:
        element = self.dtypes[0].c_name if len(self.dtypes) == 1 else "void"
        const = "const " if self.access is Access.READ else ""
        return f"{const}{self.record.name if self.record else element}*"


Argument = Scalar | Tensor


@dataclass(frozen=True)
class Field:
    """One member of the C struct. `value` is what the binding calls it."""

    name: str
    c_type: str
    code: str
    value: str
    doc: str = ""


@dataclass(frozen=True)
class Limit:
    """What a call must satisfy, or raise `ValueError` before anything is allocated.

    `condition` is a Python expression over the entry's parameters and named sizes. `message` is the
    text of an f-string over the same names.
    """

    condition: str
    message: str


@dataclass(frozen=True)
class Entry:
    """A function of a library. Its template defines `int name(const Args*, Stream)`.

    With `workspace`, there is also `int64_t name_workspace(const Args*)`, and the binding passes
    that many uninitialised bytes, allocated by torch, as the struct's last field.

    `fixed` names the arguments that callers repeat from call to call. With any, the binding has
    `prepare_<name>`, which takes those and returns a quicker function of the rest. The first
    fixed tensor names the device, so there it is required.

    `derived` names Python expressions over the sizes, for use in shapes and `limits`. The kernel
    does not receive them.
    """

    name: str
    doc: str
    arguments: tuple[Argument, ...]
    workspace: bool = False
    fixed: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # no part of the spec hash
    limits: tuple[Limit, ...] = ()
    derived: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.inputs or self.inputs[0].optional:
            raise SpecError(f"{self.name}: the first tensor names the device, so it is required")
        names = [field.name for field in self.fields]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise SpecError(f"{self.name}: {min(repeated)!r} is declared twice")
        if self.fixed:
            self._check_fixed()

    def _check_fixed(self) -> None:
        if unknown := set(self.fixed) - {each.name for each in self.parameters}:
            raise SpecError(f"{self.name}: {min(unknown)!r} is fixed, but is not a parameter")
        tensors = [tensor for tensor in self.inputs if tensor.name in self.fixed]
        if not tensors:
            raise SpecError(f"{self.name}: a tensor must be fixed, to name the device")
        varying = {each.name for each in self.varying_parameters} | self.derived.keys()
        varying |= {name for name, (tensor, _) in self.sizes.items() if tensor not in tensors}
        for tensor in tensors:
            if tensor.pitched:
                raise SpecError(f"{self.name}: {tensor.name!r} may be copied, so cannot be fixed")
            if used := varying.intersection(re.findall(r"\w+", str(tensor.shape))):
                raise SpecError(f"{self.name}: {tensor.name!r} is fixed, but {min(used)!r} varies")

    @property
    def struct_name(self) -> str:
        return self.name.title().replace("_", "") + "Args"

    @cached_property
    def parameters(self) -> list[Argument]:
        """What a caller passes."""
        return [each for each in self.arguments if isinstance(each, Scalar) or not each.is_output]

    @cached_property
    def fixed_parameters(self) -> list[Argument]:
        return [each for each in self.parameters if each.name in self.fixed]

    @cached_property
    def varying_parameters(self) -> list[Argument]:
        return [each for each in self.parameters if each.name not in self.fixed]

    @cached_property
    def omissible(self) -> list[Argument]:
        """The optional tensors that end the parameters."""
        backwards = reversed(self.parameters)
        return list(takewhile(lambda each: isinstance(each, Tensor) and each.optional, backwards))

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.arguments if isinstance(each, Tensor)]

    @cached_property
    def scalars(self) -> list[Scalar]:
        return [each for each in self.arguments if isinstance(each, Scalar)]

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if not tensor.is_output]

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.is_output]

    @cached_property
    def written(self) -> list[Tensor]:
        """The inputs that the kernel changes, but for records, which autograd never saves."""
        return [each for each in self.inputs if each.access is Access.MUTATE and not each.record]

    @cached_property
    def sizes(self) -> dict[str, tuple[Tensor, int]]:
        """Each named size, with the tensor and axis that define it."""
        known = {scalar.name for scalar in self.scalars} | self.derived.keys()
        sizes: dict[str, tuple[Tensor, int]] = {}
        for tensor in self.inputs:
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, str) and size.isidentifier() and size not in known:
                    sizes.setdefault(size, (tensor, axis))
        return sizes

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        fields = [field for tensor in self.tensors for field in _tensor_fields(tensor)]
        fields += [Field(name, INT64.c_name, INT64.code, name) for name in self.sizes]
        fields += [
            Field(each.name, each.dtype.c_name, each.dtype.code, each.name, each.doc)
            for each in self.scalars
        ]
        # Widest first leaves no padding between fields.
        return tuple(sorted(fields, key=lambda field: -struct.calcsize(field.code)))

    @property
    def format(self) -> str:
        """The `struct` format of `fields`, padded to where the workspace pointer would follow."""
        return "@" + "".join(field.code for field in self.fields) + "0P"

    @cached_property
    def offsets(self) -> dict[str, int]:
        codes = "".join(field.code for field in self.fields)
        return {field.name: struct.calcsize(codes[:i]) for i, field in enumerate(self.fields)}

    @property
    def struct_size(self) -> int:
        return struct.calcsize(self.format + "P" * self.workspace)

    @property
    def schema(self) -> str:
        """The signature in the notation of `torch.library`."""
        results = ", ".join("Tensor" for _ in self.outputs)
        results = results if len(self.outputs) == 1 else f"({results})"
        return f"({schema_parameters(self.parameters)}) -> {results}"


def schema_parameters(parameters: Iterable[Argument], optional: Container[str] = ()) -> str:
    """In the notation of `torch.library`. The scalars that `optional` names may be None."""
    spelled = []
    for index, each in enumerate(parameters):
        if isinstance(each, Scalar):
            kind, is_optional = each.python_type.replace("int", "SymInt"), each.name in optional
        else:
            kind = f"Tensor(a{index}!)" if each.access is Access.MUTATE else "Tensor"
            is_optional = each.optional
        spelled.append(f"{kind}{'?' if is_optional else ''} {each.name}")
    return ", ".join(spelled)


def _tensor_fields(tensor: Tensor) -> Iterator[Field]:
    name = tensor.name
    yield Field(name, tensor.c_type, "P", f"{name}_address", tensor.doc)
    if tensor.has_several_types:
        doc = ", ".join(f"{index} is {dtype}" for index, dtype in enumerate(tensor.dtypes))
        yield Field(f"{name}_type", INT32.c_name, INT32.code, f"{name}_type", doc)
    if tensor.strided:
        for axis in range(len(tensor.shape)):
            yield Field(f"{name}_stride{axis}", INT64.c_name, INT64.code, f"{name}_strides[{axis}]")
