"""The sampling kernels' entries in plain torch, for a backend whose toolchain is unsupported."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.operators.sampling import HIGHEST_CODES, FaultCode
from kernelgen.runtime.faults import report_first


def _setting(call: Mapping[str, Any], name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A column with the setting of each row, whether it came as a tensor or as a shared number."""
    values: Tensor = call["values"]
    per_row: Tensor | None = call[name]
    if per_row is None:
        return values.new_full((len(values), 1), call[f"shared_{name}"], dtype=dtype)
    return per_row.to(dtype)[:, None]


def _fault_codes(call: Mapping[str, Any], values: Tensor, top: Tensor) -> Tensor:
    """A column that says why no token can be drawn from a row, and is 0 where one can."""
    temperature, top_p = _setting(call, "temperature"), _setting(call, "top_p")
    min_p = _setting(call, "min_p") if "min_p" in call else torch.zeros_like(top_p)
    nothing, too_large = (-math.inf, math.inf) if call["logits"] else (0, 2.0**64)
    is_good = {
        FaultCode.BAD_TEMPERATURE: (temperature >= 0) & temperature.isfinite(),
        FaultCode.BAD_TOP_K: _setting(call, "top_k", torch.int64) >= -1,
        FaultCode.BAD_TOP_P: (top_p >= 0) & (top_p <= 1),
        FaultCode.BAD_MIN_P: (min_p >= 0) & (min_p <= 1),
        FaultCode.BAD_ROW: (top < too_large) & (values.amin(1, keepdim=True) >= nothing),
        FaultCode.EMPTY_ROW: top > nothing,
    }
    codes = torch.zeros_like(top, dtype=torch.int64)
    for code in reversed(is_good):
        codes = codes.where(is_good[code], code.value)
    return codes


def _kept_weights(call: Mapping[str, Any], joint: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Weights relative to the largest, which of them top-k and top-p keep, and the fault codes."""
    values, logits = call["values"].float(), call["logits"]
    temperature = _setting(call, "temperature")
    k, p = _setting(call, "top_k", torch.int64), _setting(call, "top_p")
    top = values.amax(1, keepdim=True)
    if logits:
        weights = torch.where(values == top, 1, ((values - top) / temperature.abs()).exp())
    else:
        weights = values / top
    ordered, order = values.sort(1, descending=True)
    size = values.shape[1]
    cutoff = ordered.gather(1, torch.where((k > 0) & (k < size), k, size) - 1)
    shared_out = weights.gather(1, order) * (True if joint else ordered >= cutoff)
    running = shared_out.cumsum(1)
    last = (running < p * running[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    cutoff = torch.where(p < 1, cutoff.maximum(ordered.gather(1, last)), cutoff)
    kept = (values >= cutoff) & (values > (-math.inf if logits else 0))
    return weights, kept, _fault_codes(call, values, top)


def _mix(seed: Tensor, value: Tensor | int) -> Tensor:
    """SplitMix64, as in templates/common/rounding.h. The masks make the shifts unsigned."""
    x = seed + (value + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ (x >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31) & (2**33 - 1)


def _draw(
    entry: str, tokens: Tensor, valid: Tensor | None, indices: Tensor | None, **call: Any
) -> None:
    device, (rows, size), draws = tokens.device, call["values"].shape, len(tokens)
    weights, kept, codes = _kept_weights(call, call["joint"])
    kept &= (weights >= _setting(call, "min_p")) & (codes == 0)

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
    asked = positions if indices is None else indices.long()
    is_row = (asked >= 0) & (asked < rows)
    weights, kept, codes, greedy = (
        torch.cat([each, each.new_zeros(1, each.shape[1])])[asked.where(is_row, rows)]
        for each in (weights, kept, codes, _setting(call, "temperature") == 0)
    )
    if highest_code := HIGHEST_CODES[entry]:
        codes = codes[:, 0].where(is_row, FaultCode.BAD_INDEX.value)
        codes = codes.where(codes <= int(highest_code), 0)
        report_first(call["fault"], codes, rows, asked.where(is_row, positions), asked)
    if valid is not None:
        valid.copy_(kept.any(1))
    tokens.copy_(torch.where(kept, weights / torch.where(greedy, 1, waits), -1).argmax(1))


draw = partial(_draw, "draw")
checked_draw = partial(_draw, "checked_draw")
strict_draw = partial(_draw, "strict_draw")


def filter_rows(output: Tensor, mask: bool, **call: Any) -> None:
    weights, kept, codes = _kept_weights(call, joint=False)
    if mask:
        rows = torch.where(kept, call["values"], -math.inf)
    else:
        rows = torch.where(kept, weights / (weights * kept).sum(1, keepdim=True), 0)
    output.copy_(rows.masked_fill((codes != 0) & (codes != FaultCode.EMPTY_ROW.value), math.nan))
