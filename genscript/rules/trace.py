"""Calls an optimizer's methods on traced values, and reports mistakes at the user's line."""

import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from types import FrameType
from typing import Any

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules import expressions
from kernelgen.genscript.rules.expressions import GRADIENT, WEIGHT, Kind, Rank, Value, convert, lift
from kernelgen.genscript.rules.model import Optimizer, Setting, State

# The modules whose frames are not the user's.
_LANGUAGE = (__name__, expressions.__name__, "kernelgen.genscript.spec")


@dataclass(frozen=True, eq=False)
class Role:
    """What a method of a spec is given, and may do."""

    inputs: tuple[Value, ...]
    reads: Rank  # states up to this rank
    assigns: bool = False


ROLES = {
    "update": Role((WEIGHT, GRADIENT), Rank.ELEMENT, assigns=True),
    "gradient": Role((GRADIENT,), Rank.UNIFORM),
    "read_scale": Role((), Rank.ROW),
    "sweep": Role((WEIGHT,), Rank.ELEMENT, assigns=True),
    "sweep_due": Role((), Rank.UNIFORM),
}


@dataclass(frozen=True, eq=False)
class Trace:
    """What one method computes."""

    result: Value
    assigned: dict[State, Value]
    largest: dict[Setting, Value]  # each per-table state becomes the maximum of this over the rows
    names: dict[Value, str]  # the user's own, for readable output
    results: dict[Value, str]  # what helpers returned, by their names


def trace(optimizer: Optimizer, method: str) -> Trace:
    if sys.getprofile() is None:
        return _trace(optimizer, method)
    # Names are collected by a profile hook. That would displace this thread's profiler, and one
    # written in C, as cProfile is, cannot be put back.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_trace, optimizer, method).result()


def _trace(optimizer: Optimizer, method: str) -> Trace:
    role = ROLES[method]
    states = {state.name: state for state in optimizer.states}
    table_states = {each.name: each for each in optimizer.settings if each.is_state}
    fields: dict[str, Any] = {switch.name: switch.value for switch in optimizer.switches}
    for setting in optimizer.settings:
        number = Value("setting", Rank.UNIFORM, setting.kind, payload=setting.name)
        fields[setting.name] = number if setting.is_on else None
    for state in optimizer.states:
        if state.rank <= role.reads:
            fields[state.name] = Value("state", state.rank, state.kind, payload=state.name)
    assigned: dict[State, Value] = {}
    largest: dict[Setting, Value] = {}
    names: dict[Value, str] = {}
    results: dict[Value, str] = {}

    class Symbolic(optimizer.rule):  # type: ignore[name-defined,misc]
        def __getattr__(self, name: str) -> Any:
            if name in states:
                raise SpecError(f"{method} cannot use the state {name!r}")
            if hasattr(optimizer.rule, name):  # a property failed: show how
                return object.__getattribute__(self, name)
            raise SpecError(_undeclared(name))

        def __setattr__(self, name: str, value: object) -> None:
            if name in table_states:
                if method != "sweep":
                    raise SpecError(f"{name!r} is per table, so only sweep can assign it")
                largest[table_states[name]], fields[name] = _fit_table(value, name), value
                return
            if name not in states:
                fixed = f"{name!r} is a hyper-parameter; only states can be assigned"
                raise SpecError(fixed if name in fields else _undeclared(name))
            if not role.assigns:
                raise SpecError(f"{method} cannot assign a state")
            fields[name] = assigned[states[name]] = _fit(lift(value), states[name])
            names.setdefault(fields[name], name)

    def collect_names(frame: FrameType, event: str, returned: object) -> None:
        if event == "return" and _is_users(frame):
            for name, value in frame.f_locals.items():
                if isinstance(value, Value):
                    names.setdefault(value, name)
            if isinstance(returned, Value) and frame.f_code.co_name.isidentifier():
                results.setdefault(returned, _name_of_result(frame))

    instance = object.__new__(Symbolic)
    object.__setattr__(instance, "__dict__", fields)
    code = getattr(optimizer.rule, method).__code__
    sys.setprofile(collect_names)
    try:
        result = getattr(instance, method)(*role.inputs)
        if not isinstance(result, Value | Real):
            raise SpecError(f"{method} must return a value, got {type(result).__name__}")
        result = convert(lift(result), Kind.FLOAT)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _is_users(frame)]
        place = lines[-1] if lines else f"{code.co_filename}:{code.co_firstlineno}"
        problem = str(error)
        if isinstance(error, AttributeError) and isinstance(error.obj, Value):
            problem = f"a traced value has no {error.name!r}. {expressions.USE_SPEC}"
        raise SpecError(f"{place}: in {optimizer.name}.{method}: {problem}") from None
    finally:
        sys.setprofile(None)
    return Trace(result, assigned, largest, names, results)


def _name_of_result(frame: FrameType) -> str:
    """`self.correction(self.beta1)` gives `beta1_correction`."""
    code = frame.f_code
    arguments = (frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
    settings = [str(a.payload) for a in arguments if isinstance(a, Value) and a.op == "setting"]
    return "_".join([*settings[:1], code.co_name.lstrip("_")])


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") not in _LANGUAGE


def _undeclared(name: str) -> str:
    return (
        f"{name!r} is not declared. Add `{name}: spec.PerRow` or `spec.PerElement` to the class "
        f"for a state, or `{name}: float` for a number"
    )


def _fit_table(value: object, name: str) -> Value:
    if isinstance(value, Value) and value.op == "largest":
        return value.operands[0]
    if lift(value).rank is not Rank.UNIFORM:
        raise SpecError(f"{name!r} holds one number per table. Reduce this value with spec.largest")
    return convert(lift(value), Kind.FLOAT)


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
