"""The gated delta rule, with flash-linear-attention's names and arguments."""

from kernelgen.delta_rule.convolution import causal_conv1d, causal_conv1d_update
from kernelgen.delta_rule.decoding import fused_gdn_decode
from kernelgen.delta_rule.functions import (
    check,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gated_delta_rule_update,
)
from kernelgen.delta_rule.state_pass import chunk_gated_delta_rule_fwd_h
from kernelgen.delta_rule.transformers import switch_transformers

chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "check",
    "chunk_gated_delta_rule",
    "chunk_gated_delta_rule_fwd_h",
    "chunk_gdn",
    "fused_gdn_decode",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_update",
    "fused_recurrent_gdn",
    "switch_transformers",
]
