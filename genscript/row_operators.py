"""The row operators that `kernelgen.rowwise` ships. Each is written as a user would write it."""

import math
from collections.abc import Callable

from kernelgen.genscript import spec
from kernelgen.genscript.spec import Columns, PerRow, Rows, Value


def rms_norm(x: Rows, weight: Columns | None = None, eps: float = 1e-6) -> Value:
    """Each row over its root mean square, times `weight`."""
    normalised = x * spec.rsqrt(spec.mean(x * x) + eps)
    return normalised if weight is None else normalised * weight


def add_rms_norm(
    x: Rows, residual: Rows, weight: Columns | None = None, eps: float = 1e-6
) -> tuple[Value, Value]:
    """The RMSNorm of `x + residual`, and that sum in the type of `residual`."""
    total = x + residual
    return rms_norm(total, weight, eps), total.to(residual)


def gated_rms_norm(
    x: Rows,
    gate: Rows,
    weight: Columns | None = None,
    eps: float = 1e-6,
    norm_before_gate: bool = True,
) -> Value:
    """`rms_norm(x) * silu(gate)`, or else `rms_norm(x * silu(gate))`."""
    opening = gate * spec.sigmoid(gate)
    if norm_before_gate:
        return rms_norm(x, weight, eps) * opening
    return rms_norm(x * opening, weight, eps)


def layer_norm(
    x: Rows, weight: Columns | None = None, bias: Columns | None = None, eps: float = 1e-5
) -> Value:
    """Each row with a mean of 0 and a variance of 1, times `weight`, plus `bias`."""
    scaled = rms_norm(x - spec.mean(x), weight, eps)
    return scaled if bias is None else scaled + bias


def swiglu(gate: Rows, up: Rows) -> Value:
    """`silu(gate) * up`."""
    return gate * spec.sigmoid(gate) * up


def cross_entropy(logits: Rows, labels: PerRow, ignore_index: int = -100) -> Value:
    """Each row's loss. It is 0 where the label is `ignore_index`."""
    largest = spec.detach(spec.max(logits))
    picked = spec.sum(spec.where(spec.column == labels, logits, 0))
    loss = spec.log(spec.sum(spec.exp(logits - largest))) - (picked - largest)
    is_column = (labels >= 0) & (labels < spec.width) & (labels == spec.floor(labels))
    is_ignored = labels == ignore_index
    is_valid = is_column | is_ignored
    spec.require(is_valid, "a label must be a column of logits or ignore_index", labels, IndexError)
    # On an accelerator the error comes later, so until then the row must not look right.
    return spec.where(is_ignored, 0, loss * spec.where(is_valid, 1, math.nan))


def quantize_rows(x: Rows, fp8: bool = False) -> tuple[Value, Value]:
    """int8 or fp8 codes, and a scale for each row: `x` is near `codes * scale[..., None]`."""
    largest = spec.detach(spec.max(abs(x)))
    scale = spec.maximum(largest / (448 if fp8 else 127), 2.0**-126)  # a row may be all zeros
    return (x / scale).to("fp8") if fp8 else spec.round(x / scale).to("int8"), scale


BUILT_IN: tuple[Callable[..., object], ...] = (
    *(rms_norm, add_rms_norm, gated_rms_norm, layer_norm),
    *(swiglu, cross_entropy, quantize_rows),
)
