"""Sends an eager call of a signature to the kernel that its arguments choose."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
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

# These are a call's arguments in the order of its signature, as torch passes them to an operator.
Values = Sequence[Any]

_monitors: dict[type[FaultCodes], FaultMonitor] = {}
# These are the operators that have said that they fall back, for each type of device.
_warned: KernelCache[str, set[str]] = KernelCache(lambda device_type: set())
_USERS_FRAME = 7  # It is counted from `_warn_once`, through a public function and one helper.


def monitor_for(codes: type[FaultCodes]) -> FaultMonitor:
    """Functions with the same codes share one, so a fault in any blocks the updates of all."""
    return _monitors.setdefault(codes, FaultMonitor(codes))


class Dispatcher:
    """`fallback` stands in where the backend's toolchain is unsupported.

    It takes the entry's arguments by name, results and any `fault` included.
    """

    def __init__(self, signature: Signature, fallback: Callable[..., None] | None = None) -> None:
        self.signature, self._fallback = signature, fallback
        self.in_order = getter(signature.parameters)
        self._faults = monitor_for(signature.faults or FaultCodes)
        self._key_of = _key_function(signature)
        self._kernels: KernelCache[Hashable, Kernel] = KernelCache()

    def by_name(self, values: Values) -> dict[str, Any]:
        return dict(zip(self.signature.parameters, values, strict=True))

    def call(self, **arguments: Any) -> Any:
        """Takes every parameter of the signature, and gives what `run` does."""
        return self.run(self.in_order(arguments))

    def run(self, values: Values) -> Any:
        """The signature's one result, or a tuple of them with None for those not asked for."""
        try:
            return (self._kernels.get(self._key_of(values)) or self._bind(values))(*values)
        except (AttributeError, IndexError, TypeError, ValueError):
            try:  # The quick path takes it for granted that tensors are tensors, of the right rank.
                check_ranks(self.signature, self.by_name(values))
            except (TypeError, ValueError) as cause:
                raise cause from None
            raise

    def fake(self, arguments: Arguments) -> list[Tensor]:
        """Results of the right shapes. The real call checks the limits, so they add no guards."""
        call = self.signature.call_of(choose_variant(self.signature, arguments))
        return [each for each in Shapes(call, arguments).new_results().values() if each is not None]

    def _bind(self, values: Values) -> Kernel:
        arguments = self.by_name(values)
        variant = choose_variant(self.signature, arguments)
        shapes = Shapes(self.signature.call_of(variant), arguments)
        shapes.checked_inputs()  # A mistake should not have to wait for a compiler.
        key, device = self._key_of(values), shapes.device
        with self._kernels.lock:
            if key not in self._kernels:
                try:
                    binding = load(runnable(variant, device), device)
                    bind = getattr(binding, f"bind_{self.signature.name}")
                    self._kernels[key] = bind(device, self._faults)
                except UnsupportedToolchain as error:
                    if self._fallback is None:
                        raise
                    _warn_once(variant.operator, device, error)
                    self._kernels[key] = partial(self._fall_back, shapes.call)
            return self._kernels[key]

    def _fall_back(self, call: Call, *values: object) -> object:
        assert self._fallback is not None
        shapes = Shapes(call, self.by_name(values))
        inputs, results = shapes.checked_inputs(), shapes.new_results()
        if call.has_fault:
            record = self._faults.record(shapes.device)
            record.begin_call()
            inputs["fault"] = record.tensor
        with torch.no_grad():
            self._fallback(**inputs, **results)
        if call.has_fault:
            record.poll()
        first, *others = results.values()
        return (first, *others) if others else first


def getter(names: Sequence[str]) -> Callable[[Arguments], Values]:
    """Like `itemgetter`, but it gives a tuple for one name too."""
    return itemgetter(*names) if len(names) > 1 else lambda arguments: (arguments[names[0]],)


def _key_function(signature: Signature) -> Callable[[Values], Hashable]:
    """Reads the device and the variant's choices. It is compiled, since a loop would be slower."""
    value = {name: f"values[{at}]" for at, name in enumerate(signature.parameters)}
    parts = [f"{value[signature.example.inputs[0].name]}.device"]
    for choice in signature.choices.values():
        if isinstance(choice, TypeOf):
            parts.append(f"{value[choice.tensor]}.dtype")
        elif isinstance(choice, SizeOf):
            parts.append(f"{value[choice.tensor]}.shape[{choice.axis}]")
        else:
            parts.append(value[choice.name])
    function: Callable[[Values], Hashable] = eval(f"lambda values: ({', '.join(parts)},)")
    return function


def _warn_once(operator: str, device: torch.device, error: Exception) -> None:
    if operator not in _warned[device.type]:
        message = f"kernelgen.{operator} uses plain torch, which is slower: {error}"
        warnings.warn(message, stacklevel=_USERS_FRAME)
        _warned[device.type].add(operator)
