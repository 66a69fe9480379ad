"""The short causal convolution before the rule. For each channel, with W taps,

    y[t] = activation(bias + sum_j weight[j] x[t - W + 1 + j]) + residual[t].

A sequence's state is its window: its last W inputs, oldest first.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgen.genscript.arguments import Access, Argument, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FLOATS, FP32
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
from kernelgen.genscript.signatures import Choice, Result, Signature, SizeOf, TypeOf

MAX_WIDTH = 16  # No tile is shorter, so only the first of a sequence reads its window.
MAX_CHANNELS = MAX_SEQUENCES = 2**24
MAX_TOKENS = 2**30

PER_CHANNEL = ("batch", "tokens", "channels")
SILU = Scalar("silu", BOOL, doc="whether the convolution's activation is SiLU, and not none")

_LIMITS = (
    *PACKING_LIMITS,
    Limit(
        f"channels <= {MAX_CHANNELS}",
        f"x can have up to {MAX_CHANNELS:,} channels, got {{channels:,}}",
    ),
    Limit(
        f"batch * tokens <= {MAX_TOKENS}",
        f"x can have up to {MAX_TOKENS:,} tokens, got {{batch * tokens:,}}",
    ),
    Limit(
        f"sequences <= {MAX_SEQUENCES}",
        f"x can have up to {MAX_SEQUENCES:,} sequences, got {{sequences:,}}",
    ),
)


@dataclass(frozen=True)
class WithTaps(OverSequences):
    width: int

    @property
    def name(self) -> str:
        return f"{self.template}_{self.dtype}_w{self.width}"

    def _windows(self, name: str, access: Access) -> Tensor:
        shape = ("sequences", "channels", self.width)
        return Tensor(name, self.dtype, shape, access, optional=True)

    def _entry(self, doc: str, own: tuple[Argument, ...], workspace: bool = False) -> Entry:
        arguments = (
            Tensor("x", self.dtype, PER_CHANNEL, strided=True),
            Tensor("weight", FLOATS, ("channels", self.width)),
            Tensor("bias", FLOATS, ("channels",), optional=True),
            CU_SEQLENS,
            self._windows("initial_state", Access.READ),
            *own,
            FAULT_ARGUMENT,
            SILU,
        )
        limits = _LIMITS + (pool_limits("cache") if STATE_INDICES in own else ())
        return Entry(self.template, doc, arguments, workspace, limits=limits, derived=SEQUENCES)


@dataclass(frozen=True)
class Convolution(WithTaps):
    template = "convolution"

    @property
    def entries(self) -> tuple[Entry, ...]:
        pooled = ("slot_count", "channels", self.width)
        own = (
            Tensor("residual", self.dtype, PER_CHANNEL, optional=True, strided=True),
            self._windows("final_state", Access.MUTATE),
            Tensor("cache", self.dtype, pooled, Access.MUTATE, optional=True, strided=True),
            STATE_INDICES,
            Tensor("output", self.dtype, PER_CHANNEL, Access.OUTPUT),
        )
        return (self._entry("A causal convolution. A cache replaces both states.", own),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {CONVOLUTION: "convolution", CONVOLUTION_UPDATE: "convolution"}


@dataclass(frozen=True)
class ConvolutionBackward(WithTaps):
    template = "convolution_backward"

    @property
    def entries(self) -> tuple[Entry, ...]:
        own = (
            Tensor("d_output", self.dtype, PER_CHANNEL, strided=True),
            self._windows("d_final_state", Access.READ),
            self._windows("d_initial_state", Access.MUTATE),
            Tensor("d_x", self.dtype, PER_CHANNEL, Access.OUTPUT),
            Tensor("d_weight", FP32, ("channels", self.width), Access.OUTPUT),
            Tensor("d_bias", FP32, ("channels",), Access.OUTPUT),
        )
        doc = "The gradients of a causal convolution. The sizes alone set the order of each sum."
        return (self._entry(doc, own, workspace=True),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {CONVOLUTION_BACKWARD: "convolution_backward"}


_CHOICES: dict[str, Choice] = {
    "dtype": TypeOf("x", FLOATS),
    "width": SizeOf("weight", 1, MAX_WIDTH, "width"),
}
_INPUTS = ("x", "weight", "bias", "cu_seqlens")

CONVOLUTION = Signature(
    "causal_conv1d",
    Convolution,
    _CHOICES,
    parameters=(*_INPUTS, "residual", "initial_state", "silu", "keep_state"),
    results=(Result("output"), Result("final_state", flag="keep_state")),
    converted=("initial_state", "residual"),
    faults=FaultCode,
)
CONVOLUTION_UPDATE = Signature(
    "causal_conv1d_update",
    Convolution,
    _CHOICES,
    parameters=(*_INPUTS, "residual", "cache", "state_indices", "silu"),
    results=(Result("output"),),
    required=("cache",),
    converted=("residual",),
    faults=FaultCode,
)
CONVOLUTION_BACKWARD = Signature(
    "causal_conv1d_backward",
    ConvolutionBackward,
    _CHOICES,
    parameters=(*_INPUTS, "initial_state", "silu", "d_output", "d_final_state", "wants_state"),
    results=(
        *map(Result, ("d_x", "d_weight", "d_bias")),
        Result("d_initial_state", flag="wants_state"),
    ),
    converted=("initial_state",),
)
