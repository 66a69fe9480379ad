"""Training steps in which every batch is new, so that rows are created, fetched and written back.

Ids follow a power law, and about a third of a batch's distinct ids have never been seen.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import click
import torch
from torch import Tensor

from benchmarks.timing import default_device, describe, print_header, print_row, speedup
from benchmarks.workloads import draw_ids
from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.runtime.devices import synchronize
from kernelgen.tables.options import AnyTable

EXPONENT = 1.05
DENSE_WORK_SECONDS = 0.01


@dataclass(frozen=True)
class Traffic:
    """`rows` and `bags` are those of each table."""

    tables: int = 8
    dim: int = 128
    rows: int = 4_000_000
    bags: int = 8192
    length: int = 10
    steps: int = 40

    def on(self, device: torch.device) -> "Traffic":
        """A CPU takes about an eighth."""
        is_small = device.type == "cpu"
        return replace(self, rows=self.rows // 10, bags=self.bags // 8) if is_small else self

    def batches(self, device: torch.device) -> list[Tensor]:
        count = self.tables * self.bags * self.length
        generators = (torch.Generator(device).manual_seed(at) for at in range(self.steps + 1))
        return [draw_ids(count, self.rows, EXPONENT, generator) for generator in generators]

    def __str__(self) -> str:
        return f"{self.tables} x {self.rows:,} x {self.dim}"


SHAPES = [
    Traffic(),
    Traffic(tables=1, rows=32_000_000, bags=65536),
    Traffic(tables=200, rows=160_000, bags=328),
    Traffic(dim=16),
]

Kind = Callable[[Traffic, str], AnyTable]
KINDS: dict[str, Kind] = {
    "Dense": lambda shape, name: Table(shape.rows, shape.dim, name),
    "DRAM, growing": lambda shape, name: VirtualTable(
        shape.dim, name, cache_rows=None if shape.tables > 1 else shape.rows
    ),
    "DRAM, 5% resident": lambda shape, name: VirtualTable(
        shape.dim, name, cache_rows=shape.rows // 20
    ),
    "HostTable, 5% cached": lambda shape, name: HostTable(
        shape.rows, shape.dim, name, cache_rows=shape.rows // 20
    ),
}


class Run:
    """A module and its optimizer, which take a shape's batches in order."""

    def __init__(self, shape: Traffic, kind: Kind, device: torch.device) -> None:
        tables = [kind(shape, f"t{index}") for index in range(shape.tables)]
        self.bags, self._device = EmbeddingBags(tables, device=device), device
        self.optimizer = optim.RowwiseAdagrad(self.bags, lr=0.01)
        self.offsets = torch.arange(shape.tables * shape.bags + 1, device=device) * shape.length
        self._gradient = torch.randn(shape.bags, shape.tables * shape.dim, device=device)

    def step(
        self, ids: Tensor, upcoming: Tensor | None = None, work: Callable[[], object] | None = None
    ) -> None:
        output = self.bags(ids, self.offsets)
        if upcoming is not None:
            self.bags.prefetch(upcoming, self.offsets)
        if work is not None:
            work()
        output.backward(self._gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def microseconds(
        self,
        batches: list[Tensor],
        prefetches: bool = False,
        work: Callable[[], object] | None = None,
    ) -> list[float]:
        """Of each step in the second half, by when the caches are full."""
        times = []
        for ids, upcoming in pairwise(batches):
            synchronize(self._device)
            start = time.perf_counter()
            self.step(ids, upcoming if prefetches else None, work)
            synchronize(self._device)
            times.append(1e6 * (time.perf_counter() - start))
        return times[len(times) // 2 :]


def dense_work(device: torch.device) -> Callable[[], object]:
    """Matrix products on a GPU. On a CPU a sleep, as a model that leaves a core free would be."""
    if device.type == "cpu":
        return lambda: time.sleep(DENSE_WORK_SECONDS)
    left, right = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device=device)

    def multiply(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            left @ right
        synchronize(device)
        return time.perf_counter() - start

    multiply(100)
    count = round(100 * DENSE_WORK_SECONDS / multiply(100))
    return lambda: [left @ right is None for _ in range(count)]


def hidden_share(
    make: Callable[[], Run], batches: list[Tensor], floor: float, work: Callable[[], object]
) -> list[object]:
    """The step without and with prefetch, and the part of the time above `floor` that it hides."""
    times = []
    for prefetches in (False, True):
        run = make()
        times.append(statistics.median(run.microseconds(batches, prefetches, work)))
        run.bags.close(commit=False)
    return [*times, f"{(times[0] - times[1]) / (times[0] - floor):.0%}"]


def all_hits(
    shape: Traffic, batches: list[Tensor], work: Callable[[], object], device: torch.device
) -> float:
    """A step beside the dense work, when nothing misses."""
    run = Run(shape, KINDS["DRAM, growing"], device)
    return statistics.median(run.microseconds(batches[:1] * 20, work=work))


def steps(device: torch.device) -> None:
    print_header("Tables x rows x width", "Kind", "Median, µs", "Mean, µs", "Median / dense")
    for shape in (each.on(device) for each in SHAPES):
        batches, dense = shape.batches(device), 0.0
        for name, kind in KINDS.items():
            run = Run(shape, kind, device)
            timed = {name: run.microseconds(batches)}
            if name == "DRAM, growing":
                timed["DRAM, all resident"] = run.microseconds(batches)
            for label, times in timed.items():
                median = statistics.median(times)
                dense = dense or median
                print_row(
                    str(shape), label, median, statistics.mean(times), speedup(median / dense)
                )
            del run


def prefetch(device: torch.device) -> None:
    shape, work = SHAPES[0].on(device), dense_work(device)
    batches = shape.batches(device)
    floor = all_hits(shape, batches, work, device)
    print_header("Beside 10 ms of dense work, µs", "No misses", "Misses", "With prefetch", "Hidden")
    for name, kind in list(KINDS.items())[2:]:
        print_row(
            name, floor, *hidden_share(partial(Run, shape, kind, device), batches, floor, work)
        )


def creation(device: torch.device, rows: int = 2**25) -> None:
    start = time.perf_counter()
    bags = EmbeddingBags([HostTable(rows, 128, cache_rows=rows // 20)], device=device)
    optim.RowwiseAdagrad(bags)
    print_header("HostTable, GiB", "Made, with its optimizer, in s")
    print_row(rows * 512 / 2**30, time.perf_counter() - start)


PARTS = {"steps": steps, "prefetch": prefetch, "creation": creation}


@click.command(help=__doc__)
@click.option("--device", type=torch.device, default=default_device)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(device: torch.device, parts: tuple[str, ...]) -> None:
    print(describe(device))
    for name, run in PARTS.items():
        if name in (parts or PARTS):
            print()
            run(device)


if __name__ == "__main__":
    main()
