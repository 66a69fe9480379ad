"""Traced values: the expressions that a spec's code builds when it is called."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, IntEnum
from numbers import Integral, Real
from typing import NoReturn, TypeAlias

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.errors import SpecError


class Rank(IntEnum):
    """How often a value changes."""

    UNIFORM = 0
    ROW = 1
    ELEMENT = 2


class Kind(Enum):
    """Per-element values are always floats: a comparison of them gives 1 or 0."""

    BOOL = "bool"
    INT = "int"
    FLOAT = "float"


COMPARISONS = ("less", "less_equal", "equal", "not_equal")
INPUTS = ("rows", "columns", "per_row", "number")  # the leaves that are a row operator's arguments
REDUCTIONS = ("sum", "max")
LOGIC = ("both", "either", "negate")
_KEEP_INTEGERS = (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "negative"),
    *("abs", "minimum", "maximum"),
)

USE_SPEC = "Use spec.sqrt, spec.exp and the other functions of kernelgen.spec"

Operand: TypeAlias = "Value | float | int | bool"


@dataclass(frozen=True, eq=False)
class Value:
    """A node of an expression. A leaf has no operands, and a number or a name as `payload`."""

    op: str
    rank: Rank
    kind: Kind
    operands: tuple["Value", ...] = ()
    payload: str | float | None = None

    __hash__ = object.__hash__

    def to(self, dtype: object) -> "Value":
        """As a row operator's result of a type such as "int8", or of a tensor parameter's type."""
        if isinstance(dtype, Value):
            return Value("typed", self.rank, self.kind, (lift(self), dtype))
        return Value("typed", self.rank, self.kind, (lift(self),), str(DType.parse(dtype)))

    def __add__(self, other: Operand) -> "Value":
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> "Value":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Value":
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> "Value":
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        if self.rank is Rank.ELEMENT and lift(other).rank is not Rank.ELEMENT:
            return divide_by_shared(self, other)
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return apply("divide", other, self)

    def __floordiv__(self, other: Operand) -> "Value":
        return apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Operand) -> "Value":
        return apply("floor_divide", other, self)

    def __mod__(self, other: Operand) -> "Value":
        return apply("remainder", self, other)

    def __rmod__(self, other: Operand) -> "Value":
        return apply("remainder", other, self)

    def __pow__(self, other: Operand) -> "Value":
        if not isinstance(other, Value) and other in (2, 0.5):
            return self * self if other == 2 else apply("sqrt", self)
        return apply("power", self, other)

    def __rpow__(self, other: Operand) -> "Value":
        return apply("power", other, self)

    def __neg__(self) -> "Value":
        return apply("negative", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __lt__(self, other: Operand) -> "Value":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Value":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return apply("not_equal", self, other)

    def __and__(self, other: Operand) -> "Value":
        return apply("both", self, other)

    def __or__(self, other: Operand) -> "Value":
        return apply("either", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Value":
        return apply("negate", self)

    def __bool__(self) -> NoReturn:
        raise SpecError(
            "this value is known only to the kernel, so Python's `if`, `and`, `or`, `not`, `min` "
            "and `max` cannot test it. Use spec.where, &, |, ~, spec.minimum or spec.maximum, or "
            "declare the choice as a bool or an Enum"
        )

    def __float__(self) -> NoReturn:
        raise SpecError(_not_a_number("`float` and the `math` module"))

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        raise SpecError(_not_a_number("torch's functions"))

    def __getitem__(self, _: object) -> NoReturn:
        raise SpecError("a traced value stands for every element at once, so it cannot be indexed")

    def __iter__(self) -> NoReturn:
        raise SpecError(
            "Python's `for`, `sum`, `max` and `min` cannot go through a traced value's elements. "
            "Use spec.sum, spec.max or spec.min"
        )


@dataclass(frozen=True, eq=False)
class Overridden(Value):
    """A node whose gradient is written by hand: each source gets a function of the node's own."""

    gradients: tuple[tuple[Value, Callable[[Value], Operand]], ...] = ()


@dataclass(frozen=True, eq=False)
class Requirement:
    """A row operator's forward reports a fault, with the value `got`, for a row that breaks it."""

    is_broken: Value
    got: Value
    message: str
    error: type[Exception]


# Those of the row operator that is being traced. It is None in an optimizer.
REQUIREMENTS: ContextVar[list[Requirement] | None] = ContextVar("requirements", default=None)


def divide_by_shared(value: Value, divisor: Operand) -> Value:
    """An optimizer multiplies by the inverse, which it finds once for many values.

    A row operator divides, since its results get compared and rounded, and 41 * (1 / 41) < 1.
    """
    if REQUIREMENTS.get() is None:
        return value * apply("divide", 1.0, divisor)
    return apply("divide", value, divisor)


def require(
    condition: Operand, message: str, got: Operand, error: type[Exception] = ValueError
) -> None:
    """Raise `error` for a row where `condition` is false, with the message, the row and `got`."""
    if (requirements := REQUIREMENTS.get()) is None:
        raise SpecError("only a row operator can use spec.require")
    if not (isinstance(message, str) and isinstance(error, type) and issubclass(error, Exception)):
        raise SpecError("require takes a condition, a message, a value and an exception's type")
    is_broken, shown = lift(condition) == 0, convert(lift(got), Kind.FLOAT)
    if Rank.ELEMENT in (is_broken.rank, shown.rank):
        raise SpecError("require takes one value per row; reduce with spec.min or spec.max first")
    requirements.append(Requirement(is_broken, shown, message, error))


