"""Turns the arguments that users write into those of the spec's functions."""

from typing import Any, TypeAlias

from torch import Generator, Tensor

from kernelgen.genscript.operators.sampling.plain import (
    DRAW,
    DRAW_WITH_VALID,
    FILTER,
    FILTER_TO_FP32,
    STRICT_DRAW,
    FaultCode,
)
from kernelgen.runtime.checks import choice
from kernelgen.runtime.functions import Function
from kernelgen.sampling import fallback
from kernelgen.sampling.faults import refuse_nan
from kernelgen.sampling.settings import Threshold, add_seeds, filters_of, real

# The tokens, or with `return_valid` the tokens and whether each is a real draw. A checker takes it
# for a tensor, and lets it be unpacked.
Drawn: TypeAlias = Tensor | Any

_draw = Function(DRAW, fallback=fallback.checked_draw).call
_strict_draw = Function(STRICT_DRAW, fallback=fallback.strict_draw).call
_draw_with_valid = Function(DRAW_WITH_VALID, fallback=fallback.draw).call
_filter = Function(FILTER, fallback=fallback.filter_rows).call
_filter_to_fp32 = Function(FILTER_TO_FP32, fallback=fallback.filter_rows).call


def draw(
    name: str,
    values: Tensor,
    indices: Tensor | None = None,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
    temperature: Threshold = None,
    top_k: Threshold = None,
    top_p: Threshold = None,
    min_p: Threshold = None,
    joint: bool = False,
    strict: bool = False,
) -> Drawn:
    """`name` is "logits" or "probs": what the values are, and what errors call them.

    Without `return_valid` a bad setting or index is a fault, and with `strict` so is a bad row.
    """
    call = filters_of(name, values, temperature, top_k, top_p)
    call["min_p"], call["shared_min_p"] = real("min_p", min_p, values, 0.0, 1.0)
    add_seeds(call, values.device, generator, seed, offset)
    call["joint"], call["indices"] = joint, indices
    drawn = (_draw_with_valid if return_valid else _strict_draw if strict else _draw)(**call)
    if check_nan:
        refuse_nan(name, values, FaultCode)
    return drawn


def filter_rows(
    name: str,
    values: Tensor,
    temperature: Threshold = None,
    top_k: Threshold = None,
    top_p: Threshold = None,
    mask: bool = False,
    keep_dtype: bool = False,
) -> Tensor:
    function = _filter if keep_dtype else _filter_to_fp32
    output: Tensor = function(**filters_of(name, values, temperature, top_k, top_p), mask=mask)
    return output.to(values.dtype) if keep_dtype and output.dtype is not values.dtype else output


def is_joint(order: str) -> bool:
    return choice("filter_apply_order", order, ("top_k_first", "joint")) == "joint"
