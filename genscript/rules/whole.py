"""Reductions over a whole dense tensor, and the rounds into which they divide an update.

Such a reduction is one over each row, and then one over the rows. A table's update sees only a few
rows, so there the second does nothing.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.expressions import REDUCTIONS, REQUIREMENTS, Rank, Value
from kernelgen.genscript.rules.stages import Stage, in_order, stages_of

_MARK = "over rows"


def over_rows(reduction: Value) -> Value:
    if REQUIREMENTS.get() is not None:
        raise SpecError("only an optimizer can reduce with whole=True; a row operator has one row")
    return Value("same", Rank.ROW, reduction.kind, (reduction,), _MARK)


def is_whole(value: Value) -> bool:
    return value.op == "same" and value.payload == _MARK


@dataclass(frozen=True, eq=False)
class Round:
    """One visit to every row. The last one writes, and each before it only finds some totals."""

    stages: list[Stage]
    needs: list[Value]  # the totals of earlier rounds that it reads
    finds: list[Value]


def rounds_of(roots: Sequence[Value], named: Container[Value]) -> list[Round]:
    waiting, known, rounds = list(filter(is_whole, in_order(roots))), list[Value](), []
    while waiting:
        ready = [v for v in waiting if not any(map(is_whole, in_order(v.operands, known={*known})))]
        of_rows = [each.operands[0] for each in ready]
        stages = stages_of(of_rows, named, {*known})[:-1]  # the last would make no pass
        rounds.append(Round(stages, _needed(of_rows, known), ready))
        known += ready
        waiting = [each for each in waiting if each not in {*ready}]
    return [*rounds, Round(stages_of(roots, named, {*known}), _needed(roots, known), [])]


def _needed(roots: Sequence[Value], known: list[Value]) -> list[Value]:
    read = {*roots, *(each for v in in_order(roots, known={*known}) for each in v.operands)}
    return [each for each in known if each in read]


def depends_on_rows(roots: Iterable[Value]) -> bool:
    """Whether it matters where a tensor's rows end."""
    values = in_order(roots)
    of_whole = {value.operands[0] for value in values if is_whole(value)}
    return any(
        value.op in ("width", "column")
        or (value.op == "state" and value.rank is Rank.ROW)
        or (value.op in REDUCTIONS and value not in of_whole)
        for value in values
    )
