"""The short way from a row operator's caller to its kernel.

A small call's time is all the host's. So an eager call looks up one rendered function by its device
and types (`templates/python/rowwise/binding.j2`). That function declines whatever is unusual.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from kernelgen.genscript.rules.row_spec import RowSpec
from kernelgen.runtime.kernel_cache import KernelCache
from kernelgen.runtime.shapes import Arguments
from kernelgen.torch_compat.tracing import is_tracing, only_inlined

# Every other name in it starts and ends with an underscore, unlike a parameter's.
_SOURCE = """
def define(_bound_, _bind_, _run_, _is_tracing_, _isinstance_, _Tensor_, _mistakes_):
    def call{parameters}:
        if not _is_tracing_() and _isinstance_({first}, _Tensor_):
            try:
                _key_ = {key}
                _eager_ = _bound_.get(_key_)
            except _mistakes_:
                return _run_({by_name})
            _found_ = (_eager_ or _bind_(_key_, {by_name}))({inputs})
            if _found_ is not None:
                return _found_
        return _run_({by_name})

    return call
"""


class EagerCall(NamedTuple):
    function: Callable[..., Any]  # gives None for a call that it declines
    inputs: Sequence[str]  # the spec's names for its parameters


def entry_point(
    spec: RowSpec,
    run: Callable[[Arguments], Any],
    bind_eager: Callable[[Arguments], EagerCall | None],
) -> Callable[..., Any]:
    """A function with the spec's parameters. `run` takes any call, and names every mistake.

    Python then binds the arguments itself, and Dynamo counts each spec's compilations apart.
    """
    bound: KernelCache[Hashable, Callable[..., Any]] = KernelCache()

    def bind(key: Hashable, arguments: Arguments) -> Callable[..., Any]:
        bound[key] = _of_every_input(bind_eager(arguments), list(spec.inputs))
        return bound[key]

    parameters, empty = inspect.signature(spec.function).parameters, inspect.Parameter.empty
    bare = [each.replace(annotation=empty, default=empty) for each in parameters.values()]
    source = _SOURCE.format(
        parameters=inspect.Signature(bare),
        first=next(iter(spec.inputs)),
        key=_key_of(spec),
        inputs=", ".join(spec.inputs),
        by_name="{" + ", ".join(f"{name!r}: {name}" for name in parameters) + "}",
    )
    defined: dict[str, Any] = {}
    exec(source, globals(), defined)
    mistakes = AttributeError, TypeError
    call = defined["define"](bound, bind, run, is_tracing, isinstance, Tensor, mistakes)
    optional = [each for each in parameters.values() if each.default is not empty]
    call.__defaults__ = tuple(each.default for each in optional if each.kind != each.KEYWORD_ONLY)
    call.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    return functools.update_wrapper(call, spec.function)


def _key_of(spec: RowSpec) -> str:
    """All that chooses a library. A switch's type is there because 1 equals True."""
    parts = [f"{next(iter(spec.inputs))}.device"]
    for name, each in spec.inputs.items():
        if each.role.is_tensor:
            parts.append(f"{name} is None or {name}.dtype")
        elif name in spec.optional:
            parts.append(f"{name} is None")
    parts += [f"{name}, {name}.__class__" for name in spec.switches]
    return ", ".join(parts)


def _of_every_input(eager: EagerCall | None, names: list[str]) -> Callable[..., Any]:
    """A form's own function does not take the inputs that are absent."""
    if eager is None:
        return lambda *values: None
    function, positions = only_inlined(eager.function), [names.index(n) for n in eager.inputs]
    if len(positions) == len(names):
        return function
    return lambda *values: function(*[values[at] for at in positions])


def row_pitch(tensor: Tensor) -> int | None:
    """The distance from one row to the next, if all are contiguous and evenly spaced."""
    *outer, inner = tensor.stride()
    axes = [(size, step) for size, step in zip(tensor.shape, outer, strict=False) if size > 1]
    for (_, step), (size, next_step) in pairwise(axes):
        if step != size * next_step:
            return None
    return axes[-1][1] if axes and inner == 1 else None
