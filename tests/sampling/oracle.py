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
