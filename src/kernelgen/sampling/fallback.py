"""The sampling kernels' entries in plain torch, for a backend whose toolchain is unsupported."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.operators.sampling.chain import ChainFault, ChainSampler
from kernelgen.genscript.operators.sampling.plain import HIGHEST_CODES, FaultCode
from kernelgen.genscript.operators.sampling.processing import Processing
from kernelgen.runtime.faults import report_first
from kernelgen.sampling.evaluation import Evaluation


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
    """Weights relative to the largest, which of them the filters keep, and the fault codes."""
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
    is_likely = weights >= (_setting(call, "min_p") if "min_p" in call else 0)
    shared_out = weights * is_likely if call.get("min_p_first") else weights
    shared_out = shared_out.gather(1, order) * (True if joint else ordered >= cutoff)
    running = shared_out.cumsum(1)
    last = (running < p * running[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
    cutoff = torch.where(p < 1, cutoff.maximum(ordered.gather(1, last)), cutoff)
    kept = is_likely & (values >= cutoff) & (values > (-math.inf if logits else 0))
    return weights, kept, _fault_codes(call, values, top)


def _mix(seed: Tensor, value: Tensor | int) -> Tensor:
    """SplitMix64, as in templates/common/rounding.h. The masks make the shifts unsigned."""
    x = seed + (value + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ (x >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31) & (2**33 - 1)


def _keys(call: Mapping[str, Any], positions: Tensor) -> Tensor:
    """The source of each draw's randomness."""
    key = torch.zeros_like(positions)
    for name in "seed", "offset":
        own = call[name]
        key = _mix(key, key.new_full((1,), call[f"shared_{name}"]) if own is None else own)
    has_own_seeds = call["seed"] is not None and len(call["seed"]) > 1
    return _mix(key, 0 if has_own_seeds else positions)


def _uniform(keys: Tensor, count: int) -> Tensor:
    noise = _mix(keys[:, None], torch.arange(count, device=keys.device))
    return ((noise >> 1) & (2**63 - 1) | 1).float() * (2.0**-63 * (1 - 2.0**-24))


