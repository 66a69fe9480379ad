"""The memory and the speed of virtual tables on an SSD.

Rows are 128 fp32 weights with rowwise Adagrad. Ids follow a power law, and are spread over int64.
"""

import itertools
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

from benchmarks.memory import resident_bytes
from benchmarks.timing import (
    default_device,
    describe,
    print_header,
    print_row,
    speedup,
)
from benchmarks.workloads import draw_ids
from kernelgen import EmbeddingBags, VirtualTable, optim

DIM = 128
EXPONENT = 1.05
SPREAD = 0x5851F42D4C957F2D  # odd, so multiplying by it permutes int64

Step = Callable[..., None]
_seeds = itertools.count()


def power_law(rows: int, count: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(next(_seeds))
    return draw_ids(count, rows, EXPONENT, generator)


def stepper(bags: EmbeddingBags) -> Step:
    optimizer, gradients = optim.RowwiseAdagrad(bags), {}

    def step(ids: Tensor, offsets: Tensor) -> None:
        output = bags(ids, offsets)
        if output.shape not in gradients:
            gradients[output.shape] = torch.randn_like(output)
        output.backward(gradients[output.shape])
        optimizer.step()

    return step


def every_row(rows: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A batch at a time, so that the ids do not count as the table's memory."""
    size = 2**13 if device.type == "cpu" else 2**22
    for first in range(0, rows, size):
        numbers = torch.arange(first, min(first + size, rows), device=device)
        yield numbers, torch.tensor([0, len(numbers)], device=device)


class BareRocksdict:
    """Reads and rewrites each batch's distinct rows, with its keys and value made beforehand."""

    def __init__(self, path: Path, row_bytes: int) -> None:
        import rocksdict

        blocks = rocksdict.BlockBasedOptions()
        blocks.set_block_size(2048)
        blocks.set_data_block_index_type(rocksdict.DataBlockIndexType.binary_and_hash())
        blocks.set_bloom_filter(10, False)
        blocks.disable_cache()
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_allow_mmap_reads(True)
        options.set_write_buffer_size(256 << 20)
        options.set_target_file_size_base(256 << 20)
        self.db = rocksdict.Rdict(str(path), options)
        self.new_batch = rocksdict.WriteBatch
        self.unlogged = rocksdict.WriteOptions()
        self.unlogged.disable_wal = True
        self.value = bytes(torch.randint(256, (row_bytes,)).tolist())

    @staticmethod
    def keys(ids: Tensor) -> list[bytes]:
        return sorted(ids.unique().cpu().numpy().byteswap().view("V8").tolist())

    def put(self, keys: list[bytes]) -> None:
        batch = self.new_batch(raw_mode=True)
        deque(map(batch.put, keys, [self.value] * len(keys)), maxlen=0)
        self.db.write(batch, self.unlogged)

    def step(self, keys: list[bytes]) -> None:
        assert None not in self.db.get(keys)
        self.put(keys)


def filled(table: VirtualTable, rows: int, device: torch.device) -> tuple[EmbeddingBags, Step]:
    torch.manual_seed(0)
    bags = EmbeddingBags([table], device=device)
    step = stepper(bags)
    for numbers, offsets in every_row(rows, device):
        step(numbers * SPREAD, offsets)
    bags.commit()
    return bags, step


def steady_milliseconds(step: Callable[[Any], object], batches: Sequence[object]) -> float:
    """The mean of the second half, so that caches are warm and compactions are paid for."""
    ends = []
    for batch in batches:
        step(batch)
        ends.append(time.perf_counter())
    half = len(ends) // 2
    return 1e3 * (ends[-1] - ends[-1 - half]) / half


def ssd(device: torch.device, folder: Path, rows: int = 1_000_000) -> None:
    """One store at a time, since each goes on working in the background."""
    offsets = torch.arange(2049, device=device) * 16
    batches = [power_law(rows, 2048 * 16, device) * SPREAD for _ in range(120)]
    times, results = {}, []
    for name, cached in (("SSD", None), ("DRAM_SSD", rows // 10)):
        table = VirtualTable(DIM, backend=name, path=folder / name, cache_rows=cached)
        bags, step = filled(table, rows, device)
        times[name] = steady_milliseconds(partial(step, offsets=offsets), batches)
        results.append(bags.virtual_table(0).read(batches[0]).weights)
        row_bytes = bags.virtual_table(0).statistics().row_bytes
        bags.close(commit=False)
    assert torch.equal(*results)

    bare = BareRocksdict(folder / "bare", row_bytes)
    for numbers, _ in every_row(rows, torch.device("cpu")):
        bare.put(bare.keys(numbers * SPREAD))
    bare.db.flush()
    keys = list(map(bare.keys, batches))
    above = steady_milliseconds(bare.step, keys)
    bare.db.close()

    distinct = round(statistics.mean(map(len, keys)))
    title = f"{rows:,} rows; {len(batches[0]):,} ids a step, {distinct:,} distinct"
    print_header(title, "Step, ms", "Speed against the line above")
    print_row("rocksdict alone", above, "")
    for name, milliseconds in times.items():
        print_row(name, milliseconds, speedup(above / milliseconds))
        above = milliseconds


def memory(_: torch.device, folder: Path, cache_rows: int = 2**20) -> None:
    cpu = torch.device("cpu")
    for rows, name in ((2**12, "warm-up"), (cache_rows, "t")):  # the first loads the libraries
        before = resident_bytes()
        table = VirtualTable(DIM, name, backend="dram_ssd", path=folder / name, cache_rows=rows)
        bags = EmbeddingBags([table], device=cpu)
        step, growth = stepper(bags), []
        for numbers, offsets in every_row(10 * rows, cpu):
            step(numbers * SPREAD, offsets)
            growth.append((resident_bytes() - before) / 2**20)
        found = bags.statistics()[name]
        bags.close(commit=False)
    print_header("Table, in caches", "Table, MiB", "Peak growth of the process, MiB")
    for tenths in (1, 2, 5, 10):
        size = found.rows * found.row_bytes / 2**20 * tenths / 10
        print_row(tenths, size, max(growth[: len(growth) * tenths // 10]))


# Memory is first, before anything else has grown the allocator's pools.
PARTS = {"memory": memory, "ssd": ssd}


@click.command(help=__doc__)
@click.option("--device", type=torch.device, default=default_device)
@click.option("--folder", help="On the disk to measure. By default a temporary one.")
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(device: torch.device, folder: str | None, parts: tuple[str, ...]) -> None:
    print(describe(device))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, run in PARTS.items():
            if name in (parts or PARTS):
                print()
                run(device, Path(scratch))


if __name__ == "__main__":
    main()
