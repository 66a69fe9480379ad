"""Token sampling."""

from collections.abc import Iterator

from kernelgen.genscript.operators.sampling.chain import ChainSampler
from kernelgen.genscript.operators.sampling.plain import DOC, Sampler
from kernelgen.genscript.operators.sampling.processing import ProcessingSampler
from kernelgen.genscript.variant import Operator, Selection, Variant

__all__ = ["OPERATOR", "ChainSampler", "ProcessingSampler", "Sampler"]


def variants(selection: Selection) -> Iterator[Variant]:
    for dtype in selection.weights_dtypes:
        yield from (Sampler(dtype), ProcessingSampler(dtype), ChainSampler(dtype))


OPERATOR = Operator(
    "sampling",
    DOC,
    variants,
    is_prebuilt=lambda variant: isinstance(variant, Sampler),
    for_spec=lambda definition: getattr(definition, "__sampling_operator__", None),
)
