"""Calls an optimizer's methods on traced values, and reports mistakes at the user's line."""

import sys
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from kernelgen.genscript import expressions, spec
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.expressions import Kind, Rank, Value, convert, lift
from kernelgen.genscript.optimizer import Optimizer, State

_LANGUAGE_FILES = (__file__, expressions.__file__, spec.__file__)


@dataclass(frozen=True, eq=False)
class Trace:
    """What one method computes."""

    result: Value
    assigned: dict[State, Value]
    names: dict[Value, str]  # the user's own, for readable output


def trace(optimizer: Optimizer, method: str, *inputs: Value, uses_states: bool = True) -> Trace:
    states = {state.name: state for state in optimizer.states}
    fields: dict[str, Any] = {switch.name: switch.value for switch in optimizer.switches}
    for setting in optimizer.settings:
        fields[setting.name] = Value("setting", Rank.UNIFORM, setting.kind, payload=setting.name)
    for state in optimizer.states if uses_states else ():
        fields[state.name] = Value("state", state.rank, state.kind, payload=state.name)
    assigned: dict[State, Value] = {}
    names: dict[Value, str] = {}

    class Traced(optimizer.rule):  # type: ignore[name-defined,misc]
        def __getattr__(self, name: str) -> Any:
            if name in states:
                raise SpecError(f"{method} cannot use the state {name!r}")
            raise SpecError(_undeclared(name))

        def __setattr__(self, name: str, value: object) -> None:
            if name not in states:
                fixed = f"{name!r} is a hyper-parameter; only states can be assigned"
                raise SpecError(fixed if name in fields else _undeclared(name))
            getattr(self, name)
            fields[name] = assigned[states[name]] = _fit(lift(value), states[name])
            names.setdefault(fields[name], name)

    def collect_names(frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame.f_code.co_filename not in _LANGUAGE_FILES:
            for name, value in frame.f_locals.items():
                if isinstance(value, Value):
                    names.setdefault(value, name)

    instance = object.__new__(Traced)
    object.__setattr__(instance, "__dict__", fields)
    code = getattr(optimizer.rule, method).__code__
    profiler = sys.getprofile()
    sys.setprofile(collect_names)
    try:
        result = getattr(instance, method)(*inputs)
        if not isinstance(result, Value | int | float):
            raise SpecError(f"{method} must return a value, got {type(result).__name__}")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f"{frame.filename}:{frame.lineno}"
            for frame in frames
            if frame.filename not in _LANGUAGE_FILES
        ]
        place = lines[-1] if lines else f"{code.co_filename}:{code.co_firstlineno}"
        raise SpecError(f"{place}: in {optimizer.name}.{method}: {error}") from None
    finally:
        sys.setprofile(profiler)
    return Trace(convert(lift(result), Kind.FLOAT), assigned, names)


def _undeclared(name: str) -> str:
    return f"{name!r} is not declared. For a state, add `{name}: spec.PerRow` or `spec.PerElement`"


def _fit(value: Value, state: State) -> Value:
    if value.rank > state.rank:
        raise SpecError(
            f"{state.name!r} holds one number per row, but this value has one per element. "
            "Reduce it with spec.mean, spec.sum or spec.norm, or declare it spec.PerElement"
        )
    if state.kind is Kind.INT and value.kind is Kind.FLOAT:
        raise SpecError(f"{state.name!r} is an integer state, but this value is a float")
    if value.rank < state.rank:  # so that spec.mean and the like see the state's rank
        return Value("broadcast", state.rank, state.kind, (convert(value, state.kind),))
    return convert(value, state.kind)
