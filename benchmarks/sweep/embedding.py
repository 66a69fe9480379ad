"""Random tables, batches and features, through every interface that can run them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks import drawing, timing
from benchmarks.sides import GRADIENTS, Batch, Job, Side, check, fbgemm, native, torch_modules
from benchmarks.sweep import Result
from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators import embedding, virtual
from kernelgen.genscript.variant import Variant

INPUTS, ROUNDS, PATIENCE = 2, 3, 0.05
POOLINGS = {"sum": 7, "mean": 2, "none": 2, "max": 1}
OPTIMIZERS = {"RowwiseAdagrad": 5, "SGD": 2, "Adagrad": 2, "Adam": 2} | dict.fromkeys(GRADIENTS, 1)
VARIABLE = ("RowwiseAdagrad", "SGD", "Adam")  # FBGEMM has variable batches for these
FEW_TABLES = 8  # up to here, torch's call for each table may beat FBGEMM's one
MANY_TABLES = 200  # past here, torch takes seconds for a step, and TorchRec to start


@dataclass(frozen=True)
class Case:
    tables: list[Table]
    feature_tables: list[int]
    shape: str
    skew: float
    lengths: Tensor
    pooling: str
    optimizer: str
    storage: str
    index_type: torch.dtype
    is_weighted: bool
    is_variable: bool
    is_compiled: bool
    seed: int

    def __str__(self) -> str:
        features = {
            f"{self.pooling} pooling": self.pooling != "sum",
            str(self.tables[0].dtype)[6:]: self.tables[0].dtype is not torch.float32,
            f"{self.storage} tables": self.storage != "device",
            f"{len(self.feature_tables)} features": len(self.feature_tables) > len(self.tables),
            "int32": self.index_type is torch.int32,
            "weighted": self.is_weighted,
            "variable batch": self.is_variable,
        }
        start = drawing.describe(self.tables, self.shape, self.lengths, self.skew)
        return ", ".join([start, self.optimizer, *filter(features.get, features)])

    def job(self, device: torch.device) -> Job:
        bags = EmbeddingBags(self.tables, self.pooling, device, feature_tables=self.feature_tables)
        rng = torch.Generator(device).manual_seed(self.seed)
        return Job(bags, [self._batch(rng) for _ in range(INPUTS)], self.optimizer, self.storage)

    def _batch(self, rng: torch.Generator) -> Batch:
        even = self.lengths, None
        lengths, sizes = drawing.vary_batch(self.lengths, self.seed) if self.is_variable else even
        features = [self.tables[index] for index in self.feature_tables]
        indices, offsets = drawing.draw_batch(features, lengths, self.skew, rng)
        weights = torch.rand(len(indices), generator=rng, device=rng.device, requires_grad=True)
        integers = indices.to(self.index_type), offsets.to(self.index_type)
        return Batch(*integers, weights if self.is_weighted else None, sizes)


def draw_case(draw: random.Random, device: torch.device) -> Case:
    def weighed(choices: dict[str, int]) -> str:
        return draw.choices(list(choices), list(choices.values()))[0]

    budget, pooling, optimizer = drawing.budget(device), weighed(POOLINGS), weighed(OPTIMIZERS)
    tables = drawing.draw_tables(draw, budget, mixed=pooling != "none")
    if draw.random() < 0.08:
        tables = [replace(table, dtype=torch.bfloat16) for table in tables]
    if not fbgemm.takes(tables, pooling, optimizer, device):
        tables = tables[:MANY_TABLES]
    most_uses = draw.choice((1, 1, 1, 3))
    features = [at for at in range(len(tables)) for _ in range(draw.randint(1, most_uses))]
    shape, skew = draw.choice(drawing.SHAPES), draw.choice(drawing.SKEWS)
    storage = weighed({"device": 10, "virtual": 1, "host": int(device.type != "cpu")})
    lengths = drawing.draw_lengths(draw, shape, [tables[at] for at in features], budget)
    index_type = draw.choice((torch.int64, torch.int64, torch.int32))
    is_weighted = pooling == "sum" and draw.random() < 0.25
    is_variable = pooling != "none" and optimizer in VARIABLE and draw.random() < 0.2
    return Case(
        *(tables, features, shape, skew, lengths),
        pooling=pooling,
        optimizer=optimizer,
        storage="device" if optimizer in GRADIENTS else storage,
        index_type=torch.int64 if is_variable else index_type,  # or FBGEMM corrupts the CPU's heap
        is_weighted=is_weighted,
        is_variable=is_variable,
        is_compiled=draw.random() < 0.25,
        seed=draw.getrandbits(32),
    )


def variants(draw: random.Random, device: torch.device) -> Iterator[Variant]:
    case = draw_case(draw, device)
    dtype, is_fused = DType.parse(case.tables[0].dtype), case.optimizer not in GRADIENTS
    rule = (
        getattr(optim, case.optimizer).declared if is_fused else spec.parsed(embedding.Accumulate)
    )
    yield embedding.Lookup(dtype, pooling=case.pooling.replace("mean", "sum"))
    yield embedding.Sort()
    yield embedding.Update(rule, dtype, max_pooled=case.pooling == "max")
    if case.is_weighted:
        yield embedding.SampleGradient(dtype)
    if case.storage != "device":
        yield virtual.Caching()


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    case = draw_case(draw, device)
    job, name = case.job(device), str(case)
    has_fbgemm = fbgemm.takes(case.tables, case.pooling, case.optimizer, device)
    has_fbgemm &= find_spec("fbgemm_gpu") is not None
    ours = [native.side(job), *([native.side(job, compiled=True)] if case.is_compiled else [])]
    adapters = [fbgemm.adapter(job)] if has_fbgemm and case.storage != "virtual" else []
    peers = fbgemm.sides(job) if has_fbgemm else []
    expected = (peers[0] if peers else torch_modules.side(job, torch.float32)).first_step()
    for side in ours + adapters:
        check(side, expected)

    if peers and case.optimizer == "dense gradient":
        # FBGEMM has one parameter, as the adapter has. The module has one a table, like torch.
        yield from race(name, adapters, peers)
        adapters, peers = [], []
    if not peers or (len(case.feature_tables) <= FEW_TABLES and case.storage == "device"):
        peers.append(torch_modules.side(job))
    if case.storage == "virtual":  # no peer has such tables, so this shows what the index costs
        peers = [replace(peer, name=f"{peer.name}, dense") for peer in peers]
    yield from race(name, ours + adapters, peers)

    if case.storage != "device" or case.optimizer in GRADIENTS or case.is_variable:
        return
    if has_fbgemm and len(case.tables) <= MANY_TABLES and find_spec("torchrec"):
        from benchmarks.sides import sharded

        own, theirs = sharded.sides(job)
        check(own, theirs.first_step())
        yield from race(name, [own], [theirs])
    if device.type == "cuda":
        yield from replay(name, ours[0], peers)


def race(case: str, ours: Sequence[Side], peers: Sequence[Side]) -> Iterator[Result]:
    for action in (Side.forward, Side.step):
        calls = [partial(action, side) for side in (*ours, *peers)]
        times = timing.time_eager(calls, ours[0].job.device, INPUTS, ROUNDS, PATIENCE)
        best, peer = min(zip(times[len(ours) :], (side.name for side in peers), strict=True))
        for side, time in zip(ours, times, strict=False):
            yield Result(case, f"{side.name} {action.__name__}", peer, best, time)


def replay(case: str, own: Side, peers: Sequence[Side]) -> Iterator[Result]:
    device = own.job.device
    for action in (Side.forward, Side.step):
        times = []
        for peer in peers:
            call = partial(action, peer)
            if peer.name == "torch" and action is Side.step:  # sparse gradients wait for the device
                (time,) = timing.time_eager([call], device, INPUTS, ROUNDS, PATIENCE)
                times.append((time, f"{peer.name}, eager"))
            else:
                times.append((timing.time_graph(call, device, INPUTS, ROUNDS), peer.name))
        time = timing.time_graph(partial(action, own), device, INPUTS, ROUNDS)
        yield Result(case, f"replayed {action.__name__}", *min(times)[::-1], time)
