"""A step on dense parameters of any shapes, beside torch.optim's fastest form of the rule."""

import math
import random
from collections.abc import Iterator

import torch

from benchmarks import dense_optimizers as dense
from benchmarks.drawing import log_uniform
from benchmarks.sweep import Result
from kernelgen.genscript.variant import Variant


def draw_rule(draw: random.Random) -> tuple[str, str]:
    names = [name for name, rule in dense.RULES.items() if rule.peer]
    return draw.choice(names), draw.choice(list(dense.TYPES))


def draw_shapes(draw: random.Random, budget: int) -> list[dense.Shape]:
    """1 to 2,000 vectors, matrices and convolution kernels, most of them of odd sizes."""
    count = log_uniform(draw, 1, 2000)
    most = log_uniform(draw, 64, budget // count)
    shapes: list[dense.Shape] = []
    for _ in range(count):
        size = log_uniform(draw, most // 64, most)
        rows = log_uniform(draw, 1, size)
        kinds = (size,), (rows, size // rows), (rows, -(-size // (9 * rows)), 3, 3)
        shapes.append(draw.choice(kinds))
    return shapes


def variants(draw: random.Random, device: torch.device) -> Iterator[Variant]:
    yield dense.variant_of(*draw_rule(draw))


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    name, types = draw_rule(draw)
    shapes = draw_shapes(draw, 2**25 if device.type == "cpu" else 2**29)
    weights, states = dense.TYPES[types]
    params = dense.draw(shapes, weights, device)
    peer = dense.make_peer(name, dense.twins(params))
    assert peer is not None
    own, other = dense.time_steps([dense.make_ours(name, params, states), peer[1]], rounds=3)
    case = f"{name}, {types}, {len(shapes):,} tensors of {sum(map(math.prod, shapes)):,} values"
    yield Result(case, "step", peer[0], other, own)
