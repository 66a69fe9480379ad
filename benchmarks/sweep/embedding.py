"""Random tables and batches. The peer is FBGEMM, or torch for the widths that FBGEMM refuses."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.embedding import RATE, Contest
from benchmarks.sweep import Result
from benchmarks.workloads import draw_ids
from kernelgen import EmbeddingBags, Table

SHAPES = ("even", "mostly empty", "one huge bag", "one id", "batch 1")


def log_uniform(draw: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** draw.random())


def draw_tables(draw: random.Random, budget: int) -> list[Table]:
    count, unit = log_uniform(draw, 1, 1000), draw.choice((1, 4, 4, 4))
    widths = [unit * log_uniform(draw, 1, 2048 // unit) for _ in range(draw.choice((1, 1, 3)))]
    dtype = draw.choice((torch.float32, torch.float32, torch.float16))
    dims = [widths[index % len(widths)] for index in range(count)]
    most_rows = max(4, min(10**7, budget // sum(dims)))
    return [Table(log_uniform(draw, most_rows // 100 + 1, most_rows), d, dtype=dtype) for d in dims]


def draw_lengths(draw: random.Random, shape: str, tables: list[Table], budget: int) -> Tensor:
    """[tables, batch]"""
    length = 1 if shape == "one id" else log_uniform(draw, 1, 100)
    most = max(1, budget // (length * sum(table.dim for table in tables)))
    batch = 1 if shape == "batch 1" else min(most, log_uniform(draw, 16, 16384))
    if shape == "one id":
        return torch.ones(len(tables), batch, dtype=torch.int64)
    lengths = torch.randint(0, 2 * length + 1, (len(tables), batch))
    if shape == "mostly empty":
        lengths *= torch.rand(lengths.shape) < 0.05
    lengths[0, 0] = 100_000 if shape == "one huge bag" else length
    return lengths


def torch_calls(contest: Contest, batch: int) -> list[timing.Call]:
    """A forward and an Adagrad step, with an `nn.EmbeddingBag` for each table."""
    modules = [
        nn.EmbeddingBag.from_pretrained(weights.clone(), freeze=False, mode="sum", sparse=True)
        for weights in contest.bags.weights
    ]
    optimizer = torch.optim.Adagrad([module.weight for module in modules], lr=RATE)
    inputs = []
    for indices, offsets in contest.batches:
        ends, starts = offsets[::batch].tolist(), offsets[:-1].view(-1, batch)
        pairs = enumerate(starts)
        inputs.append([(indices[ends[at] : ends[at + 1]], own - own[0]) for at, own in pairs])

    def forward(turn: int) -> Tensor:
        pairs = zip(modules, inputs[turn % len(inputs)], strict=True)
        return torch.cat([module(*own) for module, own in pairs], dim=1).float()

    def step(turn: int) -> None:
        forward(turn).backward(contest.gradient)
        optimizer.step()
        optimizer.zero_grad()

    return [forward, step]


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    budget = 2**25 if device.type == "cpu" else 2**29  # elements stored, and elements looked up
    tables, shape, skew = draw_tables(draw, budget), draw.choice(SHAPES), draw.choice((0, 1.1))
    lengths = draw_lengths(draw, shape, tables, budget)
    offsets = nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(device)
    generator = torch.Generator(device).manual_seed(draw.getrandbits(32))
    sizes = list(zip(lengths.sum(1).tolist(), tables, strict=True))
    batches = [
        (torch.cat([draw_ids(n, table.rows, skew, generator) for n, table in sizes]), offsets)
        for _ in range(2)
    ]
    dims = sorted({table.dim for table in tables})
    case = (
        f"{len(tables)} x {'/'.join(map(str, dims))} {str(tables[0].dtype)[6:]}, {shape}, "
        f"batch {lengths.shape[1]}, {int(offsets[-1]):,} {'skewed' if skew else 'uniform'} ids"
    )
    contest = Contest(EmbeddingBags(tables, device=device), batches)
    if contest.peer:
        for train in (False, True):
            ours, theirs = contest.time(train, rounds=3)
            yield Result(case, "step" if train else "forward", "FBGEMM", theirs, ours)
        return
    peers = torch_calls(contest, lengths.shape[1])
    for call, peer in zip((contest.forward, contest.step), peers, strict=True):
        ours, theirs = timing.time_eager([call, peer], device, inputs=2, rounds=3)
        yield Result(case, call.__name__, "torch", theirs, ours)
