"""A small recommender, and a run of it on several ranks beside one process on the joined batch."""

import contextlib
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.optim.checkpoint import ROWS

FEATURES = [0, 1, 0]


def dense_tables(dtype=torch.float32):
    return [Table(30, 8, "user", dtype), Table(12, 8, "item", dtype, padding_id=3)]


def cached_tables(**options):
    return [VirtualTable(8, "user", **options), HostTable(12, 8, "item", cache_rows=4)]


class Model(nn.Module):
    """It takes a list of samples, each a bag of ids for each feature, and gives their loss."""

    def __init__(self, tables=None, pooling="sum", weighs=False, device="cpu", **options):
        super().__init__()
        tables = tables or dense_tables()
        self.bags = EmbeddingBags(tables, pooling, device, feature_tables=FEATURES, **options)
        self.head = nn.Linear(8 if pooling == "none" else 24, 2, device=device)
        self.weighs = weighs

    def look_up(self, samples):
        bags = [sample[feature] for feature in range(3) for sample in samples]
        ids = torch.tensor([each for bag in bags for each in bag], dtype=torch.int64)
        offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)
        ids, offsets = ids.to(self.bags.device), offsets.to(self.bags.device)
        return self.bags(ids, offsets, ids % 3 + 0.5 if self.weighs else None).float()

    def forward(self, samples):
        if samples is None:  # a rank that skips the lookup
            return self.head(torch.zeros(0, self.head.in_features)).sum()
        return self.head(self.look_up(samples)).sin().sum() / 8


def samples_of(rank, turn):
    """Ranks have different numbers of them, and in turn none. In turn 2 no rank has any."""
    draw = random.Random(f"{rank} {turn}")
    count = 0 if turn % 4 == rank + 1 or turn == 2 else draw.randint(2, 6)
    return [
        [[draw.randrange(rows) for _ in range(draw.randrange(4))] for rows in (30, 12, 30)]
        for _ in range(count)
    ]


def joined(turn):
    return [each for rank in range(dist.get_world_size()) for each in samples_of(rank, turn)]


def state_of(model, fused=None):
    """Every weight and optimizer state, by name."""
    state = {name: each for name, each in model.state_dict().items() if "history" not in name}
    for key, own in fused.state_dict()["state"].items() if fused else ():
        flat = {**own, **own.get(ROWS, {})}
        state |= {f"{key}.{name}": each for name, each in flat.items() if torch.is_tensor(each)}
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu().clone()
        for name, each in state.items()
        if not name.endswith(".seed")
    }


def on_every_rank(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def assert_same_bits(state):
    for other in on_every_rank(state):
        torch.testing.assert_close(other, state, rtol=0, atol=0)


def plain_step(model, optimizer, backward):
    backward()
    optimizer.step()
    optimizer.zero_grad()


def clipped_step(model, optimizer, backward):
    backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    optimizer.zero_grad()
    return norm.cpu()


def seeded(seed, function, *arguments):
    torch.manual_seed(seed)
    return function(*arguments)


def compare(
    make=Model,
    fuse=lambda bags: optim.Adagrad(bags, lr=0.1, eps=0.1),
    wrap=DistributedDataParallel,
    fuses_first=False,
    step=plain_step,
    passes=1,
    no_sync=lambda wrapped: wrapped.no_sync(),
    samples=samples_of,
    tolerance=1e-5,
):
    """The ranks start from different weights and seeds. The single process has the first one's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    twin = seeded(0, make)
    model, start = seeded(rank, make), state_of(twin)
    model.head.load_state_dict(twin.head.state_dict())
    fused = seeded(rank, fuse, model.bags) if fuses_first else None
    wrapped = wrap(model)
    fused, twin_fused = fused or seeded(rank, fuse, model.bags), seeded(0, fuse, twin.bags)
    own, twins = (
        optim.Combined(tables, torch.optim.SGD(each.head.parameters(), lr=0.1))
        for each, tables in ((model, fused), (twin, twin_fused))
    )
    for first in range(0, 5 * passes, passes):
        turns = range(first, first + passes)

        def backward(scale=lambda loss: loss, turns=turns):
            for turn in turns:
                with contextlib.nullcontext() if turn == turns[-1] else no_sync(wrapped):
                    scale(wrapped(samples(rank, turn))).backward()

        def twin_backward(scale=lambda loss: loss, turns=turns):
            for turn in turns:
                scale(twin(joined(turn)) / ranks).backward()

        found, expected = step(model, own, backward), step(twin, twins, twin_backward)
        if expected is not None:
            assert_same_bits(found)
            torch.testing.assert_close(found, expected)
    state, expected = state_of(model, fused), state_of(twin, twin_fused)
    assert_same_bits(state)
    torch.testing.assert_close(state, expected, rtol=tolerance, atol=tolerance)
    assert fused.step_count == twin_fused.step_count > 0
    assert (state["bags.weight.item"] - start["bags.weight.item"]).abs().max() > 5 * tolerance
