"""Norms, an activation, a loss and a quantizer over the last axis. See docs/rowwise.md."""

from typing import TypeVar

from kernelgen import spec
from kernelgen.genscript import row_operators
from kernelgen.runtime.row_functions import check

__all__ = [
    "add_rms_norm",
    "check",
    "cross_entropy",
    "gated_rms_norm",
    "layer_norm",
    "quantize_rows",
    "rms_norm",
    "swiglu",
]

_Function = TypeVar("_Function")


def _shipped(function: _Function) -> _Function:
    function.__module__ = __name__  # where pickle looks for it
    return function


rms_norm = _shipped(spec.rowwise(row_operators.rms_norm))
add_rms_norm = _shipped(spec.rowwise(row_operators.add_rms_norm))
gated_rms_norm = _shipped(spec.rowwise(row_operators.gated_rms_norm))
layer_norm = _shipped(spec.rowwise(row_operators.layer_norm))
swiglu = _shipped(spec.rowwise(row_operators.swiglu))
cross_entropy = _shipped(spec.rowwise(row_operators.cross_entropy))
quantize_rows = _shipped(spec.rowwise(row_operators.quantize_rows))
