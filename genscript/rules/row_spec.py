"""A row operator's function: its parameters, and its forward and backward for each form of call."""

import inspect
import itertools
import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Annotated, Any

from kernelgen.genscript.dtypes import FLOATS, FP32, FP64, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.derivative import Derivative, Seed
from kernelgen.genscript.rules.expressions import (
    COLUMN,
    REDUCTIONS,
    REQUIREMENTS,
    STEP,
    Kind,
    Rank,
    Requirement,
    Value,
    broadcast,
    convert,
    lift,
)
from kernelgen.genscript.rules.model import PerRow, identifier
from kernelgen.genscript.rules.naming import name_values
from kernelgen.genscript.rules.stages import (
    Shortcut,
    Stage,
    describe_graph,
    in_order,
    never_fused,
    shortcuts_of,
    stages_of,
    worth_naming,
)
from kernelgen.genscript.rules.watching import Vocabulary, mistake_in, watch

MOST_FORMS = 64

# Chooses a form: the switches' values, and then whether each optional parameter is None.
Key = tuple[bool | Enum, ...]


class Role(Enum):
    """What a parameter holds, with the rank and kind of its traced value."""

    ROWS = "rows", Rank.ELEMENT, Kind.FLOAT
    COLUMNS = "columns", Rank.ELEMENT, Kind.FLOAT
    PER_ROW = "per_row", Rank.ROW, Kind.FLOAT
    FLOAT = "number", Rank.UNIFORM, Kind.FLOAT
    INT = "number", Rank.UNIFORM, Kind.INT

    def leaf(self, argument: str) -> Value:
        return Value(*self.value, payload=argument)

    @property
    def is_tensor(self) -> bool:
        return self not in (Role.FLOAT, Role.INT)


# The annotations of a tensor `[..., width]`, and of one `[width]` that all rows share. With
# `Any`, a type checker sees a `Value` inside the spec, and lets its callers pass tensors.
Rows = Annotated[Value | Any, Role.ROWS]
Columns = Annotated[Value | Any, Role.COLUMNS]

_ROLES: dict[Any, Role] = {
    Rows: Role.ROWS,
    Columns: Role.COLUMNS,
    PerRow: Role.PER_ROW,
    float: Role.FLOAT,
    int: Role.INT,
}


@dataclass(frozen=True)
class Input:
    """A tensor or number that kernels read. Affixes keep its names apart from all others."""

    name: str
    role: Role

    @cached_property
    def argument(self) -> str:
        return f"{identifier(self.name)}_in"

    @cached_property
    def gradient(self) -> str:
        return f"d_{identifier(self.name)}_out"


@dataclass(frozen=True)
class Output:
    argument: str
    role: Role
    dtype: DType | Input  # an input stands for its type, or for fp32 if that is no float
    has_gradient: bool

    @property
    def used_flag(self) -> str:
        """Tells backward whether the loss depends on this result."""
        return f"{self.argument}_used"


@dataclass(frozen=True, eq=False)
class Store:
    """A value that a kernel writes. One that goes to `Role.COLUMNS` is summed over the rows."""

    argument: str
    role: Role
    value: Value


@dataclass(frozen=True, eq=False)
class Kernel:
    """What one direction does to a row. The lists hold named values, in order."""

    stores: list[Store]
    names: dict[Value, str]
    unfused: frozenset[Value]
    uniform_values: list[Value]
    stages: list[Stage]
    requirements: Sequence[Requirement]
    shortcuts: dict[Value, Shortcut]
    fused_stages: list[Stage]  # for a backend that takes the shortcuts

    def way_to(self, total: Value) -> Shortcut:
        """How a backend that takes the shortcuts finds any reduction."""
        return self.shortcuts.get(total) or Shortcut(total.op.title(), total.operands[0])

    def stores_to(self, role: str) -> list[Store]:
        return [store for store in self.stores if store.role is Role[role.upper()]]

    @property
    def writes_elements(self) -> bool:
        return any(store.role is not Role.PER_ROW for store in self.stores)

    @property
    def reductions(self) -> list[Value]:
        return [total for stage in self.fused_stages for total in stage.reductions]

    @property
    def rows_read(self) -> list[str]:
        return list(dict.fromkeys(row for stage in self.fused_stages for row in stage.rows_read))


