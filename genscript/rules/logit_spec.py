"""A logit processor's function: its parameters, and what it makes of one logit.

A processor has no pass over the row of its own, so a sampler can apply it wherever it loads logits.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial
from typing import Annotated, Any

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import (
    COLUMN,
    REDUCTIONS,
    REQUIREMENTS,
    STEP,
    Kind,
    Rank,
    Requirement,
    Value,
    broadcast,
    convert,
    lift,
    reduce_row,
)
from kernelgen.genscript.rules.model import PerRow, identifier
from kernelgen.genscript.rules.naming import name_values
from kernelgen.genscript.rules.row_spec import Columns, Rows
from kernelgen.genscript.rules.spell import ROW_CPP, Speller
from kernelgen.genscript.rules.spell_triton import ROW_TRITON, TritonSpeller
from kernelgen.genscript.rules.stages import describe_graph, in_order, never_fused, worth_naming
from kernelgen.genscript.rules.watching import Vocabulary, mistake_in, watch


class Holds(Enum):
    """What a parameter holds, with the rank and kind of its traced value."""

    ROWS = "rows", Rank.ELEMENT, Kind.FLOAT
    COLUMNS = "columns", Rank.ELEMENT, Kind.FLOAT
    COUNTS = "counts", Rank.ELEMENT, Kind.FLOAT
    SPARSE = "sparse", Rank.ELEMENT, Kind.FLOAT
    BITMASK = "bitmask", Rank.ELEMENT, Kind.FLOAT
    SETTING = "per_row", Rank.ROW, Kind.FLOAT
    INTEGER = "number", Rank.UNIFORM, Kind.INT


# A list of tokens for each row. The spec sees how often a token is listed.
Counts = Annotated[Value, Holds.COUNTS]
# Such a list with a number for each entry. The spec sees a token's number, or 0.
Sparse = Annotated[Value, Holds.SPARSE]
# A bit for each token, in int32 words. The spec sees 1 or 0.
Bitmask = Annotated[Value, Holds.BITMASK]

_ANNOTATIONS: dict[Any, Holds] = {
    Rows: Holds.ROWS,
    Columns: Holds.COLUMNS,
    Counts: Holds.COUNTS,
    Sparse: Holds.SPARSE,
    Bitmask: Holds.BITMASK,
    PerRow: Holds.SETTING,
    float: Holds.SETTING,
    int: Holds.INTEGER,
}
_OWN = "_in"
LOGITS = Value("logits", Rank.ELEMENT, Kind.FLOAT)


@dataclass(frozen=True)
class Parameter:
    name: str
    holds: Holds
    argument: str  # what the kernel calls it

    @property
    def is_own(self) -> bool:
        """Whether it is a user's, and not the built-in processor's."""
        return self.argument.endswith(_OWN)

    @property
    def is_list(self) -> bool:
        return self.holds in (Holds.COUNTS, Holds.SPARSE)

    @property
    def is_dense(self) -> bool:
        """Whether it is a tensor of any type with an element for each token."""
        return self.holds in (Holds.ROWS, Holds.COLUMNS)


@dataclass(frozen=True)
class Processor:
    """Functions that are applied in turn, as one expression."""

    parameters: tuple[Parameter, ...]
    mathematics: str = field(repr=False)
    result: Value = field(compare=False, repr=False)
    requirements: Sequence[Requirement] = field(compare=False, repr=False)
    names: Mapping[Value, str] = field(compare=False, repr=False)  # operands first
    # The parameter that a leaf stands for, or whose entries a sum counts.
    sources: Mapping[Value, Parameter] = field(compare=False, repr=False)

    @cached_property
    def unfused(self) -> frozenset[Value]:
        """Every product is rounded at once, so that each look at a token finds the same bits."""
        return never_fused([reduce_row("max", self.result)])

    @property
    def lists(self) -> list[Parameter]:
        return [each for each in self.parameters if each.is_list]

    @property
    def row_values(self) -> list[Value]:
        return [value for value in self.names if value.rank is not Rank.ELEMENT]

    @property
    def element_values(self) -> list[Value]:
        return [value for value in in_order([self.result], Rank.ELEMENT) if value in self.names]

    @property
    def counts_columns(self) -> bool:
        return COLUMN in self.names

    @property
    def speller(self) -> Speller:
        """For C++."""
        formats = {**ROW_CPP.formats, "logits": "logits", "width": "args.vocabulary"}
        return Speller(self, replace(ROW_CPP, formats=formats))

    @property
    def triton_speller(self) -> TritonSpeller:
        """A row's value is a scalar, and a token's is part of a vector."""
        formats = {**ROW_TRITON.formats, "logits": "logits", "width": "size"}
        formats |= {
            "column": "columns.to(tl.float32)",
            "rows": "read({0} + row * {0}_stride0 + columns, columns < size)",
            "columns": "read({} + columns, columns < size)",
            "per_row": "setting({0}, shared_{0}, row)",
        }
        return TritonSpeller(self, replace(ROW_TRITON, formats=formats))


def trace(built_in: Callable[..., Any], own: Callable[..., Any] | None = None) -> Processor:
    """A user's function, then `built_in`. A suffix keeps their parameters apart."""
    sources: dict[Value, Parameter] = {}
    requirements: list[Requirement] = []
    vocabularies, result = [], LOGITS
    for function, suffix in [(own, _OWN)] * (own is not None) + [(built_in, "")]:
        if not inspect.isfunction(function):
            raise SpecError(f"a logit processor is a plain function, got {function!r}")
        try:
            leaves = {
                Value(*p.holds.value, payload=p.argument): p for p in _parse(function, suffix)
            }
        except (SpecError, NameError) as error:
            raise mistake_in(function.__code__, function.__name__, error) from None
        sources |= leaves
        vocabularies.append(Vocabulary({leaf: each.name for leaf, each in leaves.items()}))
        run = partial(copy_context().run, _call, function, result, leaves, requirements)
        result = watch(run, function.__code__, function.__name__, vocabularies[-1])

    parameters = tuple(sources.values())
    roots = [result, *_checked(requirements)]
    values = in_order(roots)
    sources |= {value: sources[value.operands[0]] for value in values if value.op == "sum"}
    wanted = {*worth_naming(values, (), {v for each in vocabularies for v in each.variables})}
    named = [value for value in values if value in wanted or value in sources or value is COLUMN]
    mathematics = repr(describe_graph(roots) + [(r.message, r.error) for r in requirements])
    names = name_values(values, named, vocabularies)
    return Processor(parameters, mathematics, result, requirements, names, sources)


