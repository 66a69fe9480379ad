"""Norms, an activation, a loss and a quantizer over the last axis. See docs/rowwise.md."""

from collections.abc import Callable
from typing import Any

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


def _shipped(function: Callable[..., Any]) -> Callable[..., Any]:
    shipped = spec.rowwise(function)
    shipped.__module__ = __name__  # where pickle looks for it
    return shipped


rms_norm = _shipped(row_operators.rms_norm)
add_rms_norm = _shipped(row_operators.add_rms_norm)
gated_rms_norm = _shipped(row_operators.gated_rms_norm)
layer_norm = _shipped(row_operators.layer_norm)
swiglu = _shipped(row_operators.swiglu)
cross_entropy = _shipped(row_operators.cross_entropy)
quantize_rows = _shipped(row_operators.quantize_rows)
