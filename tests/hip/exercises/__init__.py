"""Short workouts of each operator's GPU kernels, which the hostile tests of tests/hip repeat.

An operator registers by adding `<operator>.py` here, with a function `exercise(device)` that calls
its kernels and asserts on the results, normally by calling a few of the operator's own tests. It is
run at both wave widths, in every thread order, under AddressSanitizer, and once for each barrier
with that barrier deleted, when it must fail. So it has to reach every `__syncthreads()` and
`group_sync()` of the operator's templates, with inputs that make each matter: several waves of
work, and a second turn of any loop that reuses shared memory. Keep it to about a second, and to few
variants, because each is compiled six times.

`python -m tests.hip.mutation OPERATOR` shows what noticed the loss of each barrier.
"""

import pkgutil
from importlib import import_module

import torch

from tests.hip.emulation import emulated

EXERCISED = sorted(module.name for module in pkgutil.iter_modules(__path__))


def run_exercise(operator, lanes, order, seed=0):
    torch.manual_seed(0)
    with emulated(lanes, order, seed) as device:
        import_module(f"{__name__}.{operator}").exercise(device)
