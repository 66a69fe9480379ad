"""Table-batched embeddings: look rows up, sort what was looked up, then update each row once.

Every row of a module has a key: its table's `first_key` plus its id. For each id, `lookup` records
an entry, `key << 32 | payload`. The payload is where the id's gradient starts in the flattened
output. When ids are scaled, it is instead the id's position, and `routes[position]` holds
`start << 32 | the bits of a float scale`. Under max pooling a position takes the scale's place, and
`winners` holds the position that won each output element. An absent id is recorded as the row after
its table's last, which has a key too.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from kernelgen.genscript import spec
from kernelgen.genscript.arguments import Access, Argument, Column, Entry, Record, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FP8, FP32, FP64, INDICES, INT32, INT64, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.pipeline import REPORT_WORDS, Kernel, Pipeline
from kernelgen.genscript.rules.model import Optimizer, Setting, State, identifier
from kernelgen.genscript.rules.schedule import Program, compile_program, kernels_of
from kernelgen.genscript.rules.spell_triton import TritonSpeller
from kernelgen.genscript.variant import Operator, Selection, Variant, is_in_generator

MAX_KEYS = 2**32 - 1
MAX_IDS = 2**30  # positions, and a few tiles beyond them, fit 31 bits
MAX_OUTPUT = 2**32 - 1
MAX_WIDTH = 2**20


class FaultCode(FaultCodes):
    """A fault's subject is a table. The host supplies its name and its number of rows."""

    BAD_ID = (
        1,
        IndexError,
        "id {value} at position {position} of indices is out of range for table {table!r}, which "
        "has {rows} rows",
    )
    BAD_OFFSET = (
        2,
        ValueError,
        "offsets must start at 0, never decrease, and end at the number of ids; got "
        "offsets[{position}] = {value}, in a bag of table {table!r}",
    )
    STALE_GRAPH = (
        3,
        RuntimeError,
        "the cache of a host table has moved since this CUDA graph was captured, for a larger "
        "batch or a new optimizer, so its replay has trained nothing. Capture it again",
    )


SEGMENT = Record(
    "Segment",
    "The bags of one feature. `first_bag` and `bag_count` are in units of the call's `batch`.",
    (
        *("table", "first_weight", "rows", "width", "first_key", "padding_id"),
        *("first_bag", "bag_count", "first_output", "output_stride"),
    ),
    {
        "table": "its table's index",
        "first_weight": "where that table starts in `weights`",
        "first_key": "the sum of rows + 1 over the tables before it; only training reads it",
        "padding_id": "an id that is left out, or INT64_MIN",
        "first_bag": "usually the feature's number",
        "bag_count": "usually 1",
        "first_output": "where its first bag goes in the flattened output",
        "output_stride": "from one of its bags to the next there",
    },
)
NO_PADDING = -(2**63)
OFFSETS_DOC = "where each bag starts, feature by feature, and then `id_count`"

TABLE = Record(
    "Table",
    "A table that is being trained. Tables are listed in the order of their keys.",
    ("index", "first_weight", "rows", "width", "first_key", "first_row"),
    {
        "index": "among all the module's tables",
        "first_weight": "where it starts in `weights`, and in a state for each element",
        "first_key": "the sum of rows + 1 over the tables before it",
        "first_row": "where it starts in a state for each row",
    },
)


@dataclass(frozen=True)
class Lookup(Variant):
    operator = "embedding"
    template = "lookup"

    weights: DType
    output: DType = FP32
    pooling: str = "sum"  # "sum" also serves mean pooling; the others are "max" and "none"

    @property
    def name(self) -> str:
        pooling = "" if self.pooling == "sum" else f"_{self.pooling}"
        output = "" if self.output is FP32 else f"_to_{self.output}"
        return f"lookup{pooling}_{self.weights}{output}"

    @property
    def fault_codes(self) -> type[FaultCode]:
        return FaultCode

    @property
    def entries(self) -> tuple[Entry, ...]:
        outputs = ("output_count",)
        arguments = (
            Tensor("weights", self.weights, ("weight_count",)),
            Tensor.of(SEGMENT, "segments", "segment_count"),
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",), doc=OFFSETS_DOC),
            Tensor("sample_weights", FP32, ("id_count",), optional=True),
            Tensor("output", self.output, outputs, Access.MUTATE, flat=True),
            Tensor("entries", INT64, ("id_count",), Access.MUTATE, optional=True),
            Tensor("routes", INT64, ("id_count",), Access.MUTATE, optional=True),
            Tensor("winners", INT32, outputs, Access.MUTATE, optional=True, flat=True),
            FAULT_ARGUMENT,
            Scalar("call", doc="names this call in a fault"),
            Scalar("batch", doc="the bags of each feature"),
            Scalar("most_bags", doc="the most bags in any segment"),
            Scalar("widest", doc="the largest width of any segment"),
            Scalar("alignment", doc="a power of two that divides every width and output position"),
            Scalar("mean", BOOL),
            Scalar("skip_bad_ids", BOOL),
        )
        doc = "Pool each bag's rows into `output`, and record the ids in `entries` if it is given."
        fixed = ("weights", "fault", "widest", "alignment", "mean", "skip_bad_ids")
        return (Entry("lookup", doc, arguments, fixed=fixed),)

    @property
    def pipeline(self) -> Pipeline:
        kernels = [Kernel("pool_bags"), Kernel("publish_faults", on_every_core=False)]
        tile_size = 2048 if self.pooling == "max" else 4096
        return Pipeline(self.entries[0], kernels, f"cores * {REPORT_WORDS}", tile_size)


