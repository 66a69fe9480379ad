"""Turns a setting as users write it into a tensor for each row, or a number that all share."""

from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Generator, Tensor

from kernelgen.genscript.operators.sampling.plain import MAX_VOCABULARY
from kernelgen.runtime.conform import check_tensor
from kernelgen.sampling.seeds import fresh_seed

Threshold: TypeAlias = Tensor | float | None

_NUMBERS = (float, int, Real)  # `Real` covers NumPy's numbers, but is slow to ask.
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def filters_of(
    name: str, values: Tensor, temperature: Threshold, top_k: Threshold, top_p: Threshold
) -> dict[str, Any]:
    """The arguments that drawing and filtering have in common."""
    if not (isinstance(values, Tensor) and values.dim() == 2 and values.is_floating_point()):
        check_tensor(values, name, rank=2)
        raise TypeError(f"{name} must hold floating-point numbers, got {values.dtype}")
    call: dict[str, Any] = {"values": values, "logits": name == "logits"}
    call["temperature"], call["shared_temperature"] = real(
        "temperature", temperature, values, 1.0, _LARGEST_FLOAT
    )
    call["top_k"], call["shared_top_k"] = _count("top_k", top_k, values)
    call["top_p"], call["shared_top_p"] = real("top_p", top_p, values, 1.0, 1.0)
    return call


def add_seeds(
    call: dict[str, Any],
    device: torch.device,
    generator: Generator | None,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
) -> None:
    if seed is None:
        if offset is not None:
            raise ValueError("offset needs a seed: without one, the generator keeps the offset")
        seed, offset = fresh_seed(generator, device)
    call["seed"], call["shared_seed"] = _seed("seed", seed)
    call["offset"], call["shared_offset"] = _seed("offset", offset)


def _per_row(setting: Tensor, values: Tensor) -> Tensor:
    return setting if setting.dim() else setting.expand(values.shape[0])


def real(
    name: str, setting: Threshold, values: Tensor, default: float, highest: float | None = None
) -> tuple[Tensor | None, float]:
    """The setting of each row, or else the one that all rows share, from 0 to any `highest`."""
    if setting is None:
        return None, default
    if isinstance(setting, Tensor):
        setting = setting if setting.dtype is torch.float32 else setting.float()
        return _per_row(setting, values), default
    if not isinstance(setting, _NUMBERS):
        raise TypeError(f"{name} must be a number or a tensor, got {setting!r}")
    if highest is not None and not 0 <= setting <= highest:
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
