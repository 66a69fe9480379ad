"""Where a call's randomness comes from: the caller's seeds, or else a torch generator."""

import threading
from numbers import Integral

import torch
from torch import Generator, Tensor

from kernelgen.runtime.devices import is_capturing
from kernelgen.torch_compat.tracing import is_tracing

_PHILOX_STEP = 4  # A GPU generator's offset must stay a multiple of this.
_advancing = threading.Lock()  # Two threads that read the same offset would draw alike.


def fresh_seed(
    generator: Generator | None, device: torch.device
) -> tuple[Tensor | int, int | None]:
    """A seed and an offset from `generator`, or from the device's own."""
    if generator is not None:
        if not isinstance(generator, Generator):
            raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
        if generator.device.type != device.type:
            raise ValueError(f"generator must be on {device}, got one on {generator.device}")
    if device.type == "cuda" and not is_tracing() and not is_capturing(device):
        # Moving the generator along on the host saves a launch.
        generator = generator or torch.cuda.default_generators[device.index]
        with _advancing:
            offset = generator.get_offset()
            generator.set_offset(offset + _PHILOX_STEP)
        return generator.initial_seed(), offset
    # Traced programs and replayed graphs know how to keep torch's own random numbers fresh.
    if generator is None:
        return torch.randint(2**63 - 1, (1,), device=device), None
    return torch.randint(2**63 - 1, (1,), device=device, generator=generator), None


def given_seed(name: str, number: Tensor | int | None) -> tuple[Tensor | None, int]:
    """A seed or an offset as a tensor, or else as the signed number that all draws share."""
    if number is None:
        return None, 0
    if not isinstance(number, Tensor):
        number = as_integer(name, number)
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


def as_integer(name: str, number: object) -> int:
    if isinstance(number, int):
        return number
    if not isinstance(number, Integral):
        raise TypeError(f"{name} must be an integer or a tensor, got {number!r}")
    return int(number)