@dataclass(frozen=True)
class Sort(Variant):
    operator = "embedding"
    template = "sort"

    @property
    def name(self) -> str:
        return "sort"

    @property
    def entries(self) -> tuple[Entry, ...]:
        partition = (
            "keys from 0 to past the last, at which the input is already partitioned, so that "
            "each part is sorted separately"
        )
        arguments = (
            Tensor("entries", INT64, ("id_count",)),
            Tensor("ordered", INT64, ("id_count",), Access.OUTPUT),
            Scalar("key_bits", doc="the most bits that a key has"),
            Tensor("cuts", INT64, ("cut_count",), optional=True, doc=partition),
        )
        doc = "The entries in order of their keys, stably."
        return (Entry("sort", doc, arguments, workspace=True, fixed=("key_bits", "cuts")),)


@dataclass(frozen=True)
class SampleGradient(Variant):
    operator = "embedding"
    template = "sample_gradient"

    weights: DType
    gradient: DType = FP32

    @property
    def name(self) -> str:
        return f"sample_gradient_{self.weights}{_gradient_suffix(self.gradient)}"

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments = (
            Tensor("weights", self.weights, ("weight_count",)),
            Tensor.of(TABLE, "tables", "table_count"),
            Tensor("entries", INT64, ("id_count",), doc="as the lookup left them"),
            Tensor("routes", INT64, ("id_count",)),
            Tensor("gradient", self.gradient, ("gradient_count",)),
            Tensor("products", FP32, ("id_count",), Access.MUTATE),
            FAULT_ARGUMENT,
            Scalar("widest", doc="the largest width of any table"),
            Scalar("alignment", doc="a power of two that divides every width and output position"),
        )
        doc = "For each id of these tables, the dot product of its row with its output's gradient."
        return (Entry("sample_gradient", doc, arguments),)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.entries[0], [Kernel("multiply_rows")])


@dataclass(frozen=True)
class SquaredNorm(Variant):
    operator = "embedding"
    template = "squared_norm"

    gradient: DType = FP32
    max_pooled: bool = False

    @property
    def name(self) -> str:
        return self.template + _gradient_suffix(self.gradient, self.max_pooled)

    @property
    def entries(self) -> tuple[Entry, ...]:
        # A lookup that met bad offsets leaves entries that must not be followed.
        fault = replace(
            FAULT_ARGUMENT, access=Access.READ, optional=True, doc="if set, the results are 0"
        )
        arguments: tuple[Argument, ...] = (
            Tensor.of(TABLE, "tables", "table_count"),
            *_run_arguments(self.gradient, self.max_pooled),
            Tensor("squares", FP32, ("module_tables",), Access.MUTATE, doc="by a table's index"),
            Scalar("widest", doc="the largest width of any table"),
            Scalar("alignment", doc="a power of two that divides every width and output position"),
            fault,
        )
        doc = "For each of these tables, the sum of the squares of its rows' summed gradients."
        fixed = ("tables", "widest", "alignment")
        return (Entry("squared_norm", doc, arguments, workspace=True, fixed=fixed),)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.entries[0], [Kernel("square_runs"), Kernel("add_runs")], "id_count")


