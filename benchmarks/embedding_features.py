"""Other optimizers and kinds of lookup, through the public module, beside the fastest peer.

The peer is FBGEMM. Its CPU build has no Adam or LAMB, so there it is `nn.EmbeddingBag` with
`torch.optim.SparseAdam`.
"""

import gc
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import click
import torch
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.peers import fbgemm_twin
from benchmarks.workloads import WORKLOADS, Workload, draw_ids
from kernelgen import EmbeddingBags, optim

INPUTS = 4
RATE = 0.01
EPS = 1e-3  # a tiny one makes Adam's first step the sign of a sum, which rounding can flip
ON_CPU = ("tiny", "criteo-kaggle", "dlrm-onehot")
ON_GPU = ("tiny", "criteo-kaggle", "narrow", "many-tables", "wide-uniform", "wide-skewed")

Batch = tuple[Tensor, Tensor, Tensor | None, list[list[int]] | None]


@dataclass(frozen=True)
class Feature:
    optimizer: str = "RowwiseAdagrad"
    peer_optimizer: str = "EXACT_ROWWISE_ADAGRAD"
    lookup: str = ""


FEATURES = {
    "SGD": Feature("SGD", "EXACT_SGD"),
    "Adam": Feature("Adam", "ADAM"),
    "LAMB": Feature("LAMB", "LAMB"),
    "weighted": Feature(lookup="weighted"),
    "unpooled": Feature(lookup="unpooled"),
    "variable-batch": Feature(lookup="variable"),
}


def sample(workload: Workload, lookup: str, seed: int, device: torch.device) -> Batch:
    if lookup != "variable":
        indices, offsets = workload.sample(seed, device)
        weights = torch.rand(len(indices), device=device, requires_grad=True)
        return indices, offsets, weights if lookup == "weighted" else None, None
    # Each feature gets from a quarter to all of the batch, from two ranks.
    shape, most = (len(workload.rows), 2), workload.batch // 2
    sizes = torch.randint(most // 4, most + 1, shape, generator=torch.Generator().manual_seed(seed))
    generator, bags = torch.Generator(device).manual_seed(seed), sizes.sum(1)
    features = zip(bags.tolist(), workload.bag_lengths, workload.rows, strict=True)
    ids = [draw_ids(n * length, rows, workload.skew, generator) for n, length, rows in features]
    lengths = torch.tensor(workload.bag_lengths).repeat_interleave(bags)
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)
    return torch.cat(ids), offsets, None, sizes.tolist()


@dataclass
class Side:
    """One library: its lookup, and what it does after backward."""

    look_up: Callable[..., Tensor]
    finish: Callable[[], object] = lambda: None


def our_side(bags: EmbeddingBags, feature: Feature) -> Side:
    eps = {} if feature.optimizer == "SGD" else {"eps": EPS}
    optimizer = getattr(optim, feature.optimizer)(bags, RATE, stochastic_rounding=False, **eps)

    def look_up(*batch: Any) -> Tensor:
        if batch[3]:  # real sizes seldom repeat, so no plan is reused
            bags._lookup._variable_batches._plans.clear()
        output: Tensor = bags(*batch[:3], batch_sizes=batch[3])
        return output

    return Side(look_up, optimizer.step)


def fbgemm_sides(bags: EmbeddingBags, feature: Feature) -> list[Side]:
    twin = fbgemm_twin(bags, feature.peer_optimizer, learning_rate=RATE, eps=EPS)

    def side(experimental: bool) -> Side:
        def look_up(*batch: Any) -> Tensor:
            twin.is_experimental = experimental
            output: Tensor = twin(*batch[:3], batch_size_per_feature_per_rank=batch[3])
            return output

        return Side(look_up)

    has_two_kernel_sets = bags.device.type != "cpu" and feature.lookup in ("", "weighted")
    return [side(False), side(True)] if has_two_kernel_sets else [side(False)]


def torch_side(bags: EmbeddingBags, batch: int) -> Side:
    options = {"freeze": False, "mode": "sum", "sparse": True, "include_last_offset": True}
    modules = [nn.EmbeddingBag.from_pretrained(each.clone(), **options) for each in bags.weights]
    optimizer = torch.optim.SparseAdam([each.weight for each in modules], lr=RATE, eps=EPS)

    def look_up(indices: Tensor, offsets: Tensor, *_: None) -> Tensor:
        optimizer.zero_grad()
        parts = zip(modules, offsets.unfold(0, batch + 1, batch), strict=True)
        return torch.cat([each(indices[o[0] : o[-1]], o - o[0]) for each, o in parts], dim=1)

    return Side(look_up, optimizer.step)


def measure(
    workload: Workload, name: str, device: torch.device, steps: bool
) -> Iterator[tuple[str, float, float]]:
    """What was timed, the peer's time and ours."""
    feature = FEATURES[name]
    bags = EmbeddingBags(workload.tables, "none" if feature.lookup == "unpooled" else "sum", device)
    batches = [sample(workload, feature.lookup, seed, device) for seed in range(INPUTS)]
    has_fbgemm = device.type != "cpu" or name not in ("Adam", "LAMB")
    peers = fbgemm_sides(bags, feature) if has_fbgemm else [torch_side(bags, workload.batch)]
    sides = [our_side(bags, feature), *peers]
    gradients = [torch.randn_like(sides[0].look_up(*batch)) for batch in batches]

    def forward(side: Side) -> timing.Call:
        return lambda turn: side.look_up(*batches[turn % INPUTS])

    def step(side: Side) -> timing.Call:
        def call(turn: int) -> None:
            batch = batches[turn % INPUTS]
            side.look_up(*batch).backward(gradients[turn % INPUTS])
            side.finish()
            if batch[2] is not None:
                batch[2].grad = None

        return call

    if steps and has_fbgemm:  # SparseAdam's rule is not quite either of ours
        for side in sides[:2]:
            step(side)(0)
    ours, theirs = (side.look_up(*batches[0]).detach() for side in sides[:2])
    error = float((ours - theirs).norm() / theirs.norm())
    assert error < 1e-4, f"{name}: the outputs after a step differ by {error}"
    del ours, theirs

    for title, make in {"forward": forward, "step": step}.items():
        if steps if title == "step" else feature.lookup:
            own, *others = timing.time_eager([*map(make, sides)], device, INPUTS, rounds=5)
            yield f"{name} {title}", min(others), own


@click.command(help=__doc__)
@click.option("--device", type=torch.device, default=timing.default_device)
@click.option("--feature", "features", type=click.Choice(list(FEATURES)), multiple=True)
@click.option("--steps/--no-steps", default=True, help="Time training steps too.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
def main(
    device: torch.device, features: tuple[str, ...], steps: bool, names: tuple[str, ...]
) -> None:
    names = names or (ON_CPU if device.type == "cpu" else ON_GPU)
    print(f"{timing.describe(device)}. The peer's time / ours, in µs.\n")
    timing.print_header("", *names, "Geometric mean", "Least")
    for feature in features or FEATURES:
        rows = defaultdict(list)
        for name in names:
            for title, theirs, ours in measure(WORKLOADS[name].on(device), feature, device, steps):
                rows[title].append((theirs, ours))
            gc.collect()  # two sets of a peer's tables may not fit
        for title, times in rows.items():
            ratios = [theirs / ours for theirs, ours in times]
            summary = map(timing.speedup, (statistics.geometric_mean(ratios), min(ratios)))
            timing.print_row(title, *(f"{a:,.0f} / {b:,.0f}" for a, b in times), *summary)


if __name__ == "__main__":
    main()
