"""Takes a seed from a torch generator, for a call that was given none."""

import threading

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
