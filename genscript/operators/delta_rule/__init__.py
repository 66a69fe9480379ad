"""A linear-attention layer between its projections: the rule, and what stands around it."""

from collections.abc import Iterator

from kernelgen.genscript.dtypes import BF16
from kernelgen.genscript.operators.delta_rule.convolution import Convolution, ConvolutionBackward
from kernelgen.genscript.operators.delta_rule.decoding import Decode
from kernelgen.genscript.operators.delta_rule.rule import (
    HOPPER,
    RULE,
    Backward,
    Chunked,
    Recurrent,
    StatePass,
    WithHopperKernel,
)
from kernelgen.genscript.operators.delta_rule.sequences import FaultCode
from kernelgen.genscript.variant import Operator, Selection, Variant

__all__ = [
    "HOPPER",
    "OPERATOR",
    "RULE",
    "Backward",
    "Chunked",
    "Convolution",
    "ConvolutionBackward",
    "Decode",
    "FaultCode",
    "Recurrent",
    "StatePass",
    "WithHopperKernel",
]


def variants(selection: Selection) -> Iterator[Variant]:
    """Those for Qwen's layers. Other sizes are rendered on first use."""
    for dtype in selection.weights_dtypes:
        for form in (Chunked, Recurrent, StatePass, Backward, Decode):
            yield form(dtype, 128, 128)
        yield Convolution(dtype, 4)
        yield ConvolutionBackward(dtype, 4)


def is_prebuilt(variant: Variant) -> bool:
    """All that `switch_transformers` calls for a model in bf16, so that it needs no compiler."""
    forms = Chunked | Recurrent | Backward | Convolution | ConvolutionBackward
    return isinstance(variant, forms) and variant.dtype is BF16


OPERATOR = Operator("delta_rule", "The gated delta rule.", variants, is_prebuilt)
