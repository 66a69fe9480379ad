"""Refuses a 16-bit type for a state whose values it cannot hold, judging by what is assigned."""

from functools import cache

from kernelgen.genscript.dtypes import FP16
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import Rank, Value
from kernelgen.genscript.rules.model import Optimizer, State
from kernelgen.genscript.rules.trace import ROLES, trace

_COPIES = ("broadcast", "same", "to_float", "to_int")
_AS_LARGE_AS_AN_OPERAND = (
    *_COPIES,
    *("add", "subtract", "negative", "abs", "minimum", "maximum", "sum", "max"),
)


def check_state_types(optimizer: Optimizer) -> None:
    narrow = {each: dtype for each in optimizer.states if (dtype := each.declared_dtype)}
    narrow = {state: dtype for state, dtype in narrow.items() if dtype.size == 2}
    if not narrow:
        return
    squares = states_of_squares(optimizer)
    for state, value in _assignments(optimizer):
        if state not in narrow:
            continue
        refusal = f"state {state.name!r} of {optimizer.name} cannot be stored as {narrow[state]}"
        if _counts(value, state):
            raise SpecError(
                f"{refusal}: it counts steps, and that type soon skips whole numbers. Use fp32, "
                'or declare it spec.stored_as("int64") if it is per row'
            )
        if narrow[state] is FP16 and state.name in squares:
            raise SpecError(
                f"{refusal}: it holds squares, and in fp16 the square of 1e-4 is 0 and that of "
                "256 is infinite. Use bf16 or fp32"
            )


def states_of_squares(optimizer: Optimizer) -> list[str]:
    """Those whose size follows more than the first power of the gradient's."""
    assignments = _assignments(optimizer)
    degrees: dict[object, float] = {state.name: 0 for state in optimizer.states}
    for _ in range(len(degrees) + 1):  # a state may take its size from another, in a later step
        for state, value in assignments:
            degrees[state.name] = max(degrees[state.name], _degree(value, degrees))
    return [state.name for state in optimizer.states if degrees[state.name] > 1]


def _assignments(optimizer: Optimizer) -> list[tuple[State, Value]]:
    methods = (name for name in ROLES if ROLES[name].assigns and hasattr(optimizer.rule, name))
    return [pair for name in methods for pair in trace(optimizer, name).assigned.items()]


def _degree(root: Value, of_states: dict[object, float]) -> float:
    """The power of the gradient's size that a value's size follows, at most."""

    @cache
    def degree(value: Value) -> float:
        parts = [degree(operand) for operand in value.operands]
        match value.op, value.operands:
            case "gradient", _:
                return 1
            case "state", _:
                return of_states[value.payload]
            case "multiply", (left, right) if left is right and value.rank is Rank.ELEMENT:
                return max(2, sum(parts))  # the square of a weight or a step is as small
            case "multiply", _:
                return sum(parts)
            case "divide", _:
                return parts[0] - parts[1]
            case "sqrt", _:
                return parts[0] / 2
            case "power", (_, Value(op="constant", payload=int() | float() as exponent)):
                return parts[0] * exponent
            case "where", _:
                return max(parts[1:])
        return max(parts) if value.op in _AS_LARGE_AS_AN_OPERAND else 0

    return degree(root)


def _counts(value: Value, state: State) -> bool:
    """Whether it is the step's number, or the state plus a constant."""
    if value.op in (*_COPIES, "where"):
        choices = value.operands[1:] if value.op == "where" else value.operands
        return any(_counts(each, state) for each in choices)
    if value.op == "add":
        terms = {each.op: each.payload for each in value.operands}
        return "constant" in terms and ("step" in terms or terms.get("state") == state.name)
    return value.op == "step"
