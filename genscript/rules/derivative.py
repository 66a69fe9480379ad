"""Reverse-mode differentiation. A gradient is one more expression, scheduled like any other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from operator import add
from typing import NamedTuple

from kernelgen.genscript.rules.expressions import (
    WIDTH,
    Kind,
    Overridden,
    Rank,
    Value,
    apply,
    broadcast,
    convert,
    lift,
    reduce_row,
)
from kernelgen.genscript.rules.functions import sign

where = partial(apply, "where")


def _of_base(d: Value, y: Value, base: Value, exponent: Value) -> Value:
    if exponent.op == "constant":
        assert isinstance(exponent.payload, float)
        return d * (exponent * base ** (exponent.payload - 1) if exponent.payload else 0)
    return d * where(exponent == 0, 0, exponent * base ** (exponent - 1))


def _of_exponent(d: Value, y: Value, base: Value, exponent: Value) -> Value:
    return d * where((base == 0) & (exponent >= 0), 0, y * apply("log", base))


def _shared_among_ties(d: Value, y: Value, a: Value) -> Value:
    is_largest = a == y
    return is_largest * (d / reduce_row("sum", is_largest))


# For each operand, its gradient from that of the result `d`, the result `y` and the operands.
# An operation that is not listed is constant almost everywhere.
_RULES: dict[str, Sequence[Callable[..., Value] | None]] = {
    "add": (lambda d, y, a, b: d, lambda d, y, a, b: d),
    "subtract": (lambda d, y, a, b: d, lambda d, y, a, b: -d),
    "multiply": (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a),
    "divide": (lambda d, y, a, b: d / b, lambda d, y, a, b: -(d / b) * y),
    "remainder": (lambda d, y, a, b: d, lambda d, y, a, b: -d * (a // b)),
    "power": (_of_base, _of_exponent),
    "negative": (lambda d, y, a: -d,),
    "abs": (lambda d, y, a: d * sign(a),),
    "sqrt": (lambda d, y, a: d * 0.5 / y,),
    "exp": (lambda d, y, a: d * y,),
    "log": (lambda d, y, a: d / a,),
    # A tie goes to the first operand, so a clamp passes the gradient at its bounds, as in torch.
    "minimum": (lambda d, y, a, b: where(b < a, 0, d), lambda d, y, a, b: where(b < a, d, 0)),
    "maximum": (lambda d, y, a, b: where(a < b, 0, d), lambda d, y, a, b: where(a < b, d, 0)),
    "where": (None, lambda d, y, c, a, b: where(c, d, 0), lambda d, y, c, a, b: where(c, 0, d)),
    "broadcast": (lambda d, y, a: d,),
    "sum": (lambda d, y, a: d,),
    "max": (_shared_among_ties,),
}


class Seed(NamedTuple):
    """A result, with its gradient. That is zeros where `is_used` is 0."""

    result: Value
    gradient: Value
    is_used: Value


class Derivative:
    """Differentiates with respect to some leaves."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._inputs = dict.fromkeys(inputs)
        self.varies = cache(self._varies)

    def _varies(self, value: Value) -> bool:
        """Whether a gradient can pass from it to an input."""
        return value in self._inputs or any(self.varies(each) for each, _ in _edges(value))

    def gradients(self, seeds: Sequence[Seed]) -> dict[Value, Value]:
        """The gradient of each input that has one.

        That of a per-element input is for one row, even if all rows share the input.
        """
        terms: dict[Value, list[Value]] = defaultdict(list)
        feeds: dict[Value, list[Seed]] = defaultdict(list)
        for seed in seeds:
            terms[seed.result].append(seed.gradient)
            for value in self._in_order([seed.result]):
                feeds[value].append(seed)
        found = {}
        for value in reversed(self._in_order(list(terms))):
            total = _total(terms[value], value.rank)
            if value in self._inputs:
                found[value] = broadcast(total, value.rank)
            for operand, rule in _edges(value):
                if self.varies(operand):
                    term, own = rule(total), feeds[value]
                    leaves_branch = operand in self._inputs or len(own) < len(feeds[operand])
                    if leaves_branch and len(own) < len(seeds):
                        # An unused result's zeros would become NaN at an infinite slope.
                        term = where(reduce(add, (seed.is_used for seed in own)), term, 0)
                    terms[operand].append(term)
        return found

    def _in_order(self, roots: list[Value]) -> list[Value]:
        ordered: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in ordered and self.varies(value):
                for operand, _ in _edges(value):
                    visit(operand)
                ordered[value] = None

        for root in roots:
            visit(root)
        return list(ordered)


def _total(terms: list[Value], rank: Rank) -> Value:
    """A per-row value gets one sum of all that its row's elements pass to it."""
    own = [term for term in terms if term.rank <= rank]
    if spread := [term for term in terms if term.rank > rank]:
        own.append(reduce_row("sum", reduce(add, spread)))
    return reduce(add, own)


def _edges(value: Value) -> Iterator[tuple[Value, Callable[[Value], Value]]]:
    """The values that it passes its gradient to, each with the function that does so."""
    if isinstance(value, Overridden):
        for source, gradient in value.gradients:
            yield source, partial(_by_hand, gradient, value)
    elif value.op == "multiply" and value.operands[0] is value.operands[1]:
        yield value.operands[0], lambda d: (d * 2) * value.operands[0]
    elif value.kind is Kind.FLOAT:
        for operand, rule in zip(value.operands, _RULES.get(value.op, ()), strict=False):
            if rule is not None:
                yield operand, partial(_by_rule, rule, value, operand)


def _by_hand(gradient: Callable[[Value], object], value: Value, d: Value) -> Value:
    return convert(lift(gradient(broadcast(d, value.rank))), Kind.FLOAT)


def _by_rule(rule: Callable[..., Value], value: Value, operand: Value, d: Value) -> Value:
    term = rule(d, value, *value.operands)
    is_passed_by_every_element = value.rank > max(operand.rank, term.rank)
    return term * WIDTH if is_passed_by_every_element else term
