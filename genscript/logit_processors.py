"""The logit processors that `sampling.sample` has built in, written as a user's would be."""

import math

from kernelgen.genscript import spec
from kernelgen.genscript.rules.logit_spec import Bitmask, Counts, Sparse


def built_in(
    logits: spec.Rows,
    prompt_tokens: Counts,
    output_tokens: Counts,
    repetition_penalty: spec.PerRow,
    frequency_penalty: spec.PerRow,
    presence_penalty: spec.PerRow,
    logit_bias: Sparse,
    allowed_tokens: Counts,
    bitmask: Bitmask,
) -> spec.Value:
    """The masks come last, so that nothing can bring a token back."""
    is_positive = (repetition_penalty > 0) & (repetition_penalty < math.inf)
    spec.require(is_positive, "repetition_penalty must be finite and above 0", repetition_penalty)
    for name, penalty in ("frequency", frequency_penalty), ("presence", presence_penalty):
        spec.require(abs(penalty) < math.inf, f"{name}_penalty must be finite", penalty)

    biased = logits + logit_bias
    repeated = spec.where(biased > 0, biased / repetition_penalty, biased * repetition_penalty)
    scaled = spec.where(prompt_tokens + output_tokens > 0, repeated, biased)
    fine = frequency_penalty * output_tokens + presence_penalty * (output_tokens > 0)
    is_allowed = (allowed_tokens > 0) | (spec.sum(allowed_tokens) == 0)
    return spec.where(is_allowed & bitmask, scaled - fine, -math.inf)
