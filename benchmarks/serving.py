"""Times lookups by id against a dense quantized table's: `python -m benchmarks.serving [device]`.

Both hold as many int8 rows, and are given the same traffic. The keyed tables lie in a file, and
their ids are spread over all of int64.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import (
    Call,
    default_device,
    describe,
    print_header,
    print_row,
    speedup,
    time_eager,
    time_graph,
)
from benchmarks.workloads import Workload, draw_ids
from kernelgen import EmbeddingBags, VirtualTable
from kernelgen.quantized import QuantizedEmbeddingBags, ServingBags, quantize
from kernelgen.virtual.rows import Rows
from kernelgen.virtual.rows.changes import Changes

UNKNOWN = 0.05  # of the ids in a batch
WORKLOADS = {
    "one-request": Workload((10_000,) * 4, 64, 1, (5,) * 4, 1.05),
    "tiny": Workload((10_000,) * 4, 64, 256, (5,) * 4, 1.05),
    "one-table": Workload((10**6,), 64, 65536, (16,), 1.05),
    "many-tables": Workload((5_000,) * 128, 64, 2048, (10,) * 128, 1.05),
    "one-hot": Workload((50_000,) * 16, 32, 65536, (1,) * 16, 1.05),
    "narrow": Workload((500_000,) * 4, 16, 32768, (20,) * 4, 1.05),
    "narrow-uniform": Workload((4 * 10**6,), 16, 65536, (32,), 0),
    "wide-uniform": Workload((250_000,) * 4, 128, 16384, (32,) * 4, 0),
}


def writing(ids: Tensor, dim: int, device: torch.device) -> Changes:
    weights = torch.rand(1, dim, device=device).expand(len(ids), dim)
    return Changes(Rows(ids, weights, {}, ids, ids), ids[:0])


def hashed(rows: Tensor) -> Tensor:
    return rows * 0x5851F42D4C957F2D + 0x14057B7EF767814F


def keyed_tables(work: Workload, path: Path, device: torch.device) -> ServingBags:
    source = EmbeddingBags([VirtualTable(work.dim) for _ in work.rows])
    served = quantize(source, "int8", device, output_dtype=torch.float16, path=path)
    assert isinstance(served, ServingBags)
    rows = [writing(hashed(torch.arange(count)), work.dim, device) for count in work.rows]
    return served.apply(dict(enumerate(rows)), since=None, until="0")


def measure(name: str, work: Workload, device: torch.device, path: Path) -> None:
    dense = QuantizedEmbeddingBags(work.tables, "int8", device=device, output_dtype=torch.float16)
    keyed = keyed_tables(work, path, device)
    batches = [work.sample(seed, device) for seed in range(4)]
    known = [(hashed(ids), offsets) for ids, offsets in batches]
    some_unknown = [
        (ids.where(torch.rand(len(ids), device=device) > UNKNOWN, ids + 1), offsets)
        for ids, offsets in known
    ]

    # Training changes the rows that are looked up most.
    changed, generator = ServingBags(path, device), torch.Generator().manual_seed(0)
    drawn = [draw_ids(rows // 20, rows, work.skew, generator).unique() for rows in work.rows]
    changes = {at: writing(hashed(ids), work.dim, device) for at, ids in enumerate(drawn)}
    start = time.perf_counter()
    changed.apply(changes, since="0", until="1")
    applying = f"{sum(map(len, drawn)):,} in {1e3 * (time.perf_counter() - start):.0f} ms"

    def call(module: torch.nn.Module, inputs: list[tuple[Tensor, Tensor]]) -> Call:
        return lambda turn: module(*inputs[turn % len(inputs)])

    calls = [call(dense, batches), call(keyed, known), call(changed, known)]
    calls.append(call(keyed, some_unknown))
    timings = {name: time_eager(calls, device, rounds=5 if device.type == "cuda" else 15)}
    if device.type == "cuda":
        timings[f"{name}, replayed"] = [time_graph(each, device, rounds=3) for each in calls]
    for title, (base, *others) in timings.items():
        print_row(title, base, others[0], *(speedup(each / base) for each in others), applying)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", type=torch.device, default=default_device())
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    device = torch.empty(0, device=arguments.device).device
    print(describe(device), end="\n\n")
    ratios = ("Keyed / dense", "After changes", f"With {UNKNOWN:.0%} drawn")
    print_header("Workload", "Dense, µs", "Keyed, µs", *ratios, "Rows changed")
    for name in arguments.only:
        work = WORKLOADS[name]
        if device.type == "cpu":
            work = replace(work, batch=min(work.batch, 2**18 // sum(work.bag_lengths)))
        with tempfile.TemporaryDirectory() as folder:
            measure(name, work, device, Path(folder, "rows"))


if __name__ == "__main__":
    main()
