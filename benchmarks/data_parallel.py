"""Times a training step under DistributedDataParallel, on CPU ranks that talk on loopback.

python -m benchmarks.data_parallel [--ranks 2] [--workload criteo-kaggle]
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import describe, print_header, print_row, speedup
from benchmarks.workloads import WORKLOADS, Workload
from kernelgen import EmbeddingBags, optim

CPU = torch.device("cpu")
INPUTS, ROUNDS, LR = 4, 15, 0.01


class TorchBags(nn.ModuleList):
    def __init__(self, bags: EmbeddingBags) -> None:
        options = {"mode": "sum", "sparse": True, "freeze": False, "include_last_offset": True}
        super().__init__(
            nn.EmbeddingBag.from_pretrained(w.clone(), **options) for w in bags.weights
        )

    def forward(self, *features: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([table(*own) for table, own in zip(self, features, strict=True)], dim=1)


def by_feature(indices: Tensor, offsets: Tensor, batch: int) -> list[tuple[Tensor, Tensor]]:
    bounds = offsets.unfold(0, batch + 1, batch)
    return [(indices[own[0] : own[-1]], own - own[0]) for own in bounds]


def time_steps(workload: Workload) -> list[float]:
    """The median step of torch's tables and of ours, in µs. They take turns."""
    bags = EmbeddingBags(workload.tables)
    peer = TorchBags(bags)
    batches = [workload.sample(INPUTS * dist.get_rank() + at, CPU) for at in range(INPUTS)]
    gradient = torch.randn(workload.batch, len(workload.rows) * workload.dim) / workload.batch
    sides = (
        (
            DistributedDataParallel(peer),
            torch.optim.SGD(peer.parameters(), lr=LR),
            [by_feature(*batch, workload.batch) for batch in batches],
        ),
        (DistributedDataParallel(bags), optim.SGD(bags, lr=LR), batches),
    )
    samples: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):  # the first compiles, and fills the allocator's pools
        for (model, optimizer, inputs), own in zip(sides, samples, strict=True):
            dist.barrier()
            start = time.perf_counter()
            for batch in inputs:
                model(*batch).backward(gradient)
                optimizer.step()
                optimizer.zero_grad()
            dist.barrier()
            own.append(1e6 * (time.perf_counter() - start) / INPUTS)
    torch.testing.assert_close(bags.weights, [table.weight.detach() for table in peer])
    return [statistics.median(own[1:]) for own in samples]


def run_rank(rank: int, ranks: int, name: str, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
    theirs, ours = time_steps(WORKLOADS[name].on(CPU))
    if rank == 0:
        print(f"{ranks} ranks, each on {describe(CPU)}\n")
        print_header("SGD step, µs", "nn.EmbeddingBag(sparse=True)", "kernelgen", "Speed-up")
        print_row(name, theirs, ours, speedup(theirs / ours))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--workload", choices=WORKLOADS, default="criteo-kaggle")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, options.workload, folder
        torch.multiprocessing.spawn(run_rank, arguments, options.ranks)


if __name__ == "__main__":
    main()