def _rows_asked(call: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The row that each draw names, and whether it exists."""
    tokens, indices = call["tokens"], call["indices"]
    asked = torch.arange(len(tokens), device=tokens.device) if indices is None else indices.long()
    return asked, (asked >= 0) & (asked < len(call["values"]))


def _of_draws(call: Mapping[str, Any], matrix: Tensor, missing: float = 0) -> Tensor:
    """Each draw's row. One whose row does not exist gets `missing`."""
    asked, is_row = _rows_asked(call)
    added = matrix.new_full((1, matrix.shape[1]), missing)
    return torch.cat([matrix, added])[asked.where(is_row, len(matrix))]


def _pick(call: Mapping[str, Any], weights: Tensor, kept: Tensor) -> Tensor:
    """Writes the tokens, and gives whether each is a real draw."""
    tokens, greedy = call["tokens"], _setting(call, "temperature") == 0
    weights, kept, greedy = (_of_draws(call, each) for each in (weights, kept, greedy))
    keys = _keys(call, torch.arange(len(tokens), device=tokens.device))
    waits = -torch.log1p(-_uniform(keys, weights.shape[1]))
    tokens.copy_(torch.where(kept, weights / torch.where(greedy, 1, waits), -1).argmax(1))
    if call["valid"] is not None:
        call["valid"].copy_(kept.any(1))
    return kept.any(1)


def _report(call: Mapping[str, Any], codes: Tensor, got: Tensor) -> None:
    """Takes columns with each row's code, and the value that its message shows."""
    (rows, size), (asked, is_row) = call["values"].shape, _rows_asked(call)
    positions = asked.where(is_row, torch.arange(len(asked), device=asked.device))
    bad_indices = (~is_row) * FaultCode.BAD_INDEX.value
    report_first(call["fault"], bad_indices, rows, positions, asked)
    codes, got = _of_draws(call, codes)[:, 0], _of_draws(call, got)[:, 0]
    report_first(call["fault"], codes, size, positions, got)


def _draw(entry: str, **call: Any) -> None:
    weights, kept, codes = _kept_weights(call, call["joint"])
    _pick(call, weights, kept & (codes == 0))
    if highest_code := HIGHEST_CODES[entry]:
        _report(call, codes.where(codes <= int(highest_code), 0), codes)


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


def processed_draw(processing: Processing, **call: Any) -> None:
    raw, evaluation = call["values"].float(), Evaluation(processing.processor, call)
    call |= {"values": (logits := evaluation[processing.processor.result]), "logits": True}
    weights, kept, codes = _kept_weights(call, joint=False)
    got = torch.zeros_like(codes)
    for name, is_broken, value in reversed(list(evaluation.faults())):
        codes = codes.masked_fill(is_broken, processing.fault_codes[name].value)
        got = torch.where(is_broken, value, got)
    is_valid = _pick(call, weights, kept & (codes == 0))
    if call["valid"] is None:
        _report(call, codes, got)

    temperature = _setting(call, "temperature")
    scores = torch.where(temperature == 0, logits, (logits / temperature).where(kept, -math.inf))
    scores = scores.masked_fill(codes != 0, math.nan)
    if call["scores"] is not None:
        call["scores"].copy_(_of_draws(call, scores, math.nan))
    if call["logprobs"] is not None:
        _write_logprobs(call, raw if call["reports_raw"] else scores, is_valid)


def _write_logprobs(call: Mapping[str, Any], logits: Tensor, is_valid: Tensor) -> None:
    count = call["top_count"]
    logits = torch.nn.functional.pad(_of_draws(call, logits, math.nan), (0, count), value=-math.inf)
    logprobs = logits.log_softmax(1)
    drawn = logprobs.gather(1, call["tokens"].long()[:, None])[:, 0]
    call["logprobs"].copy_(drawn.where(is_valid, math.nan))
    tokens = logits.sort(dim=1, descending=True, stable=True).indices[:, :count]
    top = call["top_logprobs"].copy_(logprobs.gather(1, tokens))
    call["top_tokens"].copy_(tokens.where(top > -math.inf, -1))


def verify_chain(**call: Any) -> None:
    ids, target = call["draft_token_ids"].long(), call["target_probs"].float()
    (rows, drafts), size = ids.shape, target.shape[2]
    chains, places = (torch.arange(count, device=ids.device) for count in (rows, drafts + 1))
    is_token = (ids >= 0) & (ids < size)
    at = ids.where(is_token, 0)[..., None]
    draft = call["draft_probs"]
    draft = torch.zeros_like(target[:, 1:]).scatter_(2, at, 1) if draft is None else draft.float()
    uniform = _uniform(_mix(_keys(call, chains), ChainSampler.salt), drafts + size)
    wanted, offered = target.gather(2, at)[..., 0], draft.gather(2, at)[..., 0]
    is_accepted = is_token & (offered >= 0) & (uniform[:, :drafts] * offered < wanted)
    is_accepted &= wanted < math.inf
    last = is_accepted.cumprod(1).sum(1)

    draft = torch.nn.functional.pad(draft.where(is_token[..., None], 0), (0, 0, 0, 1))
    target, draft = target[chains, last], draft[chains, last]
    surplus = torch.maximum(target - draft, target * ChainSampler.trace)
    is_good = ((surplus >= 0) & (surplus < 2.0**64) & (draft >= 0)).all(1) & (surplus > 0).any(1)
    drawn = (surplus / -torch.log1p(-uniform[:, drafts:])).argmax(1).where(is_good, 0)
    tokens = torch.nn.functional.pad(ids, (0, 1)).scatter(1, last[:, None], drawn[:, None])
    call["tokens"].copy_(tokens.where(places <= last[:, None], -1))
    call["accepted"].copy_(is_accepted.sum(1))
    call["emitted"].copy_(last)
    for place, column in enumerate(ids.T):
        codes = (column >= size) * ChainFault.BAD_DRAFT.value
        report_first(call["fault"], codes, place, chains, column)
    report_first(call["fault"], ~is_good * ChainFault.BAD_PROBS.value, 0, chains, last)
