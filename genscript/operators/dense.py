"""An optimizer's step on ordinary tensors, any number of them in one launch.

A row is all that shares a tensor's first index. For a rule that does not depend on that, the host
cuts a tensor into rows of any convenient width, and the last may be short. A task is some
consecutive rows of one tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from kernelgen.genscript.arguments import Access, Entry, Record, Scalar, Tensor
from kernelgen.genscript.dtypes import BF16, BOOL, FP32, INT32, INT64, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators.embedding import RuleKernel
from kernelgen.genscript.rules.expressions import Rank, Value
from kernelgen.genscript.rules.model import Optimizer, State
from kernelgen.genscript.rules.schedule import kernels_of
from kernelgen.genscript.rules.stages import Stage, in_order
from kernelgen.genscript.rules.whole import Round, depends_on_rows, rounds_of
from kernelgen.genscript.variant import Operator, Selection, Variant

NO_GRADIENT = -1  # in place of an address. That of an empty tensor is 0
MAX_WIDTH = 2**30


@dataclass(frozen=True)
class DenseUpdate(RuleKernel):
    operator = "dense"
    template = "update"
    no_gradient: ClassVar[int] = NO_GRADIENT

    gradient: DType

    def __post_init__(self) -> None:
        if not trains_dense_tensors(self.optimizer):
            raise SpecError(
                f"{self.optimizer.name} acts when a table is looked up, through its "
                f"{kernels_of(self.optimizer)[1]} method, so it cannot train a dense parameter. "
                "Give it the EmbeddingBags, and join it to another optimizer with optim.Combined"
            )

    @property
    def name(self) -> str:
        return super().name + ("" if self.gradient is self.weights else f"_from_{self.gradient}")

    @cached_property
    def rounds(self) -> list[Round]:
        return rounds_of(self.program.update.roots, self.program.names)

    @cached_property
    def totals(self) -> dict[Value, int]:
        """Each reduction over a whole tensor, with its row in the argument `totals`."""
        found = (total for each in self.rounds for total in each.finds)
        return {total: place for place, total in enumerate(found)}

    @cached_property
    def has_rows(self) -> bool:
        roots = [root for method in self.program.methods.values() for root in method.roots]
        return bool(self.row_states) or depends_on_rows(roots)

    def read_in(self, stage: Stage) -> set[str | State]:
        """What a stage's pass loads: "weight", "gradient" and states."""
        wanted = [total.operands[0] for total in stage.reductions] or self.program.update.roots
        leaves = {(each.op, each.payload) for each in in_order(wanted, Rank.ELEMENT)}
        states = {each for each in self.element_states if ("state", each.name) in leaves}
        return {*states, *(op for op in ("weight", "gradient") if (op, None) in leaves)}

    @property
    def adds(self) -> list[bool]:
        """For each of `totals`, whether it is a sum. The others are maxima."""
        return [total.operands[0].op == "sum" for total in self.totals]

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that a Triton kernel takes at once."""
        return (self.tile_size // 128, 128) if self.has_rows else (1, self.tile_size)

    @cached_property
    def parameter(self) -> Record:
        addresses = ("weights", *map(self.argument_for, self.optimizer.states))
        return Record(
            "Parameter",
            "A tensor that is being trained. The fields before `count` are device addresses.",
            (*addresses, "count", "width", "task_rows", "first_task", "tasks"),
            {
                "count": "its number of elements",
                "width": f"the elements of a row, from 1 to {MAX_WIDTH}",
                "task_rows": "the rows of a task; 1 if its last row is short",
                "first_task": "the sum of the tasks of the parameters before it",
            },
        )

    @property
    def entries(self) -> tuple[Entry, ...]:
        totals = "what the rounds find. Ranks that share a tensor reduce them after each round"
        gradients = (
            "the address in host memory of an int64 for each parameter: the address of its "
            f"gradient, or {NO_GRADIENT} to leave it out"
        )
        each, last = "parameter_count", len(self.rounds) - 1
        settings = self.settings_argument(Access.READ)
        fixed = (
            Tensor.of(self.parameter, "parameters", each),
            Tensor("owners", INT32, ("task_count",), doc="the parameter that each task is of"),
            replace(settings, shape=(each, settings.shape[1]), doc="the optimizer's numbers"),
            Tensor("steps", INT64, (each,), Access.MUTATE, doc="how many updates each has had"),
            Tensor("seeds", INT64, (each,), doc="of their rounding"),
            Tensor("totals", FP32, (len(self.totals), each), Access.MUTATE, doc=totals),
            Tensor("receipt", INT64, (1,), Access.MUTATE, doc="the last round stores `ticket`"),
        )
        varying = (
            Tensor("loss_scale", FP32, (1,), optional=True, flat=True, doc="divides the gradients"),
            Tensor("overflow", FP32, (1,), optional=True, flat=True, doc="unless 0, skip the step"),
            Tensor("blocked", INT64, (1,), optional=True, doc="unless 0, skip the step"),
            Scalar("gradients", doc=gradients),
            Scalar("round_index", INT32, doc=f"each from 0 to {last} in turn; the last one writes"),
            Scalar("stochastic", BOOL, doc="whether 16-bit results are rounded at random"),
            Scalar("ticket", doc="lets the host learn from `receipt` whether this launch happened"),
        )
        doc = "Make one round of a step, for each parameter that has a gradient."
        names = tuple(tensor.name for tensor in fixed)
        return (Entry("update", doc, (*fixed, *varying), workspace=True, fixed=names),)


def trains_dense_tensors(optimizer: Optimizer) -> bool:
    return kernels_of(optimizer) == ["update"]


def variants(selection: Selection) -> Iterator[Variant]:
    for optimizer in filter(trains_dense_tensors, selection.optimizers):
        for dtype in selection.weights_dtypes:
            yield DenseUpdate(optimizer, dtype, dtype)


def is_prebuilt(variant: Variant) -> bool:
    assert isinstance(variant, DenseUpdate)
    return variant.optimizer.name == "Adam" and variant.weights in (FP32, BF16)


OPERATOR = Operator(
    "dense",
    "The same optimizers, for ordinary parameters.",
    variants,
    is_prebuilt,
    takes_optimizers=True,
)
