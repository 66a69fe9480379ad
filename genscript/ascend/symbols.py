"""Numbers that are known only to a launcher, and the branches that depend on them."""

import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")
MOST_BRANCHES = 64  # on one path, which ends a loop over a symbol
_ARITHMETIC = ("+", "-", "*", "//", "%")
_ROUNDED_DOWN = {"//": "run.floor_divide", "%": "run.modulo"}  # C++ rounds toward zero

# The outcome of each condition that the running path has met, or is to meet.
_outcomes: ContextVar[dict[str, bool]] = ContextVar("outcomes")


class NoLauncher(Exception):
    """A host function does what only Python can."""


class _Undecided(BaseException):
    """It is no `Exception`, so that a host function cannot catch it."""


def _sign(sign: str, is_reflected: bool = False, kind: str = "") -> Callable[[Any, Any], Any]:
    def apply(own: "Number", other: Any) -> Any:
        if not isinstance(other, Number | int | float):
            return NotImplemented
        if isinstance(other, int) and (sign, other) in (("*", 1), ("+", 0)):
            return own
        left, right = (Number.of(other), own) if is_reflected else (own, Number.of(other))
        result = kind or ("float" if "float" in (left.kind, right.kind) else "int")
        if sign not in _ROUNDED_DOWN:
            return Number(f"{left.operand} {sign} {right.operand}", result, is_compound=True)
        if result == "float":
            raise NoLauncher(f"it uses {sign} on a float")
        return Number.call(_ROUNDED_DOWN[sign], left, right)

    return apply


class Number:
    """A C++ expression."""

    def __init__(self, text: str, kind: str = "int", is_compound: bool = False) -> None:
        self.text, self.kind = text, kind
        self.operand = f"({text})" if is_compound else text

    @staticmethod
    def of(value: Any) -> "Number":
        if isinstance(value, Number):
            return value
        if isinstance(value, float):
            return Number(repr(value).replace("inf", "INFINITY").replace("nan", "NAN"), "float")
        if not isinstance(value, int):
            raise NoLauncher(f"it takes {value!r} for a number")
        return Number(str(int(value)), "bool" if isinstance(value, bool) else "int")

    @staticmethod
    def call(function: str, *values: Any, kind: str = "int") -> "Number":
        return Number(f"{function}({', '.join(Number.of(each).text for each in values)})", kind)

    def __bool__(self) -> bool:
        condition = self.text if self.kind == "bool" else f"{self.operand} != 0"
        if condition not in (outcomes := _outcomes.get()):
            raise _Undecided(condition)
        return outcomes[condition]

    def __truediv__(self, other: Any) -> Any:
        return _sign("/")(Number.call("double", self, kind="float"), other)

    def __rtruediv__(self, other: Any) -> Any:
        return Number.of(other) / self

    def __neg__(self) -> Any:
        return 0 - self

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_sign, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rmod__ = (_sign(x, True) for x in _ARITHMETIC)
    __lt__, __le__, __gt__, __ge__ = (_sign(x, kind="bool") for x in ("<", "<=", ">", ">="))
    __eq__, __ne__ = (_sign(x, kind="bool") for x in ("==", "!="))


def explore(
    run: Callable[[], Result], join: Callable[[str, Result, Result], Result], facts: Iterable[str]
) -> Result:
    """Runs it once for each way through its branches, but for those that `facts` rule out.

    `join` takes a condition, and the results where it holds and where it does not.
    """

    def follow(outcomes: dict[str, bool]) -> Result:
        if len(outcomes) > MOST_BRANCHES:
            raise NoLauncher("it loops a number of times that depends on its arguments")
        token = _outcomes.set(outcomes)
        try:
            return run()
        except _Undecided as undecided:
            (condition,) = undecided.args
        finally:
            _outcomes.reset(token)
        return join(condition, *(follow(outcomes | {condition: each}) for each in (True, False)))

    return follow(dict.fromkeys(facts, True))


def either(condition: str, first: str, second: str) -> str:
    """The C++ that has one value if the condition holds, and another if not."""
    if first == second:
        return first
    if {first, second} == {"true", "false"}:
        return condition if first == "true" else negated(condition)
    if first == "true":
        return f"{grouped(condition)} || {grouped(second)}"
    if second == "false":
        return f"{grouped(condition)} && {grouped(first)}"
    return f"{grouped(condition)} ? {grouped(first)} : {grouped(second)}"


def negated(condition: str) -> str:
    if match := re.fullmatch(r"([^=!?&|]+) ([=!])= (\d+)", condition):
        return f"{match[1]} {'!' if match[2] == '=' else '='}= {match[3]}"
    return f"!{grouped(condition)}"


def grouped(text: str) -> str:
    outside = text
    while "(" in outside:
        outside = re.sub(r"\([^()]*\)", "", outside)
    return f"({text})" if " " in outside else text
