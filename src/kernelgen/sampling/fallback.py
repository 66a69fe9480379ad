"""The sampling kernels' entries in plain torch, for a backend whose toolchain is unsupported."""

import math

import torch
from torch import Tensor

from kernelgen.runtime.checks import check, check_any

_INDICES = (torch.int32, torch.int64)


def _column(name: str, per_row: Tensor | None, shared: float, values: Tensor) -> Tensor:
    dtypes = _INDICES if name == "top_k" else (torch.float32,)
    check_any(per_row, name, dtypes, values.device, values.shape[:1])
    if per_row is None:
        return values.new_full((len(values), 1), shared, dtype=dtypes[-1])
    return per_row.to(dtypes[-1])[:, None]


def _kept_weights(
    values: Tensor, logits: bool, temperature: Tensor, k: Tensor, p: Tensor, joint: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights relative to the largest, which of them top-k and top-p keep, and the bad rows."""
    values = values.float()
    top = values.amax(1, keepdim=True)
    good = (temperature >= 0) & temperature.isfinite() & (k >= 0) & (p >= 0) & (p <= 1)
    if logits:
        good &= top < math.inf
        weights = torch.where(values == top, 1, ((values - top) / temperature.abs()).exp())
    else:
        good &= (top < 2.0**64) & (values.amin(1, keepdim=True) >= 0)
        weights = values / top
    ordered, order = values.sort(1, descending=True)
    size = values.shape[1]
    cutoff = ordered.gather(1, torch.where((k > 0) & (k < size), k, size) - 1)
    shared_out = weights.gather(1, order) * (True if joint else ordered >= cutoff)
    running = shared_out.cumsum(1)
    last = (running < p * running[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    cutoff = torch.where(p < 1, cutoff.maximum(ordered.gather(1, last)), cutoff)
    return weights, (values >= cutoff) & (values > (-math.inf if logits else 0)), ~good


def _mix(seed: Tensor, value: Tensor | int) -> Tensor:
    """SplitMix64, as in templates/common/rounding.h. The masks make the shifts unsigned."""
    x = seed + (value + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ (x >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31) & (2**33 - 1)


def draw(
    values: Tensor,
    logits: bool,
    temperature: Tensor | None,
    shared_temperature: float,
    top_k: Tensor | None,
    shared_top_k: int,
    top_p: Tensor | None,
    shared_top_p: float,
    min_p: Tensor | None,
    shared_min_p: float,
    joint: bool,
    tokens: Tensor,
    valid: Tensor | None,
    indices: Tensor | None,
    seed: Tensor | None,
    shared_seed: int,
    offset: Tensor | None,
    shared_offset: int,
) -> None:
    device, (rows, size), draws = values.device, values.shape, len(tokens)
    check_any(indices, "indices", _INDICES, device, (draws,))
    temperature = _column("temperature", temperature, shared_temperature, values)
    top_k = _column("top_k", top_k, shared_top_k, values)
    top_p = _column("top_p", top_p, shared_top_p, values)
    min_p = _column("min_p", min_p, shared_min_p, values)
    weights, kept, bad = _kept_weights(values, logits, temperature, top_k, top_p, joint)
    kept &= (weights >= min_p) & (min_p >= 0) & ~bad

    positions = torch.arange(draws, device=device)
    key = torch.zeros_like(positions)
    for name, own, shared in (("seed", seed, shared_seed), ("offset", offset, shared_offset)):
        check(own, name, torch.int64, device, () if own is None else own.shape)
        key = _mix(key, key.new_full((1,), shared) if own is None else own)
    key = _mix(key, 0 if seed is not None and len(seed) > 1 else positions)
    noise = _mix(key[:, None], torch.arange(size, device=device))
    uniform = ((noise >> 1) & (2**63 - 1) | 1).float() * (2.0**-63 * (1 - 2.0**-24))
    waits = -torch.log1p(-uniform)

    # A draw whose row does not exist reads an added one that keeps nothing.
    source = positions if indices is None else indices.long()
    source = torch.where((source >= 0) & (source < rows), source, rows)
    weights, kept, greedy = (
        torch.cat([each, each.new_zeros(1, each.shape[1])])[source]
        for each in (weights, kept, temperature == 0)
    )
    if valid is not None:
        valid.copy_(kept.any(1))
    tokens.copy_(torch.where(kept, weights / torch.where(greedy, 1, waits), -1).argmax(1))


def filter_to(
    dtype: torch.dtype,
    values: Tensor,
    logits: bool,
    temperature: Tensor | None,
    shared_temperature: float,
    top_k: Tensor | None,
    shared_top_k: int,
    top_p: Tensor | None,
    shared_top_p: float,
    mask: bool,
) -> Tensor:
    temperature = _column("temperature", temperature, shared_temperature, values)
    top_k = _column("top_k", top_k, shared_top_k, values)
    top_p = _column("top_p", top_p, shared_top_p, values)
    weights, kept, bad = _kept_weights(values, logits, temperature, top_k, top_p, joint=False)
    if mask:
        output = torch.where(kept, values, -math.inf)
    else:
        output = torch.where(kept, weights / (weights * kept).sum(1, keepdim=True), 0)
    return output.masked_fill(bad, math.nan).to(dtype).contiguous()
