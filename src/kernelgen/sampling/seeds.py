"""Where a call's randomness comes from: the caller's seeds, or else a torch generator."""

from numbers import Integral

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

# The kernel's `seed`, `shared_seed`, `offset` and `shared_offset`.
Seeds = tuple[Tensor | None, int, Tensor | None, int]

_PHILOX_STEP = 4  # a GPU generator's offset must stay a multiple of this


def seeds_for(
    seed: Tensor | int | None,
    offset: Tensor | int | None,
    generator: Generator | None,
    draws: int,
    device: torch.device,
) -> Seeds:
    if seed is not None:
        return *_given("seed", seed, draws), *_given(
            "offset", 0 if offset is None else offset, draws
        )
    if offset is not None:
        raise ValueError("offset needs a seed: without one, the generator keeps the offset")
    if generator is not None:
        if not isinstance(generator, Generator):
            raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
        if generator.device.type != device.type:
            raise ValueError(f"generator must be on {device}, got one on {generator.device}")
    if (
        not is_compiling()
        and device.type == "cuda"
        and not torch.cuda.is_current_stream_capturing()
    ):
        # Moving the generator along on the host saves a launch.
        generator = generator or torch.cuda.default_generators[device.index]
        position = generator.get_offset()
        generator.set_offset(position + _PHILOX_STEP)
        return None, _signed(generator.initial_seed()), None, _signed(position)
    # Compiled programs and replayed graphs know how to keep torch's own random numbers fresh.
    source = {} if generator is None else {"generator": generator}
    return torch.randint(2**63 - 1, (1,), device=device, **source), 0, None, 0  # type: ignore[call-overload]


def as_integer(name: str, number: object) -> int:
    if isinstance(number, int):
        return number
    if not isinstance(number, Integral):
        raise TypeError(f"{name} must be an integer or a tensor, got {number!r}")
    return int(number)


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def _given(name: str, number: Tensor | int, draws: int) -> tuple[Tensor | None, int]:
    if not isinstance(number, Tensor):
        number = as_integer(name, number)
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"{name} must fit in 64 bits, got {number}")
        return None, _signed(number)
    if number.shape != (draws,):
        if number.numel() != 1:
            raise ValueError(
                f"{name} must hold one number, or one for each of the {draws} draws, "
                f"got shape {list(number.shape)}"
            )
        number = number.view(1)
    if number.dtype is not torch.int64:
        if number.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {number.dtype}")
        number = number.view(torch.int64) if number.dtype is torch.uint64 else number.long()
    return number.contiguous(), 0
