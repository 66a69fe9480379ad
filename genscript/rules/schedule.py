"""Orders traced expressions into stages, so that a template needs no optimizer's name.

Uniform values are computed once for each table. A stage computes its per-row values, then makes
one pass over the row's elements. A value that depends on a row sum belongs to a later stage.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import FIRST_HALF, GRADIENT, Rank, Value
from kernelgen.genscript.rules.model import Optimizer, Setting, State
from kernelgen.genscript.rules.naming import name_values
from kernelgen.genscript.rules.ranges import check_state_types
from kernelgen.genscript.rules.trace import Trace, trace


@dataclass(frozen=True, eq=False)
class Stage:
    row_values: list[Value]
    element_values: list[Value]  # recomputed in each pass that needs them
    sums: list[Value]


@dataclass(frozen=True, eq=False)
class Method:
    """One traced method. The last stage has no sums: its pass yields the results."""

    stages: list[Stage]
    result: Value
    assigned: dict[State, Value]
    largest: dict[Setting, Value]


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
    values = _in_order(roots)
    if FIRST_HALF in set(values) and kernel != "sweep":
        raise _mistake(optimizer, kernel, "only sweep can use spec.first_half")
    read_by_rows = [
        operand for value in values if value.rank > Rank.UNIFORM for operand in value.operands
    ]
    exported = [
        value
        for value in dict.fromkeys(read_by_rows + roots)
        if value.rank is Rank.UNIFORM and value.op != "constant"
    ]
    every_trace = list(traces.values())
    names = name_values(values, _worth_naming(values, exported, every_trace), every_trace)
    methods = {name: _schedule(each, names) for name, each in traces.items()}
    if "gradient" in methods and len(methods["gradient"].stages) > 1:
        problem = "it works on one element at a time, so it cannot use sum, mean or norm"
        raise _mistake(optimizer, "gradient", problem)
    uniform = [value for value in values if value.rank is Rank.UNIFORM and value in names]
    return Program(optimizer, uniform, exported, methods, names)


@cache
def describe_mathematics(optimizer: Optimizer) -> list[object]:
    """All that the methods compute, whatever their variables are called."""
    facts: list[object] = []
    for kernel in kernels_of(optimizer):
        for name, method in compile_program(optimizer, kernel).methods.items():
            roots = _roots(method)
            places = {value: place for place, value in enumerate(_in_order(roots))}
            facts += [name, *method.assigned, *method.largest, [places[root] for root in roots]]
            facts += [(v.op, v.payload, [places[each] for each in v.operands]) for v in places]
    return facts


@cache
def leaves_of(optimizer: Optimizer) -> frozenset[str]:
    """The names of the fields that the methods read, and "step" if they read that."""
    programs = (compile_program(optimizer, kernel) for kernel in kernels_of(optimizer))
    roots = [root for each in programs for m in each.methods.values() for root in _roots(m)]
    leaves = (value for value in _in_order(roots) if not value.operands)
    return frozenset(v.payload if isinstance(v.payload, str) else v.op for v in leaves)


def _mistake(optimizer: Optimizer, method: str, problem: str) -> SpecError:
    code = getattr(optimizer.rule, method).__code__
    place = f"{code.co_filename}:{code.co_firstlineno}"
    return SpecError(f"{place}: in {optimizer.name}.{method}: {problem}")


def _roots(traced: Trace | Method) -> list[Value]:
    return [*traced.assigned.values(), *traced.largest.values(), traced.result]


def _in_order(roots: Iterable[Value], rank: Rank | None = None) -> list[Value]:
    """What `roots` depend on, operands first. With `rank`, only through values of that rank."""
    ordered: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in ordered and rank in (None, value.rank):
            for operand in value.operands:
                visit(operand)
            ordered[value] = None

    for root in roots:
        visit(root)
    return list(ordered)


def _worth_naming(values: list[Value], exported: list[Value], traces: list[Trace]) -> list[Value]:
    given = {value for each in traces for value in each.names}
    uses = Counter(operand for value in values for operand in value.operands)
    needed = {*exported, *(value for each in traces for value in each.assigned.values())}
    needed.update(  # or a pass would compute them again for every element
        operand
        for value in values
        for operand in value.operands
        if value.rank is Rank.ELEMENT and operand.rank is Rank.ROW
    )
    return [
        value
        for value in values
        if value.op == "sum"
        or (value.operands and (value in given or value in needed or uses[value] > 1))
        or (value.rank is Rank.UNIFORM and value in needed)
    ]


def _schedule(traced: Trace, names: dict[Value, str]) -> Method:
    values = _in_order(_roots(traced))
    depth: dict[Value, int] = {}  # the number of passes that must finish before a value is known
    for value in values:
        deepest = max((depth[operand] for operand in value.operands), default=0)
        depth[value] = deepest + (value.op == "sum")
    last = max(depth.values())
    stages = []
    for index in range(last + 1):
        sums = [value for value in values if value.op == "sum" and depth[value] == index + 1]
        wanted = _roots(traced) if index == last else [value.operands[0] for value in sums]
        row_values = [
            value
            for value in values
            if value.rank is Rank.ROW and value.op != "sum" and depth[value] == index
        ]
        stages.append(
            Stage(
                [value for value in row_values if value in names],
                [value for value in _in_order(wanted, Rank.ELEMENT) if value in names],
                sums,
            )
        )
    return Method(stages, traced.result, traced.assigned, traced.largest)