@dataclass(frozen=True)
class Form:
    """A spec with its switches set, and with each optional parameter either given or not."""

    inputs: tuple[Input, ...]  # the first is a `Role.ROWS`
    outputs: tuple[Output, ...]
    returns_tuple: bool
    differentiable: tuple[Input, ...]
    mathematics: str = field(repr=False)
    forward: Kernel = field(compare=False)
    backward: Kernel | None = field(compare=False)
    saved: list[Value] = field(compare=False)  # the reductions that forward hands to backward

    @property
    def counts_columns(self) -> bool:
        kernels = filter(None, (self.forward, self.backward))
        return any(COLUMN in kernel.names for kernel in kernels)


class RowSpec:
    """Parses a function, and traces every form of it, so that a mistake shows at once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise SpecError(f"@spec.rowwise takes a plain function, got {function!r}")
        self.function, self.name = function, function.__name__
        self.inputs: dict[str, Input] = {}
        self.switches: dict[str, tuple[bool | Enum, ...]] = {}
        self.optional: list[str] = []
        try:
            self._parse()
        except (SpecError, NameError) as error:
            raise mistake_in(function.__code__, self.name, error) from None
        self.forms = {key: self._form(key) for key in itertools.product(*self._choices)}

    @property
    def _choices(self) -> list[Sequence[bool | Enum]]:
        return [*self.switches.values(), *[(False, True)] * len(self.optional)]

    def _parse(self) -> None:
        hints = typing.get_type_hints(self.function, include_extras=True)
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise SpecError(f"each parameter needs a name of its own, unlike {parameter}")
            self._parse_parameter(name, hints.get(name), parameter.default)
        required = (each for name, each in self.inputs.items() if name not in self.optional)
        first = next((each for each in required if each.role is Role.ROWS), None)
        if first is None:
            raise SpecError("it needs a spec.Rows parameter that cannot be None")
        self.inputs = {first.name: first} | self.inputs
        if (count := math.prod(map(len, self._choices))) > MOST_FORMS:
            raise SpecError(
                f"its switches and optional parameters make {count} combinations, and the most "
                f"is {MOST_FORMS}. Split it up"
            )

    def _parse_parameter(self, name: str, annotation: object, default: object) -> None:
        for declared, role in _ROLES.items():
            if annotation in (declared, declared | None):
                self.inputs[name] = Input(name, role)
                self.optional += [name] * (annotation != declared or default is None)
                return
        if annotation is bool:
            self.switches[name] = (False, True)
        elif isinstance(annotation, type) and issubclass(annotation, Enum):
            self.switches[name] = tuple(annotation)
        else:
            raise SpecError(
                f"annotate {name!r} as spec.Rows, spec.Columns, spec.PerRow, float or int (each "
                "may add `| None`), or as a bool or an Enum"
            )

    def _form(self, key: Key) -> Form:
        chosen = dict(zip([*self.switches, *self.optional], key, strict=True))
        given = (each for name, each in self.inputs.items() if not chosen.get(name))
        leaves = {each: each.role.leaf(each.argument) for each in given}
        arguments = {name: chosen[name] if name in self.switches else None for name in chosen}
        arguments |= {each.name: leaf for each, leaf in leaves.items()}  # type: ignore[misc]
        vocabulary = Vocabulary({leaf: each.name for each, leaf in leaves.items()})
        call = inspect.signature(self.function).bind_partial()
        call.arguments.update(arguments)
        values, keywords = call.args, call.kwargs

        def run() -> Form:
            requirements: list[Requirement] = []
            REQUIREMENTS.set(requirements)
            return _trace(self.function(*values, **keywords), leaves, requirements, vocabulary)

        return watch(lambda: copy_context().run(run), self.function.__code__, self.name, vocabulary)


def _trace(
    returned: object,
    leaves: Mapping[Input, Value],
    requirements: list[Requirement],
    vocabulary: Vocabulary,
) -> Form:
    tensors = {leaf: each for each, leaf in leaves.items() if each.role.is_tensor}
    derivative = Derivative(tensors)
    outputs, stores, seeds = [], [], []
    for index, (value, dtype) in enumerate(_results(returned, tensors)):
        role = Role.ROWS if value.rank is Rank.ELEMENT else Role.PER_ROW
        dtype = dtype or (next(iter(leaves)) if role is Role.ROWS else FP32)
        has_gradient = (isinstance(dtype, Input) or dtype in FLOATS) and derivative.varies(value)
        outputs.append(Output(f"out{index}", role, dtype, has_gradient))
        stores.append(Store(f"out{index}", role, value))
        is_used = Role.INT.leaf(outputs[-1].used_flag)
        seeds += [Seed(value, role.leaf(f"d_out{index}"), is_used)] * has_gradient
    checked = _checked(requirements)
    found = derivative.gradients(seeds)
    if len(_checked(requirements)) > len(checked):
        raise SpecError("spec.require checks the forward, so a gradient cannot use it")
    differentiable = {each: found[leaf] for leaf, each in tensors.items() if leaf in found}
    gradients = [Store(each.gradient, each.role, value) for each, value in differentiable.items()]
    roots = [store.value for store in (*stores, *gradients)]
    if STEP in set(in_order(roots + checked)):
        raise SpecError("only an optimizer has a spec.step. Take an int parameter instead")
    reduced = dict.fromkeys(v for v in in_order(roots[: len(stores)]) if v.op in REDUCTIONS)
    later = in_order(roots[len(stores) :], known=reduced)
    read = {*roots[len(stores) :], *(operand for value in later for operand in value.operands)}
    saved = [value for value in reduced if value in read]
    unfused = never_fused(in_order(roots + checked))
    return Form(
        tuple(leaves),
        tuple(outputs),
        isinstance(returned, tuple),
        tuple(differentiable),
        repr(describe_graph(roots + checked) + [(r.message, r.error) for r in requirements]),
        _kernel(stores, vocabulary, unfused, requirements=requirements),
        _kernel(gradients, vocabulary, unfused, saved) if gradients else None,
        saved,
    )


def _checked(requirements: Sequence[Requirement]) -> list[Value]:
    return [value for each in requirements for value in (each.is_broken, each.got)]


def _results(
    returned: object, tensors: Mapping[Value, Input]
) -> Iterator[tuple[Value, DType | Input | None]]:
    """Each with the type that `.to` gave it."""
    for result in returned if isinstance(returned, tuple) and returned else (returned,):
        if not isinstance(result, Value):
            got = type(result).__name__
            raise SpecError(f"it must return a traced value or a tuple of them, got {got}")
        dtype: DType | Input | None = None
        if result.op == "typed":
            name, (result, *like) = result.payload, result.operands
            dtype = tensors.get(like[0]) if like else DType.parse(name)
            if dtype is None or dtype is FP64:
                raise SpecError(".to takes a tensor parameter, or a type other than fp64")
        yield broadcast(convert(lift(result), Kind.FLOAT), Rank.ROW), dtype


def _kernel(
    stores: list[Store],
    vocabulary: Vocabulary,
    unfused: frozenset[Value],
    saved: Sequence[Value] = (),
    requirements: Sequence[Requirement] = (),
) -> Kernel:
    roots, known = [store.value for store in stores] + _checked(requirements), frozenset(saved)
    values = in_order(roots, known=known)
    loaded = [value for value in values if not value.operands and value.rank > Rank.UNIFORM]
    wanted = [*loaded, *saved, *worth_naming(values, (), vocabulary.variables)]
    names = name_values(in_order(roots), list(dict.fromkeys(wanted)), [vocabulary])
    uniform = [value for value in values if value.rank is Rank.UNIFORM and value in names]
    shortcuts = shortcuts_of([value for value in values if value not in known])
    stages, fused = stages_of(roots, names, known), stages_of(roots, names, known, shortcuts)
    return Kernel(stores, names, unfused, uniform, stages, requirements, shortcuts, fused)
