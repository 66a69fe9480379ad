"""Sends an eager call of a signature to the kernel that its arguments choose."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.signatures import Call, Signature, SizeOf, TypeOf
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.kernel_cache import KernelCache
from kernelgen.runtime.loader import Kernel, load, runnable
from kernelgen.runtime.shapes import Arguments, Shapes, check_ranks, choose_variant

_monitors: dict[type[FaultCodes], FaultMonitor] = {}
# These are the operators that have said that they fall back, for each type of device.
_warned: KernelCache[str, set[str]] = KernelCache(lambda device_type: set())
_USERS_FRAME = 7  # counted from `_warn_once`, through a public function and one helper


def monitor_for(codes: type[FaultCodes]) -> FaultMonitor:
    """Functions with the same codes share one, so a fault in any blocks the updates of all."""
    return _monitors.setdefault(codes, FaultMonitor(codes))


class Dispatcher:
    """`fallback` stands in where the backend's toolchain is unsupported.

    It takes the entry's arguments by name, results included, and has no faults to report.
    """

    def __init__(self, signature: Signature, fallback: Callable[..., None] | None = None) -> None:
        self.signature, self._fallback = signature, fallback
        self._faults = monitor_for(signature.faults or FaultCodes)
        self._key_of = _key_function(signature)
        self._kernels: KernelCache[Hashable, Kernel] = KernelCache()

    def run(self, arguments: Arguments) -> Any:
        """The signature's one result, or a tuple of them with None for those not asked for."""
        try:
            kernel = self._kernels.get(self._key_of(arguments)) or self._bind(arguments)
            return kernel(**arguments)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            failure = error
        # The quick path takes it for granted that tensors are tensors, of the right rank.
        try:
            check_ranks(self.signature, arguments)
            raise failure
        finally:
            del failure  # Its traceback holds this frame, and so the arguments.

    def fake(self, arguments: Arguments) -> list[Tensor]:
        """Results of the right shapes. The real call checks the rest, so tracing adds no guards."""
        call = self.signature.call_of(choose_variant(self.signature, arguments))
        return [each for each in Shapes(call, arguments).new_results().values() if each is not None]

    def _bind(self, arguments: Arguments) -> Kernel:
        variant = choose_variant(self.signature, arguments)
        shapes = Shapes(self.signature.call_of(variant), arguments)
        # A mistake should not have to wait for a compiler.
        shapes.check_limits()
        shapes.conformed()
        device = shapes.device
        with self._kernels.lock:
            if (key := self._key_of(arguments)) not in self._kernels:
                try:
                    binding = load(runnable(variant, device), device)
                    bind = getattr(binding, f"bind_{self.signature.name}")
                    self._kernels[key] = bind(device, self._faults)
                except UnsupportedToolchain as error:
                    if self._fallback is None:
                        raise
                    _warn_once(variant.operator, device, error)
                    self._kernels[key] = partial(_fall_back, self._fallback, shapes.call)
            return self._kernels[key]


def _key_function(signature: Signature) -> Callable[[Arguments], Hashable]:
    """Reads the device and the variant's choices. It is compiled, since a loop would be slower."""
    parts = [f"arguments[{signature.example.inputs[0].name!r}].device"]
    for choice in signature.choices.values():
        if isinstance(choice, TypeOf):
            parts.append(f"arguments[{choice.tensor!r}].dtype")
        elif isinstance(choice, SizeOf):
            parts.append(f"arguments[{choice.tensor!r}].shape[{choice.axis}]")
        else:
            parts.append(f"arguments[{choice.name!r}]")
    function: Callable[[Arguments], Hashable] = eval(f"lambda arguments: ({', '.join(parts)},)")
    return function


def _warn_once(operator: str, device: torch.device, error: Exception) -> None:
    if operator not in _warned[device.type]:
        _warned[device.type].add(operator)
        message = f"kernelgen.{operator} uses plain torch, which is slower: {error}"
        warnings.warn(message, stacklevel=_USERS_FRAME)


@torch.no_grad()
def _fall_back(fallback: Callable[..., None], call: Call, /, **arguments: object) -> object:
    shapes = Shapes(call, arguments)
    shapes.check_limits()
    inputs, results = shapes.conformed(), shapes.new_results()
    fallback(**inputs, **results)
    first, *others = results.values()
    return (first, *others) if others else first
