"""Writes traced expressions as Triton, for templates/triton.

A per-row value is a column, `[ROWS, 1]`, and a per-element value a tile. The chips have no fp64, so
uniform code holds each float as a pair, with the arithmetic of templates/triton/pairs.py.j2.
"""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kernelgen.genscript.rules.expressions import COMPARISONS, LOGIC, Kind, Rank, Value
from kernelgen.genscript.rules.schedule import Method
from kernelgen.genscript.rules.spell import ATOM, Language, Speller
from kernelgen.genscript.rules.stages import Stage

TRITON = Language(
    formats={
        "weight": "weight",
        "gradient": "summed",
        "first_half": "first_half",
        "setting": "{}setting",
        "step": "step",
        "width": "width",
        "column": "columns[None, :].to(tl.float32)",
        "same": "{}",
        "negative": "(-{})",
        "broadcast": "{}",
        "abs": "tl.abs({})",
        "sqrt": "tl.sqrt({})",
        "inverse": "(1.0 / ({}))",
        "exp": "tl.exp({})",
        "log": "tl.log({})",
        "floor": "tl.floor({})",
        "round": "round_to_even({})",
        "minimum": "tl.minimum({}, {})",
        "maximum": "tl.maximum({}, {})",
        "where": "tl.where({}, {}, {})",
        "less": "({} < {})",
        "less_equal": "({} <= {})",
        "equal": "({} == {})",
        "not_equal": "({} != {})",
        "both": "({} & {})",
        "either": "({} | {})",
        "negate": "({} == 0)",
        "to_float": "tl.cast({}, tl.float32)",
        "to_int": "tl.cast({}, tl.int64)",
        "to_bool": "({} != 0)",
    },
    exported="{}",
    row_state="{}stored",
    element_state="{}stored",
    single="{}",
    infinity="INFINITY",
    booleans=("False", "True"),
)

# For templates/triton/rowwise.
ROW_TRITON = replace(
    TRITON,
    formats={
        **TRITON.formats,
        "rows": "read({0} + row * {0}_stride0 + columns[None, :], mask)",
        "columns": "read({} + columns, columns < span)[None, :]",
        "per_row": "read({} + row, is_row)",
        "number": "{}",
        "minimum": "smaller({}, {})",
        "maximum": "larger({}, {})",
    },
    has_uniform_code=False,
)


@dataclass(frozen=True)
class TritonSpeller(Speller):
    language: Language = TRITON

    def results(self, method: Method) -> list[Value]:
        return [*method.assigned.values(), *method.largest.values(), method.result]

    def addends(self, stage: Stage) -> list[Value]:
        return [total.operands[0] for total in stage.reductions]

    def inputs(self, values: Iterable[Value]) -> set[Value]:
        """The leaves and uniform values that `values` read."""
        found = _reachable(values, through=Rank.ROW)
        return {each for each in found if each.rank is Rank.UNIFORM or not each.operands}

    def reads(self, values: Iterable[Value], op: str, name: str | None = None) -> bool:
        return (op, name) in {(each.op, each.payload) for each in self.inputs(values)}

    def pass_reads(self, values: Iterable[Value], op: str, name: str | None = None) -> bool:
        """Like `reads`, leaving out what only an earlier pass's sums read."""
        found = _reachable(values, through=Rank.ELEMENT)
        return (op, name) in {(each.op, each.payload) for each in found}

    def tile_size(self, method: Method) -> int:
        return self.tile_size_for(self.results(method))

    def tile_size_for(self, results: Iterable[Value]) -> int:
        """Each per-element value may take a tile of the unified buffer.

        LAMB has 22, and at 4096 elements overflows a 910B's by a sixth.
        """
        found = _reachable(results, through=Rank.ROW)
        tiles = sum(each.rank is Rank.ELEMENT for each in found)
        return next((size for size in (2048, 1024, 512) if size * tiles <= 24 * 2048), 256)

    def _expand(self, value: Value, in_uniform_code: bool) -> tuple[str, int]:
        has_floats = any(each.kind is Kind.FLOAT for each in (value, *value.operands))
        if in_uniform_code and has_floats and value.op not in ("setting", "same"):
            return self._on_pairs(value), ATOM
        if value.rank is Rank.ELEMENT and value.op in (*COMPARISONS, *LOGIC, "where"):
            return self._on_truth_as_floats(value), ATOM
        return super()._expand(value, in_uniform_code)

    def _on_pairs(self, value: Value) -> str:
        if value.op == "constant":
            assert isinstance(value.payload, float)
            high = _rounded_to_fp32(value.payload)
            low = _rounded_to_fp32(value.payload - high) if math.isfinite(high) else 0.0
            parts = (Value("constant", value.rank, value.kind, payload=x) for x in (high, low))
            return f"pair({', '.join(self._literal(part, True) for part in parts)})"
        operands = (self._spell(operand, True)[0] for operand in value.operands)
        return f"pair_{value.op}({', '.join(operands)})"

    def _on_truth_as_floats(self, value: Value) -> str:
        operands = [self._spell(operand, False)[0] for operand in value.operands]
        form = self.language.formats[value.op]
        if value.op == "where":
            return form.format(f"{operands[0]} != 0", *operands[1:])
        if value.op in LOGIC:
            operands = [f"({text} != 0)" for text in operands]
        return self.language.formats["to_float"].format(form.format(*operands))


def _reachable(values: Iterable[Value], through: Rank) -> set[Value]:
    """`values`, and the operands of each value found whose rank is at least `through`."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.operands if value.rank >= through else ()
    return found


def _rounded_to_fp32(number: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)
