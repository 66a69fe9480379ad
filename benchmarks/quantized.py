"""The forward pass over quantized tables, through the public module, beside FBGEMM."""

import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import click
import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.workloads import WORKLOADS, Workload
from kernelgen import fbgemm
from kernelgen.quantized import QuantizedEmbeddingBags

INPUTS = 4
FORMATS = ("int8", "int4")
SMALL_BATCHES = {
    "one-request": Workload((100_000,) * 8, 64, 1, (10,) * 8, 1.05),
    "batch-16": Workload((100_000,) * 26, 32, 16, (2,) * 26, 1.05),
}
ALL = SMALL_BATCHES | WORKLOADS


def random_module(
    workload: Workload, name: str, device: torch.device, **options: Any
) -> QuantizedEmbeddingBags:
    """Its output is fp16, which is FBGEMM's default."""
    module = QuantizedEmbeddingBags(
        workload.tables, name, device=device, output_dtype=torch.float16, **options
    )
    for rows in module.weights:
        header = torch.randn(len(rows), 2, device=device) * torch.tensor([0.01, 1], device=device)
        rows.random_()[:, :4] = header.half().view(torch.uint8)
    return module


def fbgemm_twin(module: QuantizedEmbeddingBags) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as peer

    location = peer.EmbeddingLocation["HOST" if module.device.type == "cpu" else "DEVICE"]
    specs = [
        (table.name, table.rows, table.dim, peer.SparseType(row_format.name), location)
        for table, row_format in zip(module.tables, module.formats, strict=True)
    ]
    weights = [(rows[:, 4:], rows[:, :4]) for rows in module.weights]
    return peer.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device=module.device, weight_lists=weights
    )


def rotating(module: Callable[..., Tensor], batches: list[list[Tensor]]) -> timing.Call:
    return lambda turn: module(*batches[turn % len(batches)])


def batches_of(workload: Workload, device: torch.device) -> list[list[Tensor]]:
    """In int32, which is FBGEMM's default."""
    return [[each.int() for each in workload.sample(seed, device)] for seed in range(INPUTS)]


def measure(workload: Workload, name: str, device: torch.device) -> tuple[list[object], float]:
    module, batches = random_module(workload, name, device), batches_of(workload, device)
    calls = [rotating(module, batches)]
    if importlib.util.find_spec("fbgemm_gpu"):
        calls.append(rotating(fbgemm_twin(module), batches))
        found, expected = (torch.as_tensor(call(0)).float() for call in calls)
        error = float((found - expected).norm() / expected.norm())
        assert error < 2e-3, f"the outputs differ by {error}"
    ours, theirs, *_ = *timing.time_eager(calls, device, INPUTS), float("nan")
    cells: list[object] = [theirs, ours, timing.speedup(theirs / ours)]
    if device.type == "cuda":
        cells.append(timing.time_graph(calls[0], device, INPUTS))
    return cells, theirs / ours


def adapter_overhead(device: torch.device) -> dict[str, float]:
    """What `kernelgen.fbgemm` adds to a call of the module inside it, for one id."""
    location = fbgemm.EmbeddingLocation["HOST" if device.type == "cpu" else "DEVICE"]
    adapters = {
        "quantized": fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", 1000, 64, fbgemm.SparseType.INT8, location)], device=device
        ),
        "training": fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(1000, 64, location, fbgemm.ComputeDevice(device.type))], device=device
        ),
    }
    batches = batches_of(Workload((1000,), 64, 1, (1,), 0), device)
    overheads = {}
    for name, adapter in adapters.items():
        calls = [rotating(adapter, batches), rotating(adapter.bags, batches)]
        outer, inner = timing.time_eager(calls, device)
        overheads[name] = outer - inner
    return overheads


@click.command(help=__doc__)
@click.option("--device", type=torch.device, default=timing.default_device)
@click.argument("names", nargs=-1, type=click.Choice(list(ALL)))
def main(device: torch.device, names: tuple[str, ...]) -> None:
    print(f"{timing.describe(device)}. Times in µs.\n")
    titles = ["Ours", "Speed-up", *["Ours, graph replay"] * (device.type == "cuda")]
    timing.print_header("Workload", *(t for f in FORMATS for t in (f"FBGEMM {f}", *titles)))
    ratios = []
    for name in names or (ALL if device.type == "cpu" else WORKLOADS):
        results = [measure(ALL[name].on(device), each, device) for each in FORMATS]
        timing.print_row(name, *(cell for cells, _ in results for cell in cells))
        ratios.append([ratio for _, ratio in results])
    for name, own in zip(FORMATS, zip(*ratios, strict=True), strict=True):
        print(f"\nGeometric mean for {name}: {timing.speedup(statistics.geometric_mean(own))}")
    for name, overhead in adapter_overhead(device).items():
        print(f"\nThe {name} adapter of kernelgen.fbgemm adds {overhead:.1f} µs to a call.")


if __name__ == "__main__":
    main()
