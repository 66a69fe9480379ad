"""The filters stated plainly in float64, rows to try them on, and a test of frequencies."""

import math

import torch


def probabilities(logits, temperature=1.0):
    return (logits.cpu().double() / temperature).softmax(-1)


def above(row):
    """For each entry, the count and the sum of the strictly greater ones."""
    ordered = row.sort(descending=True).values
    count = torch.searchsorted(-ordered, -row)
    return count, torch.cat([row.new_zeros(1), ordered.cumsum(0)])[count]


def filtered(row, top_k=0, top_p=1.0, min_p=0.0, joint=False):
    """The distribution that a row of probabilities should be drawn from."""
    row = row.cpu().double()
    count, mass = above(row)
    kept = count < (top_k or math.inf)
    if top_p < 1:
        kept &= (mass < top_p * (row if joint else row[kept]).sum()) | (count == 0)
    kept &= row >= min_p * row.max()
    return row * kept / row[kept].sum()


def clear_of_rounding(row, top_p):
    """A share near `top_p` that lies midway between two that keep different sets."""
    row = row.cpu().double()
    shares = torch.cat([above(row)[1].unique() / row.sum(), row.new_ones(1)])
    at = int(torch.searchsorted(shares, top_p).clamp(1, len(shares) - 1))
    return float(shares[at - 1 : at + 1].mean())


def logits_of(shape, size):
    """One row. The shapes lead the search down different paths."""
    noise = torch.randn(size)
    peaked = -2 * torch.arange(1.0, size + 1).log() + 0.1 * noise
    match shape:
        case "flat":
            return noise
        case "peaked":
            return peaked[torch.randperm(size)]
        case "ordered":  # the likeliest tokens share a few tiles
            return peaked + 20
        case "tied":
            return noise.round()
        case "masked":
            return noise.masked_fill((torch.rand(size) < 0.99) & (noise < noise.max()), -math.inf)


SHAPES = ("flat", "peaked", "ordered", "tied", "masked")


def chance_of(tokens, expected):
    """The chi-square p-value of these draws. Rare tokens are pooled with the next likeliest."""
    tokens = tokens.cpu().long()
    assert (expected[tokens] > 0).all(), "a dropped token was drawn"
    shares, order = expected.sort(descending=True, stable=True)
    pools = min(len(tokens) // 10, 100)
    pool = ((shares.cumsum(0) - shares) * pools).long().clamp(max=pools - 1)
    wanted = torch.bincount(pool, shares, pools) * len(tokens)
    seen = torch.bincount(pool[order.argsort()][tokens], minlength=pools)
    wanted, seen = wanted[wanted > 0], seen[wanted > 0]
    statistic = ((seen - wanted) ** 2 / wanted).sum()
    return float(torch.special.gammaincc(torch.tensor(max(len(wanted) - 1, 1) / 2), statistic / 2))


def assert_drawn_from(tokens, expected):
    assert chance_of(tokens, expected) > 1e-4


def processed(
    row,
    prompt_tokens=(),
    output_tokens=(),
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    logit_bias=((), ()),
    allowed_tokens=(),
    bitmask=None,
):
    """One row of logits after the bias, the penalties and the masks. Lists are Python's."""
    logits = row.cpu().double().tolist()
    tokens = range(len(logits))
    for token, bias in dict(zip(*logit_bias, strict=True)).items():
        if token in tokens:
            logits[token] += bias
    for token in {*prompt_tokens, *output_tokens}.intersection(tokens):
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(output_tokens).intersection(tokens):
        logits[token] -= frequency_penalty * output_tokens.count(token) + presence_penalty
    allowed = set(allowed_tokens).intersection(tokens) or tokens
    for token in tokens:
        if token not in allowed or (bitmask and not bitmask[token // 32] >> token % 32 & 1):
            logits[token] = -math.inf
    return torch.tensor(logits, dtype=torch.float64)


def assert_top(tokens, logprobs, expected):
    """`expected` holds a row's log-probabilities. Of equal ones, the lower token comes first."""
    tokens, logprobs = tokens.cpu().long(), logprobs.cpu().double()
    padded = torch.cat([expected, expected.new_full((len(tokens),), -math.inf)])
    values, order = (each[: len(tokens)] for each in padded.sort(descending=True, stable=True))
    assert tokens.tolist() == order.where(values > -math.inf, -1).tolist()
    torch.testing.assert_close(logprobs, values, atol=2e-5, rtol=1e-5)