@dataclass(frozen=True)
class RuleKernel(Variant):
    """A kernel that runs methods of a spec. Its template is named after the main one."""

    operator: ClassVar[str] = "embedding"

    optimizer: Optimizer
    weights: DType

    @property
    def name(self) -> str:
        plain = spec.parsed(self.optimizer.rule)
        parts = [self.template, self.optimizer.snake_name]
        for setting, declared_setting in zip(self.optimizer.settings, plain.settings, strict=True):
            if setting != declared_setting:
                parts.append(f"{identifier(setting.name)}_{'on' if setting.is_on else 'off'}")
        for switch, default in zip(self.optimizer.switches, plain.switches, strict=True):
            if switch != default:
                value = getattr(switch.value, "name", "on" if switch.value else "off")
                parts.append(identifier(f"{switch.name}_{value}").lower())
        parts.append(str(self.weights))
        for state in self.optimizer.states:
            if state not in plain.declared_states:
                parts.append(f"{identifier(state.name)}_{self.dtype_of(state)}")
        return "_".join(parts)

    @property
    def spec_file(self) -> Path | None:
        file = getattr(sys.modules.get(self.optimizer.rule.__module__), "__file__", None)
        return Path(file) if file else None

    @property
    def is_built_in(self) -> bool:
        return is_in_generator(self.optimizer.rule)

    @property
    def origin(self) -> str:
        """A user's module is left out, since its name depends on how it was run."""
        name, module = identifier(self.optimizer.name), self.optimizer.rule.__module__
        return f"{module}.{name}" if self.is_built_in else f"the spec {name}"

    @property
    def program(self) -> Program:
        return compile_program(self.optimizer, self.template)

    @property
    def plan_words(self) -> int:
        """What a Triton kernel keeps for each table: a seed, and the values that its rows share."""
        return 1 + len(self.program.exported)

    @property
    def tile_size(self) -> int:
        return TritonSpeller(self.program).tile_size(self.program.methods[self.template])

    @property
    def row_states(self) -> list[State]:
        return [state for state in self.optimizer.states if state.is_per_row]

    @property
    def element_states(self) -> list[State]:
        return [state for state in self.optimizer.states if not state.is_per_row]

    def dtype_of(self, state: State) -> DType:
        return state.dtype(self.weights)

    def argument_for(self, state: State) -> str:
        return state_argument(state)

    def state_arguments(self, states: Sequence[State], access: Access) -> Iterator[Tensor]:
        for state in states:
            size = "row_count" if state.is_per_row else "weight_count"
            yield Tensor(self.argument_for(state), self.dtype_of(state), (size,), access)

    def settings_argument(self, access: Access) -> Tensor:
        shape = ("module_tables", len(self.optimizer.settings))
        doc = "the optimizer's numbers, by a table's index"
        columns = tuple(
            Column(each.name, each.default, _setting_doc(each)) for each in self.optimizer.settings
        )
        return Tensor("settings", FP64, shape, access, doc=doc, columns=columns)


@dataclass(frozen=True)
class Update(RuleKernel):
    template = "update"

    gradient: DType = FP32
    max_pooled: bool = False

    @property
    def name(self) -> str:
        return super().name + _gradient_suffix(self.gradient, self.max_pooled)

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments: tuple[Argument, ...] = (
            Tensor("weights", self.weights, ("weight_count",), Access.MUTATE),
            *self.state_arguments(self.optimizer.states, Access.MUTATE),
            Tensor.of(TABLE, "tables", "table_count"),
            self.settings_argument(Access.READ),
            Tensor("clock", INT64, (2,), Access.MUTATE, doc="the step count and rounding seed"),
            Tensor("receipt", INT64, (1,), Access.MUTATE, doc="every launch stores `ticket` here"),
            *_run_arguments(self.gradient, self.max_pooled),
            Tensor("factors", FP32, ("module_tables",), optional=True, doc="scale the gradients"),
            Tensor("row_ids", INT64, ("row_count",), optional=True, doc="each cached row's id"),
            FAULT_ARGUMENT,
            Scalar("row_count"),
            Scalar("widest", doc="the largest width of any table"),
            Scalar("alignment", doc="a power of two that divides every width and output position"),
            Scalar("advance", INT32, doc="added to the step count first"),
            Scalar("stochastic", BOOL, doc="whether narrow results are rounded at random"),
            Scalar("ticket", doc="lets the host learn from `receipt` whether this launch happened"),
        )
        fixed = (
            *("weights", *map(self.argument_for, self.optimizer.states), "tables", "settings"),
            *("clock", "receipt", "fault", "row_count", "widest", "alignment", "advance"),
        )
        doc = "Sum the gradients of each row that the entries name, and update it once."
        return (Entry("update", doc, arguments, workspace=True, fixed=fixed),)

    @property
    def pipeline(self) -> Pipeline:
        kernels = [Kernel("plan_update", on_every_core=False), Kernel("update_runs")]
        words = f"table_count * {self.plan_words}"
        return Pipeline(self.entries[0], kernels, words, self.tile_size)


