"""Writes traced expressions in a target language. A language is a table of spellings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from kernelgen.genscript.rules.expressions import INPUTS, Kind, Rank, Value
from kernelgen.genscript.rules.model import identifier

ATOM = 9
_INFIX = {"add": ("+", 1), "subtract": ("-", 1), "multiply": ("*", 2), "divide": ("/", 2)}


@dataclass(frozen=True)
class Language:
    """Formats for leaves and operations. An operation without one is a call of its own name."""

    formats: Mapping[str, str]
    exported: str  # how a row reads a uniform value
    row_state: str
    element_state: str
    single: str  # a float literal in per-row code; uniform code works in double precision
    infinity: str
    booleans: tuple[str, str]
    has_uniform_code: bool = True  # or else uniform values are computed like per-row ones


CPP = Language(
    formats={
        "weight": "slice.weight",
        "gradient": "slice.gradient",
        "first_half": "slice.first_half",
        "setting": "settings.{}",
        "step": "step",
        "width": "width",
        "column": "column_numbers(span)",
        "same": "{}",
        "negative": "(-{})",
        "broadcast": "{}",
        "abs": "magnitude({})",
        "inverse": "(1.0f / ({}))",
        "sqrt": "square_root({})",
        "exp": "exponential({})",
        "log": "logarithm({})",
        "floor": "round_down({})",
        "round": "round_to_even({})",
        "remainder": "floor_remainder({}, {})",
        "to_float": "Real({})",
        "to_int": "int64_t({})",
        "to_bool": "bool({})",
    },
    exported="uniform.{}",
    row_state="state.{}",
    element_state="slice.{}",
    single="{}f",
    infinity="INFINITY",
    booleans=("false", "true"),
)

# For templates/common/rowwise. An optimizer keeps the C library's functions, and so its bits.
ROW_CPP = replace(
    CPP,
    formats={
        **CPP.formats,
        "rows": "read({}, span)",
        "columns": "read(args.{}, span)",
        "per_row": "widen(args.{}[row])",
        "number": "args.{}",
        "width": "args.width",
        "inverse": "inverse_of_large({})",
        "exp": "quick_exponential({})",
        "log": "quick_logarithm({})",
        "power": "quick_power({}, {})",
    },
    exported="{}",
    has_uniform_code=False,
)


class Scheduled(Protocol):
    """An optimizer's `Program`, or a row operator's `Kernel`."""

    @property
    def names(self) -> Mapping[Value, str]: ...

    @property
    def unfused(self) -> frozenset[Value]: ...


def member(name: str) -> str:
    """The name of a setting or state in rendered code."""
    return f"{identifier(name)}_"


@dataclass(frozen=True)
class Speller:
    program: Scheduled
    language: Language

    def definition(self, value: Value) -> str:
        """The right-hand side that defines a named value."""
        return self._rounded(value, value.rank is Rank.UNIFORM and self.language.has_uniform_code)[
            0
        ]

    def use(self, value: Value) -> str:
        """A value as per-row and per-element code reads it."""
        return self._spell(value, in_uniform_code=False)[0]

    def _spell(self, value: Value, in_uniform_code: bool) -> tuple[str, int]:
        name = self.program.names.get(value)
        if name is None:
            return self._rounded(value, in_uniform_code)
        is_exported = value.rank is Rank.UNIFORM and not in_uniform_code
        return self.language.exported.format(name) if is_exported else name, ATOM

    def _rounded(self, value: Value, in_uniform_code: bool) -> tuple[str, int]:
        """A product that is fused with adding zero is rounded, and cannot be fused again."""
        spelled = self._expand(value, in_uniform_code)
        if value in self.program.unfused and not in_uniform_code:
            return f"({spelled[0]} + {self.language.single.format(0.0)})", ATOM
        return spelled

    def _expand(self, value: Value, in_uniform_code: bool) -> tuple[str, int]:
        """The text of a value, and how tightly that text binds."""
        language = self.language
        if value.op == "constant":
            return self._literal(value, in_uniform_code), ATOM
        if value.op == "state":
            form = language.row_state if value.rank is Rank.ROW else language.element_state
            return form.format(member(str(value.payload))), ATOM
        if value.op in INPUTS:
            return language.formats[value.op].format(value.payload), ATOM
        if not value.operands:
            return language.formats[value.op].format(member(str(value.payload))), ATOM
        operands = [self._spell(operand, in_uniform_code) for operand in value.operands]
        if value.op in _INFIX:
            symbol, binding = _INFIX[value.op]
            left, right = _bracket(operands[0], binding), _bracket(operands[1], binding + 1)
            return f"{left} {symbol} {right}", binding
        if value.op in ("negative", "broadcast", "same"):
            return language.formats[value.op].format(_bracket(operands[0], ATOM)), ATOM
        call = f"{value.op}({', '.join('{}' for _ in operands)})"
        return language.formats.get(value.op, call).format(*(text for text, _ in operands)), ATOM

    def _literal(self, value: Value, in_uniform_code: bool) -> str:
        number = value.payload
        assert isinstance(number, int | float)
        if value.kind is Kind.BOOL:
            return self.language.booleans[bool(number)]
        if math.isnan(number):
            return f"({self.language.infinity} * 0)"
        text = self.language.infinity if math.isinf(number) else repr(abs(number))
        if value.kind is Kind.FLOAT and math.isfinite(number) and not in_uniform_code:
            text = self.language.single.format(text)
        return f"(-{text})" if number < 0 else text


def _bracket(spelled: tuple[str, int], binding: int) -> str:
    text, own_binding = spelled
    return text if own_binding >= binding else f"({text})"
