"""What a variant's C header says of its arguments: their C types, and a comment for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelgen.genscript.arguments import Access, Column, Entry, Field, Record, Tensor
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.dtypes import FLOATS, INDICES, DType
from kernelgen.genscript.faults import FAULT, FaultCodes
from kernelgen.genscript.rules.model import identifier
from kernelgen.genscript.variant import Variant

# What a `_type` field holds, for the lists of types that operators share.
TYPE_CODES = {dtype: code for dtypes in (INDICES, FLOATS) for code, dtype in enumerate(dtypes)}

# The words of C and C++ that Python lets a field have as its name, and macros in lower case.
_RESERVED = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum errno explicit export extern false float
    friend goto inline int linux long mutable namespace new noexcept not_eq nullptr operator or_eq
    private protected public register reinterpret_cast requires restrict short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true typedef typeid
    typename typeof union unix unsigned using virtual void volatile wchar_t xor xor_eq
"""


@dataclass(frozen=True)
class Member:
    c_type: str
    name: str
    doc: str


@dataclass(frozen=True)
class Struct:
    name: str  # in C
    short_name: str  # in the variant's C++ namespace
    doc: str
    members: list[Member]
    defaults: str = ""  # the contents of an initialiser


@dataclass(frozen=True)
class Header:
    variant: Variant
    backend: Backend

    @cached_property
    def prefix(self) -> str:
        return self.variant.symbol_prefix(self.backend)

    @property
    def namespace(self) -> str:
        parts = "kernelgen", self.backend.name, self.variant.operator, self.variant.name
        return "::".join(map(_unreserved, parts))

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return self.variant.entries

    @property
    def fault(self) -> Struct:
        """Every header has the same one, so that one record can serve a thread's calls."""
        return self._record_struct(FAULT)

    @property
    def fault_codes(self) -> list[FaultCodes]:
        return list(getattr(self.variant, "fault_codes", None) or ())

    @cached_property
    def structs(self) -> list[Struct]:
        """Those that the arguments point to, but for the fault record."""
        tensors = [tensor for entry in self.entries for tensor in entry.tensors]
        records = dict.fromkeys(each.record for each in tensors if each.record != FAULT)
        matrices = {each.name: each for each in tensors if each.columns}
        found = [self._record_struct(record) for record in records if record]
        return found + [self._row_struct(tensor) for tensor in matrices.values()]

    def arguments_of(self, entry: Entry) -> Struct:
        members = {field.name: _plain_member(field) for field in entry.fields}
        for tensor in entry.tensors:
            members |= {each.name: each for each in self._tensor_members(tensor)}
        ordered = list(members.values())
        if entry.workspace:
            ordered.append(Member("void*", "workspace", "uninitialised, and aligned to 256 bytes"))
        return Struct(f"{self.prefix}_{entry.name}_args", entry.struct_name, entry.doc, ordered)

    def _record_struct(self, record: Record) -> Struct:
        members = [Member("int64_t", name, record.notes.get(name, "")) for name in record.fields]
        prefix = "kernelgen" if record == FAULT else self.prefix
        return Struct(f"{prefix}_{record.name.lower()}", record.name, record.doc, members)

    def _row_struct(self, tensor: Tensor) -> Struct:
        members = [_column_member(each, tensor.dtypes[0]) for each in tensor.columns]
        defaults = ", ".join(_c_number(each.default or 0) for each in tensor.columns)
        name, doc = f"{self.prefix}_{tensor.name}", f"One row of `{tensor.name}`."
        return Struct(name, tensor.name.title().replace("_", ""), doc, members, defaults)

    def _tensor_members(self, tensor: Tensor) -> Iterator[Member]:
        name, shape, held = tensor.name, tensor.shape, ""
        if tensor.record or tensor.columns:
            row = self._record_struct(tensor.record) if tensor.record else self._row_struct(tensor)
            element, shape = row.name, shape[:-1] or (1,)
        elif tensor.has_several_types:
            element = "void"
            yield Member("int32_t", f"{name}_type", _type_choices(tensor.dtypes))
        elif (dtype := tensor.dtypes[0]).code:
            element = dtype.c_name
        else:  # C has no such type
            element, held = f"uint{8 * dtype.size}_t", f" of {dtype}"
        use = {Access.READ: "", Access.MUTATE: ", changed", Access.OUTPUT: ", written"}
        doc = f"[{', '.join(map(str, shape))}]{held}{use[tensor.access]}"
        doc += ", or null" * tensor.optional + f"; {tensor.doc}" * bool(tensor.doc)
        yield Member(f"{'const ' * (tensor.access is Access.READ)}{element}*", name, doc)
        for axis in range(len(tensor.shape) if tensor.strided else 0):
            doc = "must be 1" if tensor.pitched and axis else "in elements"
            yield Member("int64_t", f"{name}_stride{axis}", doc)


def _plain_member(field: Field) -> Member:
    return Member(field.c_type, field.name, field.doc)


def _column_member(column: Column, dtype: DType) -> Member:
    return Member(dtype.c_name, _unreserved(identifier(column.name)), column.doc)


def _unreserved(name: str) -> str:
    return f"{name}_" if name in _RESERVED.split() else name


def _c_number(number: float) -> str:
    return repr(float(number)).replace("inf", "INFINITY").replace("nan", "NAN")


def _type_choices(dtypes: tuple[DType, ...]) -> str:
    return " or ".join(
        f"KERNELGEN_{dtype.name}" if TYPE_CODES.get(dtype) == code else f"{code} for {dtype}"
        for code, dtype in enumerate(dtypes)
    )