@dataclass(frozen=True)
class ReadScale(RuleKernel):
    template = "read_scale"

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments: tuple[Argument, ...] = (
            Tensor.of(SEGMENT, "segments", "segment_count"),
            *self.state_arguments(self.row_states, Access.READ),
            Tensor("first_rows", INT64, ("module_tables",), doc="in the states; -1 if frozen"),
            self.settings_argument(Access.READ),
            Tensor("clock", INT64, (2,), doc="the step count and rounding seed"),
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",)),
            Tensor("scales", FP32, ("id_count",), Access.MUTATE),
            Scalar("batch"),
        )
        doc = "For each id in range, the factor by which the coming step's lookup reads its row."
        return (Entry("read_scale", doc, arguments),)

    @property
    def pipeline(self) -> Pipeline:
        kernels = [Kernel("plan_scales", on_every_core=False), Kernel("scale_ids")]
        return Pipeline(self.entries[0], kernels, f"segment_count * {self.plan_words}")


@dataclass(frozen=True)
class Sweep(RuleKernel):
    template = "sweep"

    @property
    def entries(self) -> tuple[Entry, ...]:
        swept = "the step at which each table was last swept"
        arguments: tuple[Argument, ...] = (
            Tensor("weights", self.weights, ("weight_count",), Access.MUTATE),
            *self.state_arguments(self.optimizer.states, Access.MUTATE),
            Tensor.of(TABLE, "tables", "table_count"),
            self.settings_argument(Access.MUTATE),
            Tensor("clock", INT64, (2,), doc="the step count and rounding seed"),
            Tensor("swept", INT64, ("module_tables",), Access.MUTATE, doc=swept),
            Tensor("row_ids", INT64, ("row_count",), optional=True, doc="each cached row's id"),
            FAULT_ARGUMENT,
            Scalar("row_count"),
            Scalar("stochastic", BOOL, doc="whether narrow results are rounded at random"),
        )
        doc = "Visit every row of each table whose sweep is due before the coming step, once."
        return (Entry("sweep", doc, arguments, workspace=True),)

    @property
    def pipeline(self) -> Pipeline:
        kernels = [
            Kernel("plan_sweep", on_every_core=False),
            Kernel("sweep_tables"),
            Kernel("finish_sweep", on_every_core=False),
        ]
        maxima = len(self.program.methods["sweep"].largest)
        words = f"table_count * ({self.plan_words} + cores * {maxima})"
        return Pipeline(self.entries[0], kernels, words, self.tile_size)


def state_argument(state: State) -> str:
    return f"{identifier(state.name)}_state"


def _setting_doc(setting: Setting) -> str:
    if setting.is_state:
        return "a state, which starts at 0"
    if not setting.is_on:
        return "not read by this variant"
    return "has no default" if setting.default is None else f"by default {setting.default}"


def _run_arguments(gradient: DType, max_pooled: bool) -> Iterator[Tensor]:
    """What a kernel needs to sum the gradients of each row."""
    yield Tensor("entries", INT64, ("id_count",), doc="sorted")
    yield Tensor("routes", INT64, ("id_count",), optional=True)
    yield Tensor("gradient", gradient, ("gradient_count",), flat=True)
    if max_pooled:
        yield Tensor("winners", INT32, ("gradient_count",))


def _gradient_suffix(gradient: DType, max_pooled: bool = False) -> str:
    pooling = "_max" if max_pooled else ""
    return pooling if gradient is FP32 else f"{pooling}_from_{gradient}"


@spec.optimizer
class Accumulate:
    """Run over a buffer of zeros, this leaves an ordinary dense gradient in it."""

    def update(self, w: spec.Value, g: spec.Value) -> spec.Value:
        return w + g


def variants(selection: Selection) -> Iterator[Variant]:
    yield Sort()
    yield SquaredNorm()
    for dtype in (*selection.weights_dtypes, *[FP8] * selection.has_fp8_tables):
        yield Lookup(dtype)
        yield SampleGradient(dtype)
        gradients = () if dtype is FP8 else (spec.parsed(Accumulate),)
        for optimizer in (*selection.optimizers, *gradients):
            for kind in (Update, ReadScale, Sweep):
                if kind.template in kernels_of(optimizer):
                    yield kind(optimizer, dtype)


def is_prebuilt(variant: Variant) -> bool:
    if isinstance(variant, SampleGradient):
        return variant.weights is FP32
    if not isinstance(variant, RuleKernel):
        return True
    common = ("SGD", "Adagrad", "Adam", "Accumulate") if variant.weights is FP32 else ()
    return variant.optimizer.name in ("RowwiseAdagrad", *common)


OPERATOR = Operator(
    "embedding",
    "Table-batched embeddings with fused optimizers.",
    variants,
    is_prebuilt,
    takes_optimizers=True,
)
