"""Sampling as a careful user writes it in torch: the peer wherever FlashInfer is not."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """Each setting is None, a number, or a column with one for each row."""

    logits: bool
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    joint: bool = False
    largest_k: int = 0  # a server knows this without asking the device


def _weights(values: Tensor, rule: Rule) -> Tensor:
    if not rule.logits:
        return values.float()
    if rule.temperature is not None:
        values = values.float() / rule.temperature
    return values.softmax(1, dtype=torch.float32)


def _kth(ordered: Tensor, k: Tensor | int) -> Tensor:
    return ordered.gather(1, k - 1) if isinstance(k, Tensor) else ordered[:, k - 1 : k]


def _pick(weights: Tensor) -> Tensor:
    """A CPU is slow at making random numbers, and a GPU at summing along a few long rows."""
    if not weights.is_cpu:
        return (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
    running = weights.cumsum(1)
    return torch.searchsorted(running, torch.rand(len(weights), 1) * running[:, -1:])


def draw(values: Tensor, rule: Rule, use_sort: bool) -> Tensor:
    tokens = None
    if rule.joint:
        values, rule = _weights(values, rule), rule._replace(logits=False)
    if rule.top_k is not None and not use_sort:
        needs_order = rule.top_p is not None or isinstance(rule.top_k, Tensor)
        values, tokens = values.topk(rule.largest_k, sorted=needs_order)
    elif rule.top_k is not None or rule.top_p is not None:
        values, tokens = values.sort(descending=True)
    if rule.top_k is not None and (use_sort or isinstance(rule.top_k, Tensor)):
        dropped = -torch.inf if rule.logits else 0
        values = values.masked_fill(values < _kth(values, rule.top_k), dropped)
    weights = _weights(values, rule)
    if rule.top_p is not None:
        running = weights.cumsum(1)
        budget = rule.top_p if rule.joint or rule.logits else rule.top_p * running[:, -1:]
        weights = weights.masked_fill(running - weights >= budget, 0)
    if rule.min_p is not None:
        weights = weights.masked_fill(weights < rule.min_p * weights.amax(1, keepdim=True), 0)
    winners = _pick(weights)
    return (winners if tokens is None else tokens.gather(1, winners))[:, 0]


def filter_rows(values: Tensor, rule: Rule, use_sort: bool) -> Tensor:
    """Masks logits, renormalizes probabilities, or with no filter takes a softmax."""
    if rule.top_p is not None:
        values = values.float()
        ordered = values.sort(descending=True).values
        running = ordered.cumsum(1)
        cutoff = _kth(ordered, (running - ordered < rule.top_p * running[:, -1:]).sum(1, True))
    elif rule.top_k is None:
        return _weights(values, rule)
    elif use_sort:
        cutoff = _kth(values.sort(descending=True).values, rule.top_k)
    elif isinstance(rule.top_k, Tensor):
        cutoff = _kth(values.topk(rule.largest_k).values, rule.top_k)
    else:
        cutoff = values.topk(rule.top_k, sorted=False).values.amin(1, keepdim=True)
    kept = values.masked_fill(values < cutoff, -torch.inf if rule.logits else 0)
    return kept if rule.logits else kept.div_(kept.sum(1, keepdim=True))


def _spread(tokens: Tensor, amounts: Tensor, size: int) -> Tensor:
    """A sum for each token of each row. Padding goes to a spare column."""
    spread = amounts.new_zeros(len(tokens), size + 1)
    return spread.scatter_add_(1, tokens.where(tokens >= 0, size), amounts)[:, :size]


def process(logits: Tensor, options: dict[str, Any]) -> Tensor:
    """The bias, penalties and masks that `options` hold, as `sample` takes them."""
    values, size = logits.float(), logits.shape[1]

    def counts(name: str) -> Tensor:
        return _spread(options[name], torch.ones_like(options[name], dtype=torch.int32), size)

    if "logit_bias" in options:
        values = values + _spread(*options["logit_bias"], size)
    if "output_tokens" in options:
        said, penalty = counts("output_tokens"), options["repetition_penalty"][:, None]
        repeated = torch.where(values > 0, values / penalty, values * penalty)
        values = torch.where(counts("prompt_tokens") + said > 0, repeated, values)
        values = values - options["frequency_penalty"][:, None] * said
        values = values - options["presence_penalty"][:, None] * (said > 0)
    if "allowed_tokens" in options:
        has_list = (options["allowed_tokens"] >= 0).any(1, keepdim=True)
        values = values.masked_fill(has_list & (counts("allowed_tokens") == 0), -torch.inf)
    if "bitmask" in options:
        bits = options["bitmask"][..., None] >> torch.arange(32, device=values.device).int() & 1
        values = values.masked_fill(bits.flatten(1)[:, :size] == 0, -torch.inf)
    return values


def whole_step(logits: Tensor, options: dict[str, Any], rule: Rule) -> tuple[Tensor, ...]:
    """The tokens, and with `logprobs` their raw log-probabilities and the top ones."""
    tokens = draw(process(logits, options), rule, use_sort=False)
    if "logprobs" not in options:
        return (tokens,)
    total, top = logits.float().logsumexp(1, keepdim=True), logits.topk(options["logprobs"])
    drawn = (logits.gather(1, tokens[:, None]) - total)[:, 0]
    return tokens, drawn, top.indices, top.values - total


def verify_chain(draft: Tensor, ids: Tensor, target: Tensor) -> Tensor:
    """Reads only the pair of rows that each chain draws its last token from."""
    rows, drafts = ids.shape
    wanted, offered = (probs.gather(2, ids[..., None])[..., 0] for probs in (target, draft))
    last = (torch.rand(ids.shape, device=ids.device) * offered < wanted).cumprod(1).sum(1)
    chains, places = (torch.arange(count, device=ids.device) for count in (rows, drafts + 1))
    refused = draft[chains, last.clamp(max=drafts - 1)] * (last < drafts)[:, None]
    drawn = _pick((target[chains, last].float() - refused).clamp(min=0))
    tokens = torch.nn.functional.pad(ids, (0, 1)).scatter(1, last[:, None], drawn)
    return tokens.where(places <= last[:, None], -1)
