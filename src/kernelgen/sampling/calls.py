"""Turns the arguments that users write into those of the spec's functions."""

from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Generator, Tensor

from kernelgen.genscript.operators.sampling import (
    DRAW,
    DRAW_WITH_VALID,
    FILTER,
    FILTER_TO_FP32,
    MAX_VOCABULARY,
    STRICT_DRAW,
    FaultCode,
)
from kernelgen.runtime.checks import choice
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.dispatch import monitor_for
from kernelgen.runtime.functions import Function
from kernelgen.sampling import fallback
from kernelgen.sampling.seeds import fresh_seed

# The tokens, or with `return_valid` the tokens and whether each is a real draw.
Drawn: TypeAlias = Any
Threshold: TypeAlias = Tensor | float | None

_NUMBERS = (float, int, Real)  # `Real` covers NumPy's numbers, but is slow to ask.
_LARGEST_FLOAT = torch.finfo(torch.float32).max

_draw = Function(DRAW, fallback=fallback.checked_draw).call
_strict_draw = Function(STRICT_DRAW, fallback=fallback.strict_draw).call
_draw_with_valid = Function(DRAW_WITH_VALID, fallback=fallback.draw).call
_filter = Function(FILTER, fallback=fallback.filter_rows).call
_filter_to_fp32 = Function(FILTER_TO_FP32, fallback=fallback.filter_rows).call


def check() -> None:
    """Wait for the devices, and raise if one of this thread's draws had bad input."""
    monitor_for(FaultCode).check()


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
    call = _rows(name, values, temperature, top_k, top_p)
    call["min_p"], call["shared_min_p"] = _real("min_p", min_p, values, 0.0, 1.0)
    if seed is None:
        if offset is not None:
            raise ValueError("offset needs a seed: without one, the generator keeps the offset")
        seed, offset = fresh_seed(generator, values.device)
    call["seed"], call["shared_seed"] = _seed("seed", seed)
    call["offset"], call["shared_offset"] = _seed("offset", offset)
    call["joint"], call["indices"] = joint, indices
    drawn = (_draw_with_valid if return_valid else _strict_draw if strict else _draw)(**call)
    if check_nan and values.isnan().any():  # This allocates, so it follows the check of limits.
        monitor_for(FaultCode).poll()  # or the next call would raise the kernel's report of it
        raise ValueError(f"{name} contains NaN")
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
    output: Tensor = function(**_rows(name, values, temperature, top_k, top_p), mask=mask)
    return output.to(values.dtype) if keep_dtype and output.dtype is not values.dtype else output


def is_joint(order: str) -> bool:
    return choice("filter_apply_order", order, ("top_k_first", "joint")) == "joint"


def _rows(
    name: str, values: Tensor, temperature: Threshold, top_k: Threshold, top_p: Threshold
) -> dict[str, Any]:
    """The arguments that drawing and filtering have in common."""
    if not (isinstance(values, Tensor) and values.dim() == 2 and values.is_floating_point()):
        check_tensor(values, name, rank=2)
        raise TypeError(f"{name} must hold floating-point numbers, got {values.dtype}")
    call: dict[str, Any] = {"values": values, "logits": name == "logits"}
    call["temperature"], call["shared_temperature"] = _real(
        "temperature", temperature, values, 1.0, _LARGEST_FLOAT
    )
    call["top_k"], call["shared_top_k"] = _count("top_k", top_k, values)
    call["top_p"], call["shared_top_p"] = _real("top_p", top_p, values, 1.0, 1.0)
    return call


def _per_row(setting: Tensor, values: Tensor) -> Tensor:
    return setting if setting.dim() else setting.expand(values.shape[0])


def _real(
    name: str, setting: Threshold, values: Tensor, default: float, highest: float
) -> tuple[Tensor | None, float]:
    """The setting of each row, or else the one that all rows share."""
    if setting is None:
        return None, default
    if isinstance(setting, Tensor):
        setting = setting if setting.dtype is torch.float32 else setting.float()
        return _per_row(setting, values), default
    if not isinstance(setting, _NUMBERS):
        raise TypeError(f"{name} must be a number or a tensor, got {setting!r}")
    if not 0 <= setting <= highest:
        bounds = "from 0 to 1" if highest == 1 else "finite and not negative"
        raise ValueError(f"{name} must be {bounds}, got {setting}")
    return None, float(setting)


def _count(name: str, setting: Threshold, values: Tensor) -> tuple[Tensor | None, int]:
    if setting is None:
        return None, 0
    if isinstance(setting, Tensor):
        return _per_row(setting, values), 0
    count = _integer(name, setting)
    if count < -1:
        raise ValueError(f"{name} must be -1 or more (-1 and 0 keep every token), got {count}")
    return None, min(count, MAX_VOCABULARY)


def _seed(name: str, number: Tensor | int | None) -> tuple[Tensor | None, int]:
    """A seed or an offset as a tensor, or else as the signed number that all draws share."""
    if number is None:
        return None, 0
    if not isinstance(number, Tensor):
        number = _integer(name, number)
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"{name} must fit in 64 bits, got {number}")
        return None, number - 2**64 if number >= 2**63 else number
    if number.dim() != 1 and number.numel() == 1:
        number = number.view(1)
    if number.dtype is not torch.int64:
        if number.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {number.dtype}")
        number = number.view(torch.int64) if number.dtype is torch.uint64 else number.long()
    return number, 0


def _integer(name: str, number: object) -> int:
    if isinstance(number, int):
        return number
    if not isinstance(number, Integral):
        raise TypeError(f"{name} must be an integer or a tensor, got {number!r}")
    return int(number)
