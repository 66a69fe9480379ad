"""The sampling kernels' entries in plain torch, for a backend whose toolchain is unsupported."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _setting(call: Mapping[str, Any], name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A column with the setting of each row, whether it came as a tensor or as a shared number."""
    values: Tensor = call["values"]
    per_row: Tensor | None = call[name]
    if per_row is None:
        return values.new_full((len(values), 1), call[f"shared_{name}"], dtype=dtype)
    return per_row.to(dtype)[:, None]


def _kept_weights(call: Mapping[str, Any], joint: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Weights relative to the largest, which of them top-k and top-p keep, and the bad rows."""
    values, logits = call["values"].float(), call["logits"]
    temperature = _setting(call, "temperature")
    k, p = _setting(call, "top_k", torch.int64), _setting(call, "top_p")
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


def draw(tokens: Tensor, valid: Tensor | None, indices: Tensor | None, **call: Any) -> None:
    device, (rows, size), draws = tokens.device, call["values"].shape, len(tokens)
    weights, kept, bad = _kept_weights(call, call["joint"])
    min_p = _setting(call, "min_p")
    kept &= (weights >= min_p) & (min_p >= 0) & ~bad

    positions = torch.arange(draws, device=device)
    key = torch.zeros_like(positions)
    for name in "seed", "offset":
        own = call[name]
        key = _mix(key, key.new_full((1,), call[f"shared_{name}"]) if own is None else own)
    has_own_seeds = call["seed"] is not None and len(call["seed"]) > 1
    key = _mix(key, 0 if has_own_seeds else positions)
    noise = _mix(key[:, None], torch.arange(size, device=device))
    uniform = ((noise >> 1) & (2**63 - 1) | 1).float() * (2.0**-63 * (1 - 2.0**-24))
    waits = -torch.log1p(-uniform)

    # A draw whose row does not exist reads an added one that keeps nothing.
    source = positions if indices is None else indices.long()
    source = torch.where((source >= 0) & (source < rows), source, rows)
    weights, kept, greedy = (
        torch.cat([each, each.new_zeros(1, each.shape[1])])[source]
        for each in (weights, kept, _setting(call, "temperature") == 0)
    )
    if valid is not None:
        valid.copy_(kept.any(1))
    tokens.copy_(torch.where(kept, weights / torch.where(greedy, 1, waits), -1).argmax(1))


def filter_rows(output: Tensor, mask: bool, **call: Any) -> None:
    weights, kept, bad = _kept_weights(call, joint=False)
    if mask:
        rows = torch.where(kept, call["values"], -math.inf)
    else:
        rows = torch.where(kept, weights / (weights * kept).sum(1, keepdim=True), 0)
    output.copy_(rows.masked_fill(bad, math.nan))
