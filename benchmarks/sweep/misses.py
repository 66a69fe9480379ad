"""Random shapes of tables that miss: every batch is new, so rows are made, fetched and evicted.

The peer is FBGEMM's MANAGED_CACHING on a GPU, and otherwise our dense table.
"""

import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks import drawing
from benchmarks.misses import KINDS, Run, Traffic
from benchmarks.peers import fbgemm_twin
from benchmarks.sweep import Result
from kernelgen import HostTable, VirtualTable, optim
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators import embedding, virtual
from kernelgen.genscript.variant import Variant
from kernelgen.tables.options import AnyTable

GROWING, LIMITED, HOST = "DRAM, growing", "DRAM, limited", "HostTable"
STEPS = 20
ROWS_PER_ID = 32  # a table has at least this many for each id of a batch, so new ones keep coming


@dataclass(frozen=True)
class Case:
    shape: Traffic
    storage: str
    cached_share: float  # of the rows. A growing table keeps them all, but the peer's cache cannot
    prefetches: bool

    def __str__(self) -> str:
        parts = [str(self.shape), f"batch {self.shape.bags}, bags of {self.shape.length}"]
        parts += [f"{self.cached_share:.0%} cached"] * (self.storage != GROWING)
        return ", ".join(parts + ["prefetch"] * self.prefetches)

    def table(self, shape: Traffic, name: str) -> AnyTable:
        cached = round(shape.rows * self.cached_share)
        if self.storage == HOST:
            return HostTable(shape.rows, shape.dim, name, cache_rows=cached)
        return VirtualTable(shape.dim, name, cache_rows=cached if self.storage == LIMITED else None)


class FbgemmRun(Run):
    """It starts from the weights of a dense run, and takes the same gradient."""

    def __init__(self, case: Case, dense: Run) -> None:
        vars(self).update(vars(dense))
        settings = dense.optimizer.param_groups[0]
        self._twin = fbgemm_twin(
            dense.bags,
            "EXACT_ROWWISE_ADAGRAD",
            cached=True,
            cache_load_factor=case.cached_share,
            learning_rate=settings["lr"],
            eps=settings["eps"],
        )

    def step(self, ids: Tensor, upcoming: Tensor | None = None, work: object = None) -> None:
        self._twin(ids, self.offsets).backward(self._gradient)


def draw_case(draw: random.Random, device: torch.device) -> Case:
    tables, dim = drawing.log_uniform(draw, 1, 200), 4 * drawing.log_uniform(draw, 1, 256)
    most_rows = min(10**7, 4 * drawing.budget(device) // (tables * dim))
    rows = drawing.log_uniform(draw, most_rows // 4, most_rows)
    most_ids = min(rows // ROWS_PER_ID, drawing.budget(device) // (256 * tables))
    ids = drawing.log_uniform(draw, -(-most_ids // 8), most_ids)
    length = drawing.log_uniform(draw, 1, min(ids, 30))
    return Case(
        Traffic(tables, dim, rows, ids // length, length, STEPS),
        storage=draw.choice((GROWING, LIMITED, HOST)),
        cached_share=draw.choice((0.05, 0.1, 0.2)),
        prefetches=draw.random() < 0.5,
    )


def variants(draw: random.Random, device: torch.device) -> Iterator[Variant]:
    dtype = DType.parse(torch.float32)
    yield embedding.Lookup(dtype, pooling="sum")
    yield embedding.Sort()
    yield embedding.Update(optim.RowwiseAdagrad.declared, dtype, max_pooled=False)
    yield virtual.Caching()


@torch.no_grad()
def copy_first_weights(source: Run, dense: Run, rows: int) -> None:
    """It makes no row of a virtual table."""
    for index, weights in enumerate(dense.bags.weights):
        if isinstance(source.bags.tables[index], HostTable):
            weights.copy_(source.bags.weights[index])
            continue
        for ids in torch.arange(rows).split(2**16):
            weights[ids] = source.bags.virtual_table(index).read(ids).weights.to(weights.device)


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    case = draw_case(draw, device)
    shape, batches = case.shape, case.shape.batches(device)
    ours, dense = Run(shape, case.table, device), Run(shape, KINDS["Dense"], device)
    ours._gradient = dense._gradient
    copy_first_weights(ours, dense, shape.rows)
    has_fbgemm = device.type == "cuda" and find_spec("fbgemm_gpu") is not None
    peer = FbgemmRun(case, dense) if has_fbgemm else None

    our_time = statistics.median(ours.microseconds(batches, case.prefetches))
    dense_time = statistics.median(dense.microseconds(batches))
    with torch.no_grad():
        for ids in batches[0], batches[-2]:  # rows that have had time to leave, and the newest
            found, expected = (run.bags(ids, run.offsets) for run in (ours, dense))
            error = float((found - expected).norm() / expected.norm())
            assert error < 1e-6, f"the trained rows are off by {error:.2g}"
    ours.bags.close(commit=False)

    peer_time = dense_time if peer is None else statistics.median(peer.microseconds(batches))
    name = "our dense table" if peer is None else "FBGEMM, MANAGED_CACHING"
    yield Result(str(case), f"{case.storage} step", name, peer_time, our_time)
