"""The language of specs, which users import as `kernelgen.spec`.

An optimizer is a class. Fields annotated `float` or `int` are run-time settings, `bool` and enum
fields choose a variant, and `PerElement`, `PerRow` and `PerTable` fields are states.
`update(self, w, g)` returns a row's new weights. docs/own-optimizer.md describes the other hooks.

A row operator is a function, whose tensors are `Rows`, `Columns` or `PerRow`. See docs/rowwise.md.
"""

from typing import Any, TypeVar

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules import expressions, functions
from kernelgen.genscript.rules.expressions import (
    COLUMN,
    STEP,
    WIDTH,
    Operand,
    Value,
    apply,
    lift,
    reduce_row,
    require,
    with_gradient,
)
from kernelgen.genscript.rules.functions import (
    erf,
    expm1,
    log1p,
    round,
    rsqrt,
    sigmoid,
    sign,
    tanh,
)
from kernelgen.genscript.rules.model import (
    Limited,
    Optimizer,
    PerElement,
    PerRow,
    PerTable,
    StateOptions,
    parse_optimizer,
    with_distinct_names,
)
from kernelgen.genscript.rules.row_spec import Columns, Rows
from kernelgen.genscript.rules.whole import over_rows

__all__ = [
    "Clipped",
    "Columns",
    "PerElement",
    "PerRow",
    "PerTable",
    "Rows",
    "SpecError",
    "Value",
    "abs",
    "clamp",
    "column",
    "detach",
    "erf",
    "exp",
    "expm1",
    "first_half",
    "floor",
    "largest",
    "limited",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "norm",
    "optimizer",
    "require",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sqrt",
    "state",
    "step",
    "stored_as",
    "straight_through",
    "sum",
    "tanh",
    "where",
    "width",
    "with_gradient",
]

Rule = TypeVar("Rule", bound=type)

step = STEP  # the number of this update, from 1
width = WIDTH  # the number of elements in a row
column = COLUMN  # an element's position in its row, from 0


def optimizer(rule: Rule) -> Rule:
    """Mark a class as an optimizer spec, and check its fields."""
    rule.__optimizer__ = parse_optimizer(rule)  # type: ignore[attr-defined]
    return rule


def parsed(rule: object) -> Optimizer:
    found = vars(rule).get("__optimizer__") if isinstance(rule, type) else None
    if not isinstance(found, Optimizer):
        raise SpecError(f"{rule!r} is not a class decorated with @spec.optimizer")
    return found


def specs_in(namespace: dict[str, Any]) -> tuple[Optimizer, ...]:
    """The specs that a module defines, given its globals."""
    classes = (each for each in namespace.values() if isinstance(each, type))
    own = dict.fromkeys(each for each in classes if each.__module__ == namespace["__name__"])
    return with_distinct_names(parsed(each) for each in own if "__optimizer__" in vars(each))


def state(*, start: float = 0, dtype: object = None, only_with: str | None = None) -> Any:
    """A state's options, as in `squares: spec.PerElement = spec.state(start=0.1)`.

    With `only_with`, it exists only if that field is True, or a number in place of None.
    """
    return StateOptions(dtype, start, only_with)


def stored_as(dtype: object) -> Any:
    """A state's own type, as in `count: spec.PerRow = spec.stored_as("int64")`."""
    return StateOptions(dtype)


def limited(default: float | None, *, least: float = 0, below: float | None = None) -> Any:
    """A number's default and range, as in `beta: float = spec.limited(0.9, least=0, below=1)`."""
    return Limited(default, least, below)


def sqrt(x: Operand) -> Value:
    return apply("sqrt", x)


def abs(x: Operand) -> Value:
    return apply("abs", x)


def exp(x: Operand) -> Value:
    return apply("exp", x)


def log(x: Operand) -> Value:
    return apply("log", x)


def floor(x: Operand) -> Value:
    return apply("floor", x)


def minimum(x: Operand, y: Operand) -> Value:
    return apply("minimum", x, y)


def maximum(x: Operand, y: Operand) -> Value:
    return apply("maximum", x, y)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    return apply("where", condition, if_true, if_false)


def sum(x: Value, *, whole: bool = False) -> Value:
    """The sum over a row. With `whole`, an optimizer takes it over all of a dense tensor."""
    total = reduce_row("sum", lift(x))
    return over_rows(total) if whole else total


def mean(x: Value, *, whole: bool = False) -> Value:
    """The mean over a row, or with `whole` over a dense tensor."""
    if whole:  # the elements are counted, since other ranks may hold some
        ones = expressions.broadcast(lift(1.0), expressions.Rank.ELEMENT)
        return sum(x, whole=True) / sum(ones, whole=True)
    return expressions.divide_by_shared(sum(x), width)


def norm(x: Value, *, whole: bool = False) -> Value:
    """The L2 norm of a row, or with `whole` of a dense tensor."""
    return sqrt(sum(x * x, whole=True)) if whole else functions.norm(x)


def max(x: Value, *, whole: bool = False) -> Value:
    """The largest element of a row, or NaN if it has one. Ties share the gradient evenly."""
    found = reduce_row("max", lift(x))
    return over_rows(found) if whole else found


def min(x: Value, *, whole: bool = False) -> Value:
    """The smallest element of a row, or with `whole` of a dense tensor."""
    return -max(-lift(x), whole=whole)


def detach(x: Operand) -> Value:
    """`x`, through which no gradient passes."""
    return with_gradient(x, {})


def straight_through(value: Operand, x: Value) -> Value:
    """`value`, whose gradient goes to `x` unchanged."""
    return with_gradient(expressions.broadcast(lift(value), lift(x).rank), {x: lambda d: d})


def largest(x: Value) -> Value:
    """In a sweep, the maximum of a per-row value over the table."""
    return expressions.largest_of_rows(lift(x))


def first_half(w: Value) -> Value:
    """In a sweep, the row with its second half replaced by its first. An odd last column stays."""
    if w is not expressions.WEIGHT:
        raise SpecError("first_half takes the weights, as the sweep received them")
    return expressions.FIRST_HALF


class Clipped:
    """A base that adds `max_gradient`, a bound on each element of the output's gradient."""

    max_gradient: float | None = limited(None)

    def gradient(self, g: Value) -> Value:
        return g if self.max_gradient is None else clamp(g, -self.max_gradient, self.max_gradient)
