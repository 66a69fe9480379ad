"""An optimizer's class, parsed once into frozen records."""

import inspect
import math
import re
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from numbers import Real
from typing import Annotated, Any

from kernelgen.genscript.dtypes import FLOATS, INT64, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import Kind, Rank, Value

# The keyword arguments of every fused optimizer, which a spec's fields would hide.
RESERVED_NAMES = (
    *("bags", "in_backward", "stochastic_rounding", "seed", "state_dtypes", "per_table"),
    *("max_batches", "params", "tables", "initial_states"),
)
_METHODS = ("update", "gradient", "read_scale", "sweep", "sweep_due")


# The annotations that declare a state with one number for each weight, row or table.
PerElement = Annotated[Value, Rank.ELEMENT]
PerRow = Annotated[Value | Any, Rank.ROW]  # a row operator's caller passes a tensor
PerTable = Annotated[Value, Rank.UNIFORM]


@dataclass(frozen=True)
class StateOptions:
    """They are parsed with the class, so that a mistake has its file and line."""

    dtype: object = None
    start: object = 0
    only_with: str | None = None


@dataclass(frozen=True)
class Limited:
    """The default of a number, with the range that users may choose from."""

    default: float | None
    least: float = -math.inf
    below: float | None = None


@dataclass(frozen=True)
class State:
    name: str
    rank: Rank
    declared_dtype: DType | None = None
    start: float = field(default=0, compare=False)  # the host fills it in, so no kernel has it
    only_with: str | None = field(default=None, compare=False)  # a bool or an optional number

    def starting_at(self, start: object) -> "State":
        if not isinstance(start, Real) or (self.kind is Kind.INT and float(start) % 1 != 0):
            number = "an integer" if self.kind is Kind.INT else "a number"
            raise SpecError(f"state {self.name!r} must start from {number}, got {start!r}")
        return replace(self, start=int(float(start)) if self.kind is Kind.INT else float(start))

    def dtype(self, weights: DType) -> DType:
        """The one answer that allocation, argument checks and every kernel read."""
        return self.declared_dtype or weights.accumulator

    @property
    def kind(self) -> Kind:
        return Kind.INT if self.declared_dtype is INT64 else Kind.FLOAT

    @property
    def is_per_row(self) -> bool:
        return self.rank is Rank.ROW


@dataclass(frozen=True)
class Setting:
    """A number that kernels read for each table at run time. Its value is no part of the kernel.

    An optional one may be None instead, which chooses a variant that does without it.
    """

    name: str
    kind: Kind
    default: float | None = field(default=None, compare=False)
    least: float = field(default=-math.inf, compare=False)
    below: float | None = field(default=None, compare=False)
    is_optional: bool = False
    is_on: bool = True
    is_state: bool = False  # declared `PerTable`: sweeps write it, where users write the others

    def set_to(self, value: object) -> "Setting":
        return replace(self, is_on=value is not None) if self.is_optional else self


@dataclass(frozen=True)
class Switch:
    """A bool or enum field. Its value chooses what is traced, and so the variant."""

    name: str
    value: bool | Enum

    def set_to(self, value: object) -> "Switch":
        if isinstance(self.value, bool):
            if not isinstance(value, bool):
                raise SpecError(f"{self.name} must be True or False, got {value!r}")
            return replace(self, value=value)
        members = type(self.value)
        if isinstance(value, members):
            return replace(self, value=value)
        if isinstance(value, str) and value in members.__members__:
            return replace(self, value=members[value])
        for member in members:
            if str(value).strip().lower() == member.name.lower():
                return replace(self, value=member)
        names = ", ".join(member.name.lower() for member in members)
        raise SpecError(f"{self.name} must be one of {names}; got {value!r}")


@dataclass(frozen=True)
class Optimizer:
    name: str
    settings: tuple[Setting, ...]
    switches: tuple[Switch, ...]
    states: tuple[State, ...]
    rule: type
    # With those that these switches and settings do without.
    declared_states: tuple[State, ...] = field(default=(), compare=False, repr=False)

    @property
    def snake_name(self) -> str:
        return identifier(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.name)).lower()

    @property
    def hyper_parameters(self) -> list[Setting]:
        return [setting for setting in self.settings if not setting.is_state]

    def configured(
        self,
        fields: Mapping[str, object],
        state_dtypes: Mapping[str, object],
        initial_states: Mapping[str, object] | None = None,
    ) -> "Optimizer":
        """This optimizer with some fields set, and some states' types and starts overridden."""
        states = {state.name: state for state in self.declared_states}
        for name in (*state_dtypes, *(initial_states or ())):
            if any(each.is_state and each.name == name for each in self.settings):
                raise SpecError(
                    f"state {name!r} of {self.name} is per table, so always fp64, and starts at 0"
                )
            if name not in states:
                raise SpecError(f"{self.name} has no state {name!r}; it has {list(states)}")
        for name, start in (initial_states or {}).items():
            states[name] = states[name].starting_at(start)
        for name, dtype in state_dtypes.items():
            if states[name].kind is Kind.INT or _among(dtype, FLOATS) is None:
                types = "int64" if states[name].kind is Kind.INT else "fp32, fp16 or bf16"
                raise SpecError(
                    f"state {name!r} of {self.name} cannot be stored as {dtype}; it is {types}"
                )
            states[name] = replace(states[name], declared_dtype=DType.parse(dtype))
        settings = tuple(s.set_to(fields.get(s.name, s.default)) for s in self.settings)
        switches = tuple(s.set_to(fields.get(s.name, s.value)) for s in self.switches)
        is_on = {s.name: s.is_on for s in settings} | {s.name: bool(s.value) for s in switches}
        used = tuple(s for s in states.values() if s.only_with is None or is_on[s.only_with])
        return Optimizer(self.name, settings, switches, used, self.rule, tuple(states.values()))


