from kernelgen import spec


@spec.rowwise
def unit_norm(x: spec.Rows, gain: spec.Columns, eps: float = 1e-6) -> spec.Value:
    """Each row at a length of 1, times `gain`."""
    return x * spec.rsqrt(spec.sum(x * x) + eps) * gain
