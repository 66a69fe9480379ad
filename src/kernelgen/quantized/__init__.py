"""Embedding tables with quantized rows, for serving."""

from kernelgen.genscript.row_formats import FORMATS, Minifloat, RowFormat, Scaled
from kernelgen.quantized.bags import QuantizedEmbeddingBags
from kernelgen.quantized.convert import quantize
from kernelgen.quantized.serving.bags import ServingBags

__all__ = [
    "FORMATS",
    "Minifloat",
    "QuantizedEmbeddingBags",
    "RowFormat",
    "Scaled",
    "ServingBags",
    "quantize",
]
