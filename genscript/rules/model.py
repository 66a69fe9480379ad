"""An optimizer's class, parsed once into frozen records."""

import inspect
import math
import re
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Annotated, Any

from kernelgen.genscript.dtypes import FLOATS, INT64, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import Kind, Rank, Value

# The keyword arguments of every fused optimizer, which a spec's fields would hide.
RESERVED_NAMES = (
    *("bags", "in_backward", "stochastic_rounding", "seed", "state_dtypes", "per_table"),
    *("max_batches", "params", "tables"),
)
_METHODS = ("update", "gradient", "read_scale", "sweep", "sweep_due")


# The annotations that declare a state with one number for each weight, row or table.
PerElement = Annotated[Value, Rank.ELEMENT]
PerRow = Annotated[Value, Rank.ROW]
PerTable = Annotated[Value, Rank.UNIFORM]


@dataclass(frozen=True)
class StateOptions:
    dtype: object  # parsed with the class, so that a mistake has its file and line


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

    @property
    def snake_name(self) -> str:
        return identifier(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.name)).lower()

    @property
    def hyper_parameters(self) -> list[Setting]:
        return [setting for setting in self.settings if not setting.is_state]

    def configured(
        self, fields: Mapping[str, object], state_dtypes: Mapping[str, object]
    ) -> "Optimizer":
        """This optimizer with some fields set and some states' types overridden."""
        states = {state.name: state for state in self.states}
        for name, dtype in state_dtypes.items():
            if any(each.is_state and each.name == name for each in self.settings):
                raise SpecError(f"state {name!r} of {self.name} is per table, so always fp64")
            if name not in states:
                raise SpecError(f"{self.name} has no state {name!r}; it has {list(states)}")
            if states[name].kind is Kind.INT or DType.parse(dtype) not in FLOATS:
                raise SpecError(f"state {name!r} of {self.name} cannot be stored as {dtype}")
            states[name] = replace(states[name], declared_dtype=DType.parse(dtype))
        return replace(
            self,
            settings=tuple(s.set_to(fields.get(s.name, s.default)) for s in self.settings),
            switches=tuple(s.set_to(fields.get(s.name, s.value)) for s in self.switches),
            states=tuple(states.values()),
        )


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
    except (SpecError, NameError) as error:
        raise SpecError(f"in {rule.__name__}: {error}") from None
    return Optimizer(
        rule.__name__,
        tuple(each for each in fields if isinstance(each, Setting)),
        tuple(each for each in fields if isinstance(each, Switch)),
        tuple(each for each in fields if isinstance(each, State)),
        rule,
    )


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
        raise SpecError(f"state {name!r} starts at zero; its only default is spec.stored_as(...)")
    dtype = DType.parse(default.dtype)
    if dtype not in (*FLOATS, INT64) or (dtype is INT64 and rank is not Rank.ROW):
        raise SpecError(f"state {name!r} can be fp32, fp16 or bf16, or int64 if it is per row")
    return State(name, rank, dtype)