def _parse(function: Callable[..., Any], suffix: str) -> Iterator[Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    declared = inspect.signature(function).parameters.values()
    if not declared or hints.get(next(iter(declared)).name) != Rows:
        raise SpecError("its first parameter takes the logits, and must be a spec.Rows")
    for place, each in enumerate(declared):
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, *[each.KEYWORD_ONLY] * (place > 0)):
            raise SpecError(f"its parameters must be ordinary ones, unlike {each.name!r}")
        if hints.get(each.name) not in _ANNOTATIONS:
            raise SpecError(
                f"annotate {each.name!r} as spec.Rows, spec.Columns, spec.PerRow, float, int, "
                "sampling.Counts, sampling.Sparse or sampling.Bitmask"
            )
        if place > 0:
            holds = _ANNOTATIONS[hints[each.name]]
            yield Parameter(each.name, holds, identifier(each.name) + suffix)


def _call(
    function: Callable[..., Any],
    logits: Value,
    leaves: Mapping[Value, Parameter],
    requirements: list[Requirement],
) -> Value:
    REQUIREMENTS.set(requirements)
    returned = function(logits, **{each.name: leaf for leaf, each in leaves.items()})
    if not isinstance(returned, Value):
        raise SpecError(f"it must return the new logits, got {type(returned).__name__}")
    result = broadcast(convert(lift(returned), Kind.FLOAT), Rank.ELEMENT)
    for value in in_order([result, *_checked(requirements)]):
        if value is STEP:
            raise SpecError("only an optimizer has a spec.step. Take an int parameter instead")
        if value.op in REDUCTIONS and (value.op, value.operands[0].op) != ("sum", "counts"):
            raise SpecError(
                "a logit processor sees one token at a time, so the only reduction that it can "
                "take is spec.sum of a sampling.Counts. Pass any other in as a spec.PerRow"
            )
    return result


def _checked(requirements: Sequence[Requirement]) -> list[Value]:
    return [value for each in requirements for value in (each.is_broken, each.got)]
