"""What a library of native operators holds: for each operator, the variants that can serve it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelgen.genscript import cpp
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.c_header import Header
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.native.lookups import DETAILS
from kernelgen.genscript.signatures import Call, Named, Option, Signature, SizeOf, TypeOf
from kernelgen.genscript.variant import Variant


def type_name(dtype: DType) -> str:
    return f"k{dtype.torch_name.title().replace('_', '')}"


def types_of(dtypes: Iterable[DType]) -> str:
    return "{" + ", ".join(map(type_name, dtypes)) + "}"


@dataclass(frozen=True)
class Case:
    """The calls of a signature that one variant serves on one backend."""

    signature: Signature
    chosen: tuple[Any, ...]  # for each of its choices, what the arguments give
    backend: Backend

    @cached_property
    def variant(self) -> Variant:
        variant: Variant = self.signature.variant_for(self.chosen)
        return variant

    @cached_property
    def call(self) -> Call:
        return self.signature.call_of(self.variant)

    @property
    def header(self) -> Header:
        return Header(self.variant, self.backend)

    @property
    def row_alignment(self) -> int:
        return self.variant.implementation(self.backend).row_alignment

    @property
    def conditions(self) -> list[str]:
        """In C++."""
        device = f"aoti_torch_device_type_{self.backend.device_type}()"
        found = [f"{self.call.inputs[0].name}.device().type == {device}"]
        for choice, value in zip(self.signature.choices.values(), self.chosen, strict=True):
            match choice:
                case TypeOf(tensor, dtypes):
                    cast = ", kCast" * (tensor in self.signature.converted)
                    position = f"{tensor}.type_among({types_of(dtypes)}{cast})"
                    found.append(f"{position} == {dtypes.index(value)}")
                case SizeOf(tensor, axis):
                    found.append(f"{tensor}.size({axis}) == {value}")
                case Option(name) | Named(name):
                    found.append(cpp.expression(f"{name} == {value!r}"))
        return found


@dataclass(frozen=True)
class NativeOperator:
    signature: Signature
    cases: list[Case]

    @property
    def details(self) -> str:
        """What gives the words of a fault's message, in C++."""
        return DETAILS.name if DETAILS in self.signature.own else '""'


@dataclass(frozen=True)
class NativeLibrary:
    cases: tuple[Case, ...]

    @property
    def operators(self) -> list[NativeOperator]:
        by_signature: dict[Signature, list[Case]] = {}
        for case in self.cases:
            by_signature.setdefault(case.signature, []).append(case)
        return [NativeOperator(*each) for each in by_signature.items()]

    @property
    def headers(self) -> list[Header]:
        return list(dict.fromkeys(case.header for case in self.cases))

    @property
    def fault_lists(self) -> list[Any]:
        """Operators with the same list share a record, so a fault in any blocks them all."""
        return list(dict.fromkeys(filter(None, (case.signature.faults for case in self.cases))))
