"""Orders any traced expressions into stages, so that a template needs no spec's name.

A stage computes its per-row values, then makes one pass over the row's elements. A value that
depends on a reduction belongs to a later stage.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from kernelgen.genscript.rules.expressions import (
    COLUMN,
    COMPARISONS,
    REDUCTIONS,
    Kind,
    Rank,
    Value,
)

# A compiler may fuse the last product of each of these with a sum that follows.
_END_IN_A_PRODUCT = ("multiply", "divide", "power", "exp", "log", "sqrt", "remainder")


@dataclass(frozen=True, eq=False)
class Stage:
    row_values: list[Value]
    element_values: list[Value]  # recomputed in each pass that needs them
    reductions: list[Value]

    @property
    def rows_read(self) -> list[str]:
        return [str(value.payload) for value in self.element_values if value.op == "rows"]


def in_order(
    roots: Iterable[Value], rank: Rank | None = None, known: Container[Value] = frozenset()
) -> list[Value]:
    """What `roots` depend on, operands first, as far as the values that are `known` already.

    With `rank`, only through values of that rank.
    """
    ordered: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in ordered and value not in known and rank in (None, value.rank):
            for operand in value.operands:
                visit(operand)
            ordered[value] = None

    for root in roots:
        visit(root)
    return list(ordered)


def describe_graph(roots: Sequence[Value]) -> list[object]:
    """All that `roots` compute, whatever the variables are called."""
    places = {value: place for place, value in enumerate(in_order(roots))}
    nodes = [(v.op, v.payload, [places[each] for each in v.operands]) for v in places]
    return [[places[root] for root in roots], *nodes]


def worth_naming(
    values: list[Value], needed: Collection[Value], given: Container[Value]
) -> list[Value]:
    """Those that get a variable. The others are written out where they are used."""
    uses = Counter(operand for value in values for operand in value.operands)
    wanted = {*needed}
    wanted.update(  # or a pass would compute them again for every element
        operand
        for value in values
        for operand in value.operands
        if value.rank is Rank.ELEMENT and operand.rank is Rank.ROW
    )
    return [
        value
        for value in values
        if value.op in REDUCTIONS
        or (value.operands and (value in given or value in wanted or uses[value] > 1))
        or (value.rank is Rank.UNIFORM and value in wanted)
    ]


def never_fused(values: Iterable[Value]) -> frozenset[Value]:
    """Products to round at once, so that in every pass some element equals the row's maximum."""
    compared = in_order(
        value
        for value in values
        if value.op in ("max", *COMPARISONS) and any(v.op == "max" for v in in_order([value]))
    )
    products = (value for value in compared if value.op in _END_IN_A_PRODUCT)
    return frozenset(value for value in products if value.kind is Kind.FLOAT)


@dataclass(frozen=True, eq=False)
class Shortcut:
    """A quicker way to a sum than adding up its operand."""

    name: str  # of the reduction that a platform has for it
    taken: Value  # per element
    given: tuple[Value, ...] = ()  # known before its pass


def shortcuts_of(values: Sequence[Value]) -> dict[Value, Shortcut]:
    """`sum(exp(x - max(x)))` needs no pass after the maximum's, and a pick reads one column."""
    found = {}
    for total in (value for value in values if value.op == "sum"):
        match total.operands[0]:
            case Value("exp", operands=(Value("subtract", operands=(x, largest)),)):
                while largest.op == "same":
                    (largest,) = largest.operands
                if largest.op == "max" and largest.operands[0] is x:
                    found[total] = Shortcut("Exponentials", x)
            case Value("where", operands=(Value("equal", operands=pair), x, Value(payload=0))):
                position, column = sorted(pair, key=lambda each: each.rank)
                if column is COLUMN and position.rank < x.rank is Rank.ELEMENT:
                    found[total] = Shortcut("Pick", x, (position,))
    return found


def stages_of(
    roots: Sequence[Value],
    named: Container[Value],
    known: Container[Value] = frozenset(),
    shortcuts: Mapping[Value, Shortcut] = MappingProxyType({}),
) -> list[Stage]:
    """The last stage has no reductions: its pass yields `roots`."""

    def needs(value: Value) -> Sequence[Value]:
        shortcut = shortcuts.get(value)
        return (shortcut.taken, *shortcut.given) if shortcut else value.operands

    values = in_order(roots, known=known)
    depth: dict[Value, int] = {}  # the number of passes that must finish before a value is known
    for value in values:
        deepest = max((depth.get(operand, 0) for operand in needs(value)), default=0)
        depth[value] = deepest + (value.op in REDUCTIONS)
    last = max(depth.values(), default=0)
    stages = []
    for index in range(last + 1):
        reductions = [v for v in values if v.op in REDUCTIONS and depth[v] == index + 1]
        wanted = roots if index == last else [needs(value)[0] for value in reductions]
        row_values = [
            value
            for value in values
            if value.rank is Rank.ROW and value.op not in REDUCTIONS and depth[value] == index
        ]
        stages.append(
            Stage(
                [value for value in row_values if value in named],
                [value for value in in_order(wanted, Rank.ELEMENT) if value in named],
                reductions,
            )
        )
    return stages
