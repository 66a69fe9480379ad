"""Training steps in which every batch is new, so that rows are created, fetched and written back.

Ids follow a power law, and about a third of a batch's distinct ids have never been seen.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import click
import torch
from torch import Tensor

from benchmarks.timing import default_device, describe, print_header, print_row, speedup, time_eager
from benchmarks.workloads import draw_ids
from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.runtime.devices import synchronize
from kernelgen.tables.options import AnyTable

EXPONENT = 1.05
DENSE_WORK_SECONDS = 0.01

Work = Callable[[], object]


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

    def batches(self, device: torch.device, first_seed: int = 0) -> list[Tensor]:
        count = self.tables * self.bags * self.length
        seeds = range(first_seed, first_seed + self.steps + 1)
        generators = map(torch.Generator(device).manual_seed, seeds)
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

    def step(self, ids: Tensor, upcoming: Tensor | None = None, work: Work | None = None) -> None:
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
        work: Work | None = None,
    ) -> list[float]:
        """Of each step in the second half, by when the caches are full."""
        times = []
        for ids, upcoming in itertools.pairwise(batches):
            synchronize(self._device)
            start = time.perf_counter()
            self.step(ids, upcoming if prefetches else None, work)
            synchronize(self._device)
            times.append(1e6 * (time.perf_counter() - start))
        return times[len(times) // 2 :]


def dense_works(device: torch.device) -> dict[str, Work]:
    """Each takes 10 ms. On a CPU it is a sleep, as a model that leaves a core free would be."""
    if device.type == "cpu":
        return {"A sleep": partial(time.sleep, DENSE_WORK_SECONDS)}
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)
    values = torch.randn(2**26, device=device)
    kernels = {"Elementwise kernels": values.sin_, "Large matrix products": lambda: matrix @ matrix}
    return {name: _repeated(kernel, device) for name, kernel in kernels.items()}


def _repeated(kernel: Work, device: torch.device) -> Work:
    def repeat(count: int) -> None:
        for _ in range(count):
            kernel()

    (microseconds,) = time_eager([lambda _: repeat(50)], device)
    return partial(repeat, round(50e6 * DENSE_WORK_SECONDS / microseconds))


def print_hidden_shares(shape: Traffic, kinds: dict[str, Kind], device: torch.device) -> None:
    """How much of the time that misses add to a step is gone when it prefetches."""
    batches, works = shape.batches(device), dense_works(device)
    resident = Run(shape, KINDS["DRAM, growing"], device)
    floors = {
        title: statistics.median(resident.microseconds(batches[:1] * 30, work=work))
        for title, work in works.items()
    }
    print_header("Kind", "Beside 10 ms of", "No misses, µs", "Misses", "With prefetch", "Hidden")
    for name, kind in kinds.items():
        run, seeds = Run(shape, kind, device), itertools.count(len(batches), len(batches))
        run.microseconds(batches)
        for title, work in works.items():
            plain, ahead = (
                statistics.median(run.microseconds(shape.batches(device, next(seeds)), each, work))
                for each in (False, True)
            )
            hidden = (plain - ahead) / (plain - floors[title])
            print_row(name, title, floors[title], plain, ahead, f"{hidden:.0%}")
        run.bags.close(commit=False)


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
    print_hidden_shares(SHAPES[0].on(device), dict(list(KINDS.items())[2:]), device)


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
