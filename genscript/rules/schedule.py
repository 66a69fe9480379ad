"""Schedules an optimizer's methods. Their uniform values are computed once for each table."""

from dataclasses import dataclass
from functools import cache

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import COLUMN, FIRST_HALF, GRADIENT, Rank, Value
from kernelgen.genscript.rules.model import Optimizer, Setting, State
from kernelgen.genscript.rules.naming import name_values
from kernelgen.genscript.rules.ranges import check_state_types
from kernelgen.genscript.rules.stages import (
    Stage,
    describe_graph,
    in_order,
    never_fused,
    stages_of,
    worth_naming,
)
from kernelgen.genscript.rules.trace import ROLES, Trace, trace
from kernelgen.genscript.rules.watching import mistake_in
from kernelgen.genscript.rules.whole import is_whole


@dataclass(frozen=True, eq=False)
class Method:
    """One traced method."""

    stages: list[Stage]
    result: Value
    assigned: dict[State, Value]
    largest: dict[Setting, Value]

    @property
    def roots(self) -> list[Value]:
        return _roots(self)


@dataclass(frozen=True, eq=False)
class Program:
    """The methods that one kernel runs.

    The lists hold named values, in order. Other values are written out where they are used.
    """

    optimizer: Optimizer
    uniform_values: list[Value]
    exported: list[Value]  # the uniform values that rows read
    methods: dict[str, Method]
    names: dict[Value, str]
    unfused: frozenset[Value]

    @property
    def update(self) -> Method:
        return self.methods["update"]

    @property
    def gradient(self) -> Method | None:
        """Applied to each output gradient before it is scaled and summed."""
        method = self.methods.get("gradient")
        return None if method is None or method.result is GRADIENT else method


# Each kernel is named after its main method, which a spec must have for the kernel to exist.
_KERNELS = {
    "update": ("update", "gradient"),
    "read_scale": ("read_scale",),
    "sweep": ("sweep", "sweep_due"),
}


def kernels_of(optimizer: Optimizer) -> list[str]:
    return [kernel for kernel in _KERNELS if hasattr(optimizer.rule, kernel)]


@cache
def compile_program(optimizer: Optimizer, kernel: str = "update") -> Program:
    present = (name for name in _KERNELS[kernel] if hasattr(optimizer.rule, name))
    traces = {name: trace(optimizer, name) for name in present}
    check_state_types(optimizer)
    roots = [root for each in traces.values() for root in _roots(each)]
    values = in_order(roots)
    if FIRST_HALF in set(values) and kernel != "sweep":
        raise _mistake(optimizer, kernel, "only sweep can use spec.first_half")
    for name, each in traces.items():
        if not ROLES[name].assigns and COLUMN in set(in_order(_roots(each))):
            raise _mistake(optimizer, name, "only update and sweep can use spec.column")
    read_by_rows = [
        operand for value in values if value.rank > Rank.UNIFORM for operand in value.operands
    ]
    exported = [
        value
        for value in dict.fromkeys(read_by_rows + roots)
        if value.rank is Rank.UNIFORM and value.op != "constant"
    ]
    vocabularies = [each.vocabulary for each in traces.values()]
    given = {value for each in vocabularies for value in each.variables}
    needed = [*exported, *(value for each in traces.values() for value in each.assigned.values())]
    needed += filter(is_whole, values)
    names = name_values(values, worth_naming(values, needed, given), vocabularies)
    methods = {name: _schedule(each, names) for name, each in traces.items()}
    if "gradient" in methods and len(methods["gradient"].stages) > 1:
        problem = (
            "it works on one element at a time, so it cannot use sum, mean or norm, nor max or min"
        )
        raise _mistake(optimizer, "gradient", problem)
    uniform = [value for value in values if value.rank is Rank.UNIFORM and value in names]
    return Program(optimizer, uniform, exported, methods, names, never_fused(values))


@cache
def describe_mathematics(optimizer: Optimizer) -> list[object]:
    """All that the methods compute, whatever their variables are called."""
    facts: list[object] = []
    for kernel in kernels_of(optimizer):
        for name, method in compile_program(optimizer, kernel).methods.items():
            facts += [name, *method.assigned, *method.largest, *describe_graph(_roots(method))]
    return facts


@cache
def leaves_of(optimizer: Optimizer) -> frozenset[str]:
    """The names of the fields that the methods read, and "step" if they read that."""
    programs = (compile_program(optimizer, kernel) for kernel in kernels_of(optimizer))
    roots = [root for each in programs for m in each.methods.values() for root in _roots(m)]
    leaves = (value for value in in_order(roots) if not value.operands)
    return frozenset(v.payload if isinstance(v.payload, str) else v.op for v in leaves)


def _mistake(optimizer: Optimizer, method: str, problem: str) -> SpecError:
    code = getattr(optimizer.rule, method).__code__
    return mistake_in(code, f"{optimizer.name}.{method}", problem)


def _roots(traced: Trace | Method) -> list[Value]:
    return [*traced.assigned.values(), *traced.largest.values(), traced.result]


def _schedule(traced: Trace, names: dict[Value, str]) -> Method:
    return Method(stages_of(_roots(traced), names), traced.result, traced.assigned, traced.largest)