def identifier(name: str) -> str:
    """`name` in ASCII letters, digits and underscores, so that it cannot become code."""
    return re.sub(r"[^A-Za-z0-9_]|^[0-9_]", lambda match: f"u{ord(match[0]):x}", name)


def with_distinct_names(specs: Iterable[Optimizer]) -> tuple[Optimizer, ...]:
    """Refuses two whose files would overwrite each other."""
    found: dict[str, Optimizer] = {}
    for each in specs:
        if (first := found.setdefault(each.snake_name, each)) is not each:
            raise SpecError(
                f"the specs {first.name} and {each.name} would both be rendered as "
                f"{each.snake_name}; rename one"
            )
    return tuple(found.values())


def parse_optimizer(rule: type) -> Optimizer:
    try:
        if not callable(getattr(rule, "update", None)):
            raise SpecError("it needs a method update(self, w, g)")
        if hasattr(rule, "sweep") != hasattr(rule, "sweep_due"):
            raise SpecError("sweep(self, w) and sweep_due(self) go together")
        hints = typing.get_type_hints(rule, include_extras=True)
        fields = [
            _parse_field(name, annotation, getattr(rule, name, None))
            for name, annotation in hints.items()
            if typing.get_origin(annotation) is not typing.ClassVar
        ]
        for name, member in inspect.getmembers(rule):
            if name in _METHODS and not inspect.isfunction(member):
                raise SpecError(f"{name} must be a plain method")
            if name not in hints and _declares_a_field(member):
                raise SpecError(f"{name!r} needs an annotation: `{name}: type`, not only `=`")
        states = tuple(each for each in fields if isinstance(each, State))
        for name in (state.only_with for state in states if state.only_with is not None):
            if hints.get(name) not in (bool, float | None, int | None):
                raise SpecError(
                    f"only_with={name!r} must name a bool, or a number that may be None"
                )
    except (SpecError, NameError) as error:
        raise SpecError(f"in {rule.__name__}: {error}") from None
    settings = tuple(each for each in fields if isinstance(each, Setting))
    switches = tuple(each for each in fields if isinstance(each, Switch))
    return Optimizer(rule.__name__, settings, switches, states, rule, states).configured({}, {})


def _declares_a_field(member: object) -> bool:
    is_annotation = any(member is each for each in (PerElement, PerRow, PerTable))
    return is_annotation or isinstance(member, Limited | StateOptions)


def _parse_field(name: str, annotation: Any, default: Any) -> Setting | Switch | State:
    if name in RESERVED_NAMES:
        raise SpecError(f"{name!r} is an argument of every optimizer; rename the field")
    if name in _METHODS and default is not None:
        raise SpecError(f"{name!r} is the name of a spec's method; rename the field")
    if annotation in (PerElement, PerRow):
        return _parse_state(name, typing.get_args(annotation)[1], default)
    if annotation == PerTable:
        if default is not None:
            raise SpecError(f"state {name!r} starts at zero, and has no default")
        return Setting(name, Kind.FLOAT, 0.0, is_state=True)
    if annotation in (float, int, float | None, int | None):
        if not isinstance(default, Limited):
            default = Limited(default, 0 if name in ("lr", "eps") else -math.inf)
        number = default.default
        if not isinstance(number, int | float | None):
            raise SpecError(f"the default of {name!r} must be a number, got {number!r}")
        kind = Kind.INT if annotation in (int, int | None) else Kind.FLOAT
        is_optional = annotation not in (float, int)
        return Setting(name, kind, number, default.least, default.below, is_optional).set_to(number)
    if annotation is bool or (isinstance(annotation, type) and issubclass(annotation, Enum)):
        if not isinstance(default, annotation):
            raise SpecError(f"{name!r} needs a default of type {annotation.__name__}")
        return Switch(name, default)
    raise SpecError(
        f"field {name!r} must be a float or int (either may add `| None`), a bool, an Enum, "
        "spec.PerElement, spec.PerRow or spec.PerTable"
    )


def _parse_state(name: str, rank: Rank, default: object) -> State:
    if default is None:
        return State(name, rank)
    if not isinstance(default, StateOptions):
        raise SpecError(
            f"state {name!r} starts at zero, unless its default is spec.state(start=...)"
        )
    dtype = None
    if default.dtype is not None:
        dtype = _among(default.dtype, (*FLOATS, INT64) if rank is Rank.ROW else FLOATS)
        if dtype is None:
            raise SpecError(
                f"state {name!r} can be fp32, fp16 or bf16, or int64 if it is per row; "
                f"got {default.dtype!r}"
            )
    return State(name, rank, dtype, only_with=default.only_with).starting_at(default.start)


def _among(text: object, allowed: Iterable[DType]) -> DType | None:
    """The advice of `DType.parse` would name types that a state refuses."""
    try:
        return dtype if (dtype := DType.parse(text)) in allowed else None
    except SpecError:
        return None
