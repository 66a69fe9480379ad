"""Steps on the tiers that have a disk or a server, with the traffic of `benchmarks.misses`."""

import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks.misses import Kind, Run, Traffic, print_hidden_shares
from benchmarks.timing import default_device, describe, print_header, print_row
from kernelgen import VirtualTable

LARGE = Traffic(tables=1, rows=1_000_000, bags=8192, steps=60)
# Its store has about 5 ms of work a step. Prefetch cannot hide more than the dense work lasts.
SMALL = Traffic(tables=1, rows=100_000, bags=192, steps=100)


def kinds(folder: Path, url: str | None) -> dict[str, Kind]:
    def table(backend: str, shape: Traffic, _: str) -> VirtualTable:
        name = uuid.uuid4().hex
        place = {"url": url} if backend == "ps" else {"path": folder / name}
        rows = None if backend == "ssd" else shape.rows // 20
        return VirtualTable(shape.dim, name, backend=backend, cache_rows=rows, **place)

    backends = {"SSD": "ssd", "DRAM_SSD, 5% cached": "dram_ssd"}
    backends |= {"PS, 5% cached": "ps"} if url else {}
    return {label: partial(table, backend) for label, backend in backends.items()}


def timed(call: Callable[..., object], seconds: list[float]) -> Callable[..., object]:
    def run(*arguments: object) -> object:
        start = time.perf_counter()
        result = call(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    return run


def overhead(device: torch.device, tiers: dict[str, Kind]) -> None:
    batches = LARGE.batches(device)
    print_header(f"{LARGE}, {len(batches[0]):,} ids", "Step, ms", "In the store, ms", "The rest")
    for name, kind in tiers.items():
        run, seconds = Run(LARGE, kind, device), []
        run.microseconds(batches[: LARGE.steps // 2])
        store = run.bags.virtual_table(0).durable
        store.get, store.put = timed(store.get, seconds), timed(store.put, seconds)
        start, rest = time.perf_counter(), batches[LARGE.steps // 2 :]
        run.microseconds(rest)
        step, own = (
            1e3 * each / (len(rest) - 1) for each in (time.perf_counter() - start, sum(seconds))
        )
        print_row(name, step, own, f"{1 - own / step:.0%}")
        run.bags.close(commit=False)


@click.command(help=__doc__)
@click.option("--device", type=torch.device, default=default_device)
@click.option("--folder", help="On the disk to measure. By default a temporary one.")
@click.option("--url", help="Of a Redis or Valkey server that may be left with scratch tables.")
def main(device: torch.device, folder: str | None, url: str | None) -> None:
    print(describe(device))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tiers = kinds(Path(scratch), url)
        print()
        overhead(device, tiers)
        print()
        print_hidden_shares(SMALL, tiers, device)


if __name__ == "__main__":
    main()
