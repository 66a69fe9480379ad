"""The functions that are made of simpler operations, and so are written once for every backend.

Each is as accurate as fp32 allows, give or take a few units in the last place.
"""

import math
from collections.abc import Sequence

from kernelgen.genscript.rules.expressions import (
    Kind,
    Operand,
    Overridden,
    Rank,
    Value,
    apply,
    convert,
    lift,
    reduce_row,
    with_gradient,
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ERF_SERIES = [_ERF_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10)]
# Hastings' approximation of erfc(x) exp(x^2), in powers of 1 / (1 + _ERFC_SCALE x).
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    first, *rest = coefficients
    return first + x * _polynomial(x, rest) if rest else lift(first)


def _number(x: Operand) -> Value:
    return convert(lift(x), Kind.FLOAT)


def _inverse_of_large(x: Value) -> Value:
    """For `x` of at least 1, which spares a GPU the special cases of a division. No gradient."""
    return apply("inverse", x)


def sign(x: Operand) -> Value:
    return (lift(x) > 0) - (lift(x) < 0)


def norm(x: Value) -> Value:
    """The L2 norm of a row. As in torch, a row of zeros gets a gradient of zeros."""
    squares = reduce_row("sum", lift(x * x))

    def gradient(d: Value) -> Value:
        return apply("where", root == 0, 0, d * 0.5 / root)

    root = Overridden("sqrt", Rank.ROW, Kind.FLOAT, (squares,), gradients=((squares, gradient),))
    return root


def rsqrt(x: Operand) -> Value:
    return 1 / apply("sqrt", x)


def sigmoid(x: Operand) -> Value:
    x = _number(x)
    y = _inverse_of_large(1 + apply("exp", -x))
    return with_gradient(y, {x: lambda d: d * (y * (1 - y))})


def expm1(x: Operand) -> Value:
    x = _number(x)
    exponential = apply("exp", x)
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    y = apply("where", abs(x) < 0.5, series, exponential - 1)
    return with_gradient(y, {x: lambda d: d * exponential})


def log1p(x: Operand) -> Value:
    x = _number(x)
    ratio = x / (2 + x)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 15, 2)])
    y = apply("where", abs(x) < 0.5, series, apply("log", 1 + x))
    return with_gradient(y, {x: lambda d: d / (1 + x)})


def tanh(x: Operand) -> Value:
    x = _number(x)
    drop = expm1(-2 * abs(x))
    y = apply("where", x < 0, drop, -drop) * _inverse_of_large(drop + 2)
    return with_gradient(y, {x: lambda d: d * (1 - y * y)})


def erf(x: Operand) -> Value:
    x = _number(x)
    square, t = x * x, _inverse_of_large(1 + _ERFC_SCALE * abs(x))
    bell = apply("exp", -square)
    far = 1 - bell * t * _polynomial(t, _ERFC_TERMS)
    y = apply("where", square < 1, x * _polynomial(square, _ERF_SERIES), sign(x) * far)
    return with_gradient(y, {x: lambda d: d * (_ERF_SLOPE * bell)})


def round(x: Operand) -> Value:
    """To the nearest whole number, and a half to the even one."""
    x = _number(x)
    if x.rank is Rank.ELEMENT:  # these are many, and most backends have an instruction for it
        return apply("round", x)
    below = apply("floor", x)
    rest, oddness = x - below, below - 2 * apply("floor", below * 0.5)
    return with_gradient(below + apply("where", rest == 0.5, oddness, rest > 0.5), {})
