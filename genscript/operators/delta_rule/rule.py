"""The gated delta rule. For each value head, with a state S of shape [K, V], every token does

    S = exp(g) S;  d = beta (v - S^T k);  S = S + k d^T;  o = scale S^T q.

`Recurrent` does just that. `Chunked` solves for all the d of a chunk of tokens at once, so that the
work is matrix products. `StatePass` is the serial part of the chunked form alone, and
`Backward` gives the gradients of the whole rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from kernelgen.genscript.arguments import Access, Argument, Entry, Limit, Scalar, Size, Tensor
from kernelgen.genscript.backends import BACKENDS, CUDA, TRITON_TEMPLATES, Dialect, TritonTraits
from kernelgen.genscript.dtypes import BF16, BOOL, FLOATS, FP32, INT64, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.operators.delta_rule.sequences import (
    CU_SEQLENS,
    PACKING_LIMITS,
    SEQUENCES,
    STATE_INDICES,
    FaultCode,
    OverSequences,
    pool_limits,
)
from kernelgen.genscript.signatures import Choice, Option, Result, Signature, SizeOf, TypeOf
from kernelgen.genscript.variant import Implementation

MAX_HEAD_SIZE = 256
MAX_HEADS = 2**15  # so that the product of two head counts fits 32 bits
# Of sequences times heads, and of tokens times heads. Offsets are 64-bit, but not counts of tasks.
MAX_STATES = 2**24
MAX_ROWS = 2**31
CHUNK_SIZES = (16, 32, 64)
NORM_EPSILON = 1e-6
# exp of this is 0 in fp32. Raising lower gates to it keeps their sums finite and exact.
LOWEST_GATE = -128.0
# Below this, softplus is exp in fp32. A gate moves the rest of a lower input into the exponent of
# its rate, or a softplus that underflows could meet a rate that overflows.
SOFTPLUS_TAIL = -20.0


PER_TOKEN = ("batch", "tokens", "heads")

HOPPER = Implementation(
    "hopper/{operator}/{template}.cu.j2",
    backends=(CUDA,),
    targets=("sm_90",),
    applies=lambda variant: variant.suits_hopper and not variant.portable,
    row_alignment=16,
)
# One source reaches the matrix units of every accelerator.
TRITON = Implementation(
    TRITON_TEMPLATES,
    backends=tuple(backend for backend in BACKENDS.values() if backend.triton),
    is_compiled=False,
)


def rule_limits(values: str) -> tuple[Limit, ...]:
    """`values` is the name of the tensor that has the value heads."""
    return (
        Limit(f"heads <= {MAX_HEADS}", f"{values} can have up to {MAX_HEADS} heads, got {{heads}}"),
        Limit(
            "key_heads > 0 and heads % key_heads == 0",
            f"the {{heads}} heads of {values} must be a multiple of the {{key_heads}} of k",
        ),
        *PACKING_LIMITS,
        Limit(
            f"batch * tokens * heads <= {MAX_ROWS}",
            f"tokens times heads can be up to {MAX_ROWS:,}, got {{batch * tokens:,}} x {{heads:,}}",
        ),
        Limit(
            f"sequences * heads <= {MAX_STATES}",
            f"sequences times heads can be up to {MAX_STATES:,}, got {{sequences:,}} x {{heads:,}}",
        ),
    )


_LIMITS = rule_limits("v")


class Stripe(NamedTuple):
    """The value columns of a state that a Triton task keeps, and how many chunks it loads ahead."""

    columns: int
    stages: int


def _tile(size: int) -> int:
    """Triton's tiles are powers of two, and matrix units take no less than 16."""
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class DeltaRule(OverSequences):
    key_size: int
    value_size: int
    v_first: bool = False  # whether states are stored as [V, K]

    norm_epsilon = NORM_EPSILON
    lowest_gate = LOWEST_GATE
    softplus_tail = SOFTPLUS_TAIL

    @property
    def name(self) -> str:
        layout = "_v_first" * self.v_first
        return f"{self.template}_{self.dtype}_k{self.key_size}_v{self.value_size}{layout}"

    @property
    def state_dtype(self) -> DType:
        """The one answer that allocation, argument checks and every kernel read."""
        return self.dtype.accumulator

    @property
    def state_shape(self) -> tuple[int, int]:
        sizes = (self.key_size, self.value_size)
        return sizes[::-1] if self.v_first else sizes

    @property
    def state_strides(self) -> tuple[int, int]:
        """Along K and along V."""
        return (1, self.key_size) if self.v_first else (self.value_size, 1)

    @property
    def key_tile(self) -> int:
        return _tile(self.key_size)

    @property
    def value_tile(self) -> int:
        return _tile(self.value_size)

    @property
    def token_results(self) -> list[Tensor]:
        """What the kernel writes for each token, and sets to zero for padding."""
        written = (each for each in self.entries[0].tensors if each.access is not Access.READ)
        return [each for each in written if each.shape[:3] == PER_TOKEN]

    def block_of(self, size: int, triton: TritonTraits) -> int:
        """The part of a vector that a Triton task holds while it works within a chunk."""
        return min(_tile(size), triton.product_depth[self.dtype.size])

    def stripes(self, triton: TritonTraits) -> tuple[Stripe, Stripe]:
        """A narrow one and a wide one."""
        most_elements = triton.accumulator_elements[self.dtype.size]
        columns = min(64, self.value_tile, most_elements // self.key_tile)
        # Each stage holds a chunk in shared memory, of which many GPUs have only 99 KB.
        most_stages = 1 if self.key_tile * self.dtype.size > 256 else 2 if self.dtype is FP32 else 3
        stages = min(most_stages, triton.pipeline_stages)
        return Stripe(min(columns, 32), stages), Stripe(columns, min(stages, 2))

    def inverse_precision(self, triton: TritonTraits) -> str:
        """That of the products which invert a chunk's matrix. The inverse has the inputs' type."""
        return triton.bf16_precision if self.dtype is BF16 else triton.fp32_precision

    def _entry(
        self,
        doc: str,
        arguments: tuple[Argument, ...],
        limits: tuple[Limit, ...] = _LIMITS,
        **options: Any,
    ) -> Entry:
        return Entry(self.template, doc, arguments, limits=limits, derived=SEQUENCES, **options)

    def _rows(self, name: str, heads: str, size: int) -> Tensor:
        return Tensor(name, self.dtype, ("batch", "tokens", heads, size), strided=True)

    def _output(self, name: str, size: int) -> Tensor:
        return Tensor(name, self.dtype, (*PER_TOKEN, size), Access.OUTPUT)

    def _states(self, name: str, access: Access, count: Size = "sequences") -> Tensor:
        shape = (count, "heads", *self.state_shape)
        is_pool = count != "sequences"
        return Tensor(name, self.state_dtype, shape, access, optional=True, strided=is_pool)

    @property
    def _gates(self) -> tuple[Tensor, ...]:
        return (
            Tensor("g", FLOATS, PER_TOKEN, optional=True, strided=True),
            Tensor("beta", FLOATS, PER_TOKEN, optional=True, strided=True),
            Tensor("A_log", FLOATS, ("heads",), optional=True, doc="if `g` is the gate's input"),
            Tensor("dt_bias", FLOATS, ("heads",), optional=True),
        )

    @property
    def _settings(self) -> tuple[Scalar, ...]:
        return (
            Scalar("scale", FP32),
            Scalar("beta_limit", FP32, doc="unless 0, beta is this times the sigmoid of `beta`"),
            Scalar("normalize", BOOL, doc="whether q and k are divided by their lengths"),
        )

    def _rule_arguments(self, *own: Tensor) -> tuple[Argument, ...]:
        return (
            self._rows("q", "key_heads", self.key_size),
            self._rows("k", "key_heads", self.key_size),
            self._rows("v", "heads", self.value_size),
            *self._gates,
            CU_SEQLENS,
            self._states("initial_state", Access.READ),
            *own,
            FAULT_ARGUMENT,
            *self._settings,
        )

    @property
    def _results(self) -> tuple[Tensor, Tensor]:
        return self._states("final_state", Access.MUTATE), self._output("output", self.value_size)


@dataclass(frozen=True)
class WithHopperKernel(DeltaRule):
    """A form that is made of matrix products."""

    implementations = (HOPPER, TRITON)

    portable: bool = False  # rules the Hopper kernel out

    @property
    def name(self) -> str:
        return super().name + "_portable" * self.portable

    @property
    def suits_hopper(self) -> bool:
        """That kernel takes 16-bit values, and moves eight at a time."""
        return self.dtype.size == 2 and self.key_size % 8 == self.value_size % 8 == 0

    def fallback(self) -> Self:
        return replace(self, portable=True)


@dataclass(frozen=True)
class Chunked(WithHopperKernel):
    template = "chunked"

    @property
    def entries(self) -> tuple[Entry, ...]:
        doc = "Every token's output, computed a chunk of tokens at a time."
        return (self._entry(doc, self._rule_arguments(*self._results), workspace=True),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {RULE: "chunked"}


@dataclass(frozen=True)
class Recurrent(DeltaRule):
    """Decoding has no matrix products, so it keeps to compiled kernels, which launch sooner."""

    template = "recurrent"

    pool_dtype: DType = field(default=FP32, kw_only=True)

    @property
    def name(self) -> str:
        return super().name + f"_pool_{self.pool_dtype}" * (self.pool_dtype is not FP32)

    @property
    def state_dtype(self) -> DType:
        """A state is stored as its pool says, and rounded to that once a call."""
        return self.pool_dtype

    def value_lanes(self, dialect: Dialect) -> int:
        """How many of the 32 lanes that keep a wide stripe lie along its columns."""
        return dialect.array_registers // (32 if self.key_size > 128 else 16)

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments = self._rule_arguments(
            *self._results,
            self._states("state_pool", Access.MUTATE, "slot_count"),
            STATE_INDICES,
        )
        doc = "Every token's output, computed a token at a time. A pool replaces both states."
        limits = _LIMITS + pool_limits("state_pool")
        fixed = ("fault", "scale", "beta_limit", "normalize")
        return (self._entry(doc, arguments, limits, fixed=fixed),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {RULE: "recurrent", UPDATE: "recurrent"}


@dataclass(frozen=True)
class StatePass(WithHopperKernel):
    template = "state_pass"

    chunk_size: int = field(default=64, kw_only=True)

    @property
    def name(self) -> str:
        return f"{super().name}_chunk{self.chunk_size}"

    @property
    def suits_hopper(self) -> bool:
        return super().suits_hopper and self.chunk_size == 64

    @property
    def entries(self) -> tuple[Entry, ...]:
        chunk_ends = "cumulative chunk counts; if absent, each task computes its own"
        arguments = (
            self._rows("k", "key_heads", self.key_size),
            self._rows("w", "heads", self.key_size),
            self._rows("u", "heads", self.value_size),
            Tensor("g", FLOATS, PER_TOKEN, optional=True, strided=True, doc="summed in a chunk"),
            CU_SEQLENS,
            Tensor("chunk_ends", INT64, ("sequences",), optional=True, doc=chunk_ends),
            self._states("initial_state", Access.READ),
            self._states("final_state", Access.MUTATE),
            Tensor("h", self.dtype, ("batch", "chunks", "heads", *self.state_shape), Access.OUTPUT),
            Tensor(
                "v_new", self.dtype, (*PER_TOKEN, self.value_size), Access.MUTATE, optional=True
            ),
            FAULT_ARGUMENT,
            Scalar("chunks", doc="in each row of the batch"),
            Scalar("to_log2", FP32, doc="turns `g` into a logarithm to base 2"),
        )
        doc = "The state at the start of each chunk, and the values that each token writes."
        return (self._entry(doc, arguments, rule_limits("u")),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {STATE_PASS: "state_pass"}


@dataclass(frozen=True)
class Backward(WithHopperKernel):
    template = "backward"

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments = self._rule_arguments(
            self._rows("d_output", "heads", self.value_size),
            self._states("d_final_state", Access.READ),
            self._states("d_initial_state", Access.MUTATE),
            self._output("d_q", self.key_size),
            self._output("d_k", self.key_size),
            self._output("d_v", self.value_size),
            Tensor("d_g", FP32, PER_TOKEN, Access.OUTPUT),
            Tensor("d_beta", FP32, PER_TOKEN, Access.OUTPUT),
        )
        doc = "Gradients for each value head, and of the gates as the rule sees them."
        return (self._entry(doc, arguments, workspace=True),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {BACKWARD: "backward"}


def _choices(values: str = "v") -> dict[str, Choice]:
    return {
        "dtype": TypeOf("k", FLOATS),
        "key_size": SizeOf("k", 3, MAX_HEAD_SIZE, "head size"),
        "value_size": SizeOf(values, 3, MAX_HEAD_SIZE, "head size"),
        "v_first": Option("v_first"),
    }


def _chunked_or_recurrent(is_chunked: bool, **choices: Any) -> DeltaRule:
    return Chunked(**choices) if is_chunked else Recurrent(**choices)


_INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "cu_seqlens", "initial_state")
_SETTINGS = ("scale", "normalize", "beta_limit", "v_first")
_DEFAULT_SCALE = {"scale": "k.shape[3] ** -0.5"}

RULE = Signature(
    "delta_rule",
    _chunked_or_recurrent,
    _choices() | {"is_chunked": Option("is_chunked")},
    parameters=(*_INPUTS, *_SETTINGS, "is_chunked", "keep_state"),
    results=(Result("output"), Result("final_state", flag="keep_state")),
    converted=("initial_state",),
    defaults=_DEFAULT_SCALE,
    faults=FaultCode,
)
UPDATE = Signature(
    "delta_rule_update",
    Recurrent,
    _choices() | {"pool_dtype": TypeOf("state_pool", FLOATS)},
    parameters=(*_INPUTS, "state_pool", "state_indices", *_SETTINGS),
    results=(Result("output"),),
    required=("state_pool",),
    defaults=_DEFAULT_SCALE,
    faults=FaultCode,
)
BACKWARD = Signature(
    "delta_rule_backward",
    Backward,
    _choices(),
    parameters=(*_INPUTS, *_SETTINGS, "d_output", "d_final_state", "wants_state"),
    results=(
        *map(Result, ("d_q", "d_k", "d_v", "d_g", "d_beta")),
        Result("d_initial_state", flag="wants_state"),
    ),
    converted=("initial_state", "d_final_state"),
    defaults=_DEFAULT_SCALE,
)
STATE_PASS = Signature(
    "state_pass",
    StatePass,
    _choices("u")
    | {"chunk_size": Option("chunk_size", CHUNK_SIZES), "portable": Option("portable")},
    parameters=(
        *("k", "w", "u", "g", "cu_seqlens", "chunk_ends", "initial_state", "chunks", "to_log2"),
        *("v_first", "chunk_size", "portable", "keep_values", "keep_state"),
    ),
    results=(
        Result("h"),
        Result("v_new", flag="keep_values"),
        Result("final_state", flag="keep_state"),
    ),
    converted=("initial_state",),
    faults=FaultCode,
)
