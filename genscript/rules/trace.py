"""Calls an optimizer's methods on traced values."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from operator import methodcaller
from typing import Any

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import (
    GRADIENT,
    WEIGHT,
    Kind,
    Rank,
    Value,
    broadcast,
    convert,
    lift,
)
from kernelgen.genscript.rules.model import Optimizer, Setting, State
from kernelgen.genscript.rules.watching import Vocabulary, watch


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
    vocabulary: Vocabulary


def trace(optimizer: Optimizer, method: str) -> Trace:
    role = ROLES[method]
    states = {state.name: state for state in optimizer.states}
    unused = {each.name: each for each in optimizer.declared_states if each.name not in states}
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
    vocabulary = Vocabulary()

    class Symbolic(optimizer.rule):  # type: ignore[name-defined,misc]
        def __getattr__(self, name: str) -> Any:
            if name in states:
                raise SpecError(f"{method} cannot use the state {name!r}")
            if name in unused:
                raise SpecError(_undeclared(name, unused))
            if hasattr(optimizer.rule, name):  # a property failed: show how
                return object.__getattribute__(self, name)
            raise SpecError(_undeclared(name, unused))

        def __setattr__(self, name: str, value: object) -> None:
            if name in table_states:
                if method != "sweep":
                    raise SpecError(f"{name!r} is per table, so only sweep can assign it")
                largest[table_states[name]], fields[name] = _fit_table(value, name), value
                return
            if name not in states:
                fixed = f"{name!r} is a hyper-parameter; only states can be assigned"
                raise SpecError(fixed if name in fields else _undeclared(name, unused))
            if not role.assigns:
                raise SpecError(f"{method} cannot assign a state")
            fields[name] = assigned[states[name]] = _fit(lift(value), states[name])
            vocabulary.variables.setdefault(fields[name], name)

    for name in unused:  # or reading one would find its declaration on the class
        setattr(Symbolic, name, property(methodcaller("__getattr__", name)))
    instance = object.__new__(Symbolic)
    object.__setattr__(instance, "__dict__", fields)

    def run() -> Value:
        result = getattr(instance, method)(*role.inputs)
        if not isinstance(result, Value | Real):
            raise SpecError(f"{method} must return a value, got {type(result).__name__}")
        return convert(lift(result), Kind.FLOAT)

    code = getattr(optimizer.rule, method).__code__
    result = watch(run, code, f"{optimizer.name}.{method}", vocabulary)
    return Trace(result, assigned, largest, vocabulary)


def _undeclared(name: str, unused: Mapping[str, State]) -> str:
    if name in unused:
        return f"the state {name!r} exists only with {unused[name].only_with}; test that first"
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
    return broadcast(convert(value, state.kind), state.rank)  # so spec.mean sees the state's rank
