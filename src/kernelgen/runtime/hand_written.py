"""Makes a hand-written operator's declaration into a torch function, linked to its backward."""

import functools
import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import Tensor

from kernelgen.genscript.hand_written import HandWritten
from kernelgen.runtime.dispatch import monitor_for
from kernelgen.runtime.functions import Function

_registered: dict[str, HandWritten] = {}


def hand_written_function(declared: HandWritten) -> Callable[..., Any]:
    """One that is defined again, as in a notebook, gets new torch operators and new kernels."""
    if declared.signatures[0].name in _registered:
        declared = replace(declared, suffix=f"_{len(_registered)}")
    _registered[declared.signatures[0].name] = declared
    forward, name = _Linked(declared).forward, declared.name
    parameters = forward.signature.parameters
    absent = {each.name: None for each in declared.forward.inputs if each.optional}

    def call(*values: Any, **named: Any) -> Any:
        arguments = {**dict(zip(parameters, values, strict=False)), **named}
        is_repeated = len(arguments) != len(values) + len(named)
        arguments = {**absent, **arguments}
        if is_repeated or set(arguments) != set(parameters):
            got = ", ".join([f"{len(values)} by position", *named])
            raise TypeError(f"{name} takes {', '.join(parameters)}; got {got}")
        return forward.call(**arguments)

    functools.update_wrapper(call, declared.function, ("__module__", "__name__", "__qualname__"))
    call.__doc__ = declared.function.__doc__
    del vars(call)["__wrapped__"]  # its parameters are the choices, and not a call's
    vars(call).update(__hand_written__=declared, __signature__=_signature(parameters, absent))
    return call


def _signature(names: Sequence[str], absent: Container[str]) -> inspect.Signature:
    """Python shows a default only where all the later parameters have one."""
    kind, omissible = inspect.Parameter, set(takewhile(absent.__contains__, reversed(names)))
    defaults = {name: None if name in omissible else kind.empty for name in names}
    listed = [kind(name, kind.POSITIONAL_OR_KEYWORD, default=x) for name, x in defaults.items()]
    return inspect.Signature(listed)


def check() -> None:
    """Wait for the devices, and raise if one of this thread's calls reported a fault."""
    for declared in list(_registered.values()):
        if declared.faults:
            monitor_for(declared.faults).check()


class _Linked:
    """A backward finds its arguments by their names: the forward's, and `d_<result>`."""

    def __init__(self, declared: HandWritten) -> None:
        self._declared = declared
        forward, *backward = declared.signatures
        outputs = declared.forward.outputs
        self._backward = Function(backward[0]) if backward else None
        if backward:
            taken = backward[0].parameters
            saved = [each.name for each in outputs if each.name in taken]
            constant = [each.name for each in outputs if f"d_{each.name}" not in taken]
        else:
            saved, constant = [], [each.name for each in outputs if not each.dtypes[0].is_float]
        # A gradient that cannot be given must raise, and not be lost.
        has_gradient = len(constant) < len(outputs) and not declared.forward.written
        gradients = self._gradients if has_gradient else None
        self.forward = Function(forward, gradients, saved=saved, constant=constant)

    def _gradients(self, wanted: set[str], **given: Any) -> dict[str, Tensor | None]:
        results = self._backward.signature.results if self._backward else ()
        names = [result.name.removeprefix("d_") for result in results]
        if missing := wanted.difference(names):
            raise RuntimeError(
                f"{self._declared.name} has no backward for {min(missing)}: detach that tensor, or "
                f"declare an entry that gives d_{min(missing)}"
            )
        assert self._backward is not None
        parameters = self._backward.signature.parameters
        for index, output in enumerate(self._declared.forward.outputs):
            if (name := f"d_{output.name}") in parameters and given[name] is None:
                given[name] = self.forward.fake(given)[index].zero_()  # the loss does not use it
        found = self._backward.call(**{name: given[name] for name in parameters})
        return dict(zip(names, found if len(names) > 1 else [found], strict=True))
