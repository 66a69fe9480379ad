"""Runs a scenario in a group of gloo processes, which meet through a file and talk on loopback."""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as processes

# One import of TorchRec, in the server, serves every group.
processes.set_forkserver_preload(["tests.torchrec.scenarios"])


def run(scenario, ranks, folder, *arguments):
    meeting = folder / f"meeting-{time.monotonic_ns()}"
    context = processes.start_processes(
        _enter, (ranks, meeting, scenario, arguments), ranks, False, start_method="forkserver"
    )
    deadline = time.monotonic() + 300
    try:
        while not context.join(timeout=1):
            assert time.monotonic() < deadline, "the ranks are waiting for each other"
    finally:
        for process in context.processes:
            process.kill()
            process.join()


def _enter(rank, ranks, meeting, scenario, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    scenario(*arguments)
    dist.barrier()
    dist.destroy_process_group()
