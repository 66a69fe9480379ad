"""Tries one call of a torch function: its results, its gradients and what it does to its inputs."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.runtime.faults import check_every_record
from kernelgen.testing.comparing import Arguments, BrokenReference, Results, compare
from kernelgen.testing.guarding import Guard
from kernelgen.testing.report import Mistake
from kernelgen.testing.subjects import Case, Options, Subject, Trial, describe


@dataclass(frozen=True)
class Calls:
    """Adds calls of `function` to a subject."""

    subject: Subject
    function: Callable[..., Any]
    options: Options
    # The parameters with a gradient, or None for the tensors that require one.
    differentiable: Collection[str] | None = None
    written: Collection[str] = ()

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def add(self, drawn: Iterable[Arguments]) -> Subject:
        """The user's cases if there are any, and otherwise those that are drawn."""
        adapted = (self.options.applied_to(each, self.parameters) for each in drawn)
        for arguments in map(self._by_name, self.options.cases) if self.options.cases else adapted:
            label = describe(self.subject.name, arguments)
            self.subject.trials.append(Trial(label, partial(self._run, label, arguments)))
        return self.subject

    def _by_name(self, case: Case) -> Arguments:
        if not isinstance(case, Mapping | tuple | list):
            raise TypeError(f"a case is a tuple or a dict of arguments, got {type(case).__name__}")
        bind = inspect.signature(self.function).bind
        bound = bind(**case) if isinstance(case, Mapping) else bind(*case)
        bound.apply_defaults()
        return bound.arguments

    def _run(self, label: str, arguments: Arguments, guard: Guard) -> int:
        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
        varied = [name for name, each in tensors.items() if self._has_gradient(name, each)]
        given = {
            name: guard.copy_of(each, name, name in self.written).requires_grad_(name in varied)
            for name, each in tensors.items()
        }
        found = _named(self._call(self.function, {**arguments, **given}))
        seeds = {name: _seed(each) for name, each in found.items() if each.requires_grad}
        found |= _gradients(found, seeds, {name: given[name] for name in varied})
        check_every_record()
        guard.verify()
        for name, before in tensors.items():
            if name in self.written:
                found[f"{name}, after the call,"] = given[name]
            elif not torch.equal(_bytes(given[name]), _bytes(before)):
                raise Mistake(f"a kernel changed its input {name}")
        reference = partial(self._reference, varied, seeds)
        try:
            compare(found, reference, arguments, self.options.tolerance)
        except BrokenReference:
            if all(each.numel() for each in tensors.values()):
                raise
            self.subject.not_checked.append(
                "results for empty tensors, which the reference refuses"
            )
        for name, result in found.items():
            if result.numel() and result.isnan().all():
                self.subject.all_nan.add(label)
                self.subject.not_checked.append(f"{name} of {label}, which is all NaN")
        return len(varied) if seeds else 0

    def _has_gradient(self, name: str, tensor: Tensor) -> bool:
        if self.differentiable is None:
            return tensor.requires_grad
        return name in self.differentiable and tensor.is_floating_point()

    def _reference(self, varied: list[str], seeds: Results, arguments: Arguments) -> Results:
        inputs = {name: arguments[name].requires_grad_() for name in varied}
        expected = _named(self._call(self.options.reference, arguments))
        for name in (name for name, each in expected.items() if each.requires_grad):
            if name not in seeds:
                self.subject.not_checked.append(f"the gradient of {name}, as it has none")
        written = (name for name in self.written if arguments[name] is not None)
        after = {f"{name}, after the call,": arguments[name] for name in written}
        return expected | _gradients(expected, seeds, inputs) | after

    def _call(self, function: Callable[..., Any], arguments: Arguments) -> object:
        """By name if the function has these names, and otherwise in the operator's order."""
        bound = inspect.BoundArguments(inspect.signature(self.function), dict(arguments))
        with suppress(ValueError):  # a built-in function may have no signature
            known = inspect.signature(function).parameters
            if function is not self.function and known.keys() >= arguments.keys():
                return function(**arguments)
        return function(*bound.args, **bound.kwargs)


def _named(returned: Any) -> Results:
    if not isinstance(returned, tuple | list):
        return {} if returned is None else {"the result": torch.as_tensor(returned)}
    if len(returned) == 1:
        return _named(returned[0])
    listed = enumerate(returned)
    return {f"result {at}": torch.as_tensor(each) for at, each in listed if each is not None}


def _seed(result: Tensor) -> Tensor:
    """A gradient for a result, in numbers that every type holds."""
    return torch.randint(-127, 128, result.shape) / 64


def _gradients(results: Results, seeds: Results, inputs: Results) -> Results:
    if not (seeds and inputs):
        return {}
    used = [name for name in seeds if name in results and results[name].requires_grad]
    used = [name for name in used if results[name].shape == seeds[name].shape]
    found = [torch.zeros_like(each) for each in inputs.values()]
    if used:
        outputs = [results[name] for name in used]
        incoming = [seeds[name].to(results[name]) for name in used]
        found[:] = torch.autograd.grad(
            outputs, [*inputs.values()], incoming, materialize_grads=True
        )
    return {f"the gradient of {name}": each for name, each in zip(inputs, found, strict=True)}


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8)