def _not_a_number(takers: str) -> str:
    return f"this value is known only to the kernel, so {takers} cannot take it. {USE_SPEC}"


def lift(operand: object) -> Value:
    """A traced value as it is, or a Python number as a constant."""
    if isinstance(operand, Value):
        if operand.op == "largest":
            raise SpecError(
                "spec.largest is known only after the sweep, so it can only be assigned to a "
                "spec.PerTable state"
            )
        if operand.op == "typed":
            raise SpecError(".to gives the type of a row operator's result, so it must come last")
        return operand
    if isinstance(operand, int) and abs(operand) >= 2**63:
        raise SpecError(f"{operand} is too large for an integer; write it as a float")
    if isinstance(operand, bool):
        return Value("constant", Rank.UNIFORM, Kind.BOOL, payload=operand)
    if isinstance(operand, Integral):
        return Value("constant", Rank.UNIFORM, Kind.INT, payload=int(operand))
    if isinstance(operand, Real):
        return Value("constant", Rank.UNIFORM, Kind.FLOAT, payload=float(operand))
    raise SpecError(f"expected a number or a traced value, got {type(operand).__name__}")


def largest_of_rows(value: Value) -> Value:
    """No node has this one as an operand: the tracer takes it apart when it is assigned."""
    if value.rank is Rank.ELEMENT:
        raise SpecError("largest takes one number per row; reduce this value with spec.norm first")
    return Value("largest", Rank.UNIFORM, Kind.FLOAT, (convert(value, Kind.FLOAT),))


def convert(value: Value, kind: Kind) -> Value:
    if value.kind is kind:
        return value
    if value.op == "constant":
        assert value.payload is not None
        return lift({Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float}[kind](value.payload))
    return Value(f"to_{kind.value}", value.rank, kind, (value,))


def _common_kind(values: list[Value]) -> Kind:
    return Kind.FLOAT if any(value.kind is Kind.FLOAT for value in values) else Kind.INT


def apply(op: str, *operands: Operand) -> Value:
    """The node for `op`, with its operands converted to the kinds that it works on."""
    values = [lift(operand) for operand in operands]
    if op in LOGIC and any(value.kind is Kind.INT for value in values):
        raise SpecError("&, | and ~ combine comparisons, not an integer's bits. Use %, // or != 0")
    rank = max(value.rank for value in values)
    if rank is Rank.ELEMENT:
        kinds, result = [Kind.FLOAT] * len(values), Kind.FLOAT
    elif op == "where":
        result = _common_kind(values[1:])
        kinds = [Kind.BOOL, result, result]
    elif op in LOGIC:
        kinds, result = [Kind.BOOL] * len(values), Kind.BOOL
    elif op in COMPARISONS:
        kinds, result = [_common_kind(values)] * 2, Kind.BOOL
    else:
        result = _common_kind(values) if op in _KEEP_INTEGERS else Kind.FLOAT
        kinds = [result] * len(values)
    return Value(op, rank, result, tuple(map(convert, values, kinds)))


def broadcast(value: Value, rank: Rank) -> Value:
    """The same value, seen as changing at least as often as `rank` says."""
    return Value("broadcast", rank, value.kind, (value,)) if value.rank < rank else value


def reduce_row(op: str, value: Value) -> Value:
    """One of the `REDUCTIONS` of a per-element value over its row."""
    if value.rank is not Rank.ELEMENT:
        raise SpecError(
            "sum, mean, norm, max and min reduce a per-element value; this one has no elements"
        )
    return Value(op, Rank.ROW, Kind.FLOAT, (value,))


def with_gradient(value: Operand, gradients: Mapping[Value, Callable[[Value], Operand]]) -> Value:
    """`value`, with a gradient written by hand: `{x: lambda d: d * slope}`.

    Each function takes the gradient of `value`, and gives that of its key. No other is passed on.
    """
    if not isinstance(gradients, Mapping) or not all(map(callable, gradients.values())):
        raise SpecError("with_gradient takes a dict of functions, as in {x: lambda d: d * slope}")
    result = convert(lift(value), Kind.FLOAT)
    if gradients:  # each row has a gradient of its own
        result = broadcast(result, Rank.ROW)
    pairs = tuple((lift(source), function) for source, function in gradients.items())
    return Overridden("same", result.rank, result.kind, (result,), gradients=pairs)


STEP = Value("step", Rank.UNIFORM, Kind.INT)
WIDTH = Value("width", Rank.UNIFORM, Kind.INT)
COLUMN = Value("column", Rank.ELEMENT, Kind.FLOAT)
WEIGHT = Value("weight", Rank.ELEMENT, Kind.FLOAT)
FIRST_HALF = Value("first_half", Rank.ELEMENT, Kind.FLOAT)
GRADIENT = Value("gradient", Rank.ELEMENT, Kind.FLOAT)
