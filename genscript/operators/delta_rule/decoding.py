"""A decoding step of the whole layer between its projections: convolution, gates, rule and norm."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelgen.genscript.arguments import Access, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FLOATS, FP32, INDICES
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.operators.delta_rule.convolution import MAX_WIDTH, PER_CHANNEL, SILU
from kernelgen.genscript.operators.delta_rule.rule import MAX_HEAD_SIZE, Recurrent, rule_limits
from kernelgen.genscript.operators.delta_rule.sequences import (
    CU_SEQLENS,
    MAX_INDICES,
    STATE_INDICES,
    FaultCode,
    pool_limits,
)
from kernelgen.genscript.signatures import Option, Result, Signature, SizeOf, TypeOf


@dataclass(frozen=True)
class Decode(Recurrent):
    """A task is a key head with all its value heads, since they share the windows of q and k."""

    template = "decode"

    width: int = field(default=4, kw_only=True)

    @property
    def name(self) -> str:
        return f"{super().name}_w{self.width}"

    @property
    def entries(self) -> tuple[Entry, ...]:
        pool, windows = ("slot_count", "heads", *self.state_shape), ("channels", self.width)
        snapshots = "the slot for the states after each token; then no other slot is written"
        arguments: tuple[Tensor | Scalar, ...] = (
            Tensor("x", self.dtype, PER_CHANNEL, strided=True, doc="q, k and v, side by side"),
            self._rows("z", "heads", self.value_size),
            *self._gates,
            Tensor("conv_weight", FLOATS, windows),
            Tensor("conv_bias", FLOATS, ("channels",), optional=True),
            Tensor("norm_weight", FLOATS, (self.value_size,), optional=True),
            CU_SEQLENS,
            Tensor("state_pool", self.state_dtype, pool, Access.MUTATE, strided=True),
            Tensor("conv_pool", self.dtype, ("slot_count", *windows), Access.MUTATE, strided=True),
            STATE_INDICES,
            Tensor("snapshot_indices", INDICES, ("batch", "tokens"), optional=True, doc=snapshots),
            self._output("output", self.value_size),
            FAULT_ARGUMENT,
            Scalar("key_heads"),
            *self._settings,
            Scalar("norm_eps", FP32),
            SILU,
            Scalar("sigmoid_gate", BOOL, doc="whether the norm's gate is a sigmoid, and not SiLU"),
        )
        limits = (
            Limit(
                f"channels == key_heads * {2 * self.key_size} + heads * {self.value_size}",
                f"the {{channels}} channels of x must be q and k in heads of {self.key_size}, and "
                f"then v in {{heads}} heads of {self.value_size}",
            ),
            *rule_limits("z"),
            *pool_limits("state_pool"),
            Limit(
                f"snapshot_indices is None or batch * tokens <= {MAX_INDICES}",
                f"snapshot_indices can name up to {MAX_INDICES:,} slots, got {{batch * tokens:,}}",
            ),
        )
        doc = "The layer's outputs for a few tokens a sequence. Both pools are updated in place."
        return (self._entry(doc, arguments, limits),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {DECODE: "decode"}


def _decode(rows: int, columns: int, v_first: bool, **choices: Any) -> Decode:
    key_size, value_size = (columns, rows) if v_first else (rows, columns)
    return Decode(key_size=key_size, value_size=value_size, v_first=v_first, **choices)


DECODE = Signature(
    "gdn_decode",
    _decode,
    {
        "dtype": TypeOf("x", FLOATS),
        "pool_dtype": TypeOf("state_pool", FLOATS),
        "rows": SizeOf("state_pool", 2, MAX_HEAD_SIZE, "head size"),
        "columns": SizeOf("state_pool", 3, MAX_HEAD_SIZE, "head size"),
        "width": SizeOf("conv_weight", 1, MAX_WIDTH, "width"),
        "v_first": Option("v_first"),
    },
    parameters=(
        *("x", "z", "g", "beta", "A_log", "dt_bias", "conv_weight", "conv_bias", "norm_weight"),
        *("cu_seqlens", "state_pool", "conv_pool", "state_indices", "snapshot_indices"),
        *("key_heads", "scale", "normalize", "beta_limit", "norm_eps", "silu", "sigmoid_gate"),
        "v_first",
    ),
    results=(Result("output"),),
    converted=("z",),
    faults=FaultCode,
)
