"""Holds results to a reference in float64, within what fp32 arithmetic can explain."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kernelgen.testing.report import Mistake

Arguments = Mapping[str, Any]
Results = dict[str, Tensor]  # by what a report calls them

_NUDGE = 2.0**-20  # a few times what fp32 rounds away
_NOISE_FACTOR = 8  # two ways to write one formula lose different amounts


class BrokenReference(Exception):
    """Its cause is what the reference raised."""


def compare(
    found: Results,
    reference: Callable[[Arguments], Results],
    arguments: Arguments,
    tolerance: float,
) -> None:
    """Raises `Mistake` for the first result that has a wrong element.

    Near a jump, as in `round` or `sign`, either side is right. So an element may lie anywhere among
    the reference's results for inputs that are nudged a little.
    """
    inputs = [arguments, *_nudged(arguments)]
    try:
        exact = [reference(_as(torch.float64, each)) for each in inputs]
    except Exception as error:
        raise BrokenReference from error
    rough = []
    with suppress(Exception):  # a reference may insist on float64
        rough = [reference(_as(torch.float32, each)) for each in inputs]
    if found.keys() != exact[0].keys():
        raise Mistake(f"it gives {', '.join(found)}, and the reference {', '.join(exact[0])}")
    for name, result in found.items():
        precise, single = ([each[name].detach().double() for each in run] for run in (exact, rough))
        _compare_one(name, result.detach().cpu(), precise, single, tolerance)


def _compare_one(
    name: str, found: Tensor, exact: list[Tensor], rough: list[Tensor], tolerance: float
) -> None:
    expected, got = exact[0], found.double()
    if got.shape != expected.shape:
        raise Mistake(f"{name} has shape {list(got.shape)}, not {list(expected.shape)}")
    if not got.numel():
        return
    low = high = expected
    for other in (each for each in exact if each.shape == expected.shape):
        other = other.where(other.isfinite(), expected)  # a nudge may leave the domain
        low, high = low.minimum(other), high.maximum(other)
    slack = torch.zeros_like(expected)
    if found.is_floating_point():
        size, limits = _finite(expected).abs(), torch.finfo(found.dtype)
        noise = max((_usual_most(_outside(each, low, high)) for each in rough), default=0.0)
        slack = limits.eps * (size + limits.tiny) + tolerance * size.amax(-1, keepdim=True)
        slack += _NOISE_FACTOR * noise
    is_right = (_outside(got, low, high) <= slack) | (got.isnan() & expected.isnan())
    is_right |= got == (
        expected.to(found.dtype).double() if found.is_floating_point() else expected
    )
    if wrong := (~is_right).nonzero().tolist():
        at = tuple(wrong[0])
        hint = ". A NaN is what unwritten memory holds here" if got[at].isnan() else ""
        raise Mistake(
            f"{name} is wrong in {len(wrong):,} of {got.numel():,} elements. At {list(at)} it is "
            f"{got[at]:.8g}, and should be {expected[at]:.8g} ± {slack[at]:.2g}{hint}"
        )


def _outside(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (low - values).maximum(values - high).clamp(min=0)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _usual_most(errors: Tensor) -> float:
    """The odd element that fell on the other side of a jump must not excuse the rest."""
    return float(_finite(errors).flatten().kthvalue(math.ceil(0.99 * errors.numel())).values)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as(dtype: torch.dtype, arguments: Arguments) -> Arguments:
    """Copies, since a reference may write to them."""
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    return {**arguments} | {
        name: each.detach().to("cpu", dtype if _is_float(each) else each.dtype, copy=True)
        for name, each in tensors.items()
    }


def _nudged(arguments: Arguments) -> Iterator[Arguments]:
    """In opposite pairs, so that one of each crosses a jump that the input lies on."""
    generator = torch.Generator().manual_seed(0)
    floats = {name: x for name, x in _as(torch.float64, arguments).items() if _is_float(x)}
    for _ in range(2):
        steps = {
            name: _NUDGE * each * torch.randn(each.shape, generator=generator)
            for name, each in floats.items()
        }
        for sign in (1, -1):
            yield {**arguments} | {
                name: each + sign * _finite(steps[name]) for name, each in floats.items()
            }
