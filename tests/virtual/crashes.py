"""Kills training at random points. It forks, so it runs in a process of its own, on one thread."""

import os
import random
import signal
import sys
import time
import traceback
from importlib import import_module
from itertools import count
from pathlib import Path

import torch

from kernelgen import BackendType, VirtualTable
from tests.virtual.rig import assert_same, contents, train, trained

STEPS_PER_COMMIT = 3


def train_until_killed(tables, report):
    """Reports each commit before it starts and after it returns."""
    bags, optimizer = trained(tables)
    for step in count(optimizer.step_count, STEPS_PER_COMMIT):
        train(bags, optimizer, range(step, step + STEPS_PER_COMMIT))
        os.write(report, b"<")
        bags.commit()
        os.write(report, b">")


def in_child(function, *arguments):
    if child := os.fork():
        return child
    try:
        signal.alarm(60)
        function(*arguments)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def kill_once(tables, durations):
    """Kills the child while it opens, commits, trains or commits again. Returns its reports.

    `durations` learns how long each of those stages takes here.
    """
    listen, report = os.pipe()
    child = in_child(train_until_killed, tables, report)
    os.close(report)
    with open(listen, "rb", buffering=0) as reports:
        stage, seen = random.randrange(len(durations)), b""
        for earlier in range(stage):
            started = time.monotonic()
            seen += reports.read(1)
            durations[earlier] = time.monotonic() - started
        time.sleep(random.uniform(0, 1.2 * durations[1 if stage == 3 else stage]))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the child failed by itself"
        return seen + reports.read()


def table_on(tier, folder, url):
    place = {"url": url} if tier.tier.requires == "url" else {"path": folder / tier.name}
    cache_rows = None if tier is BackendType.SSD else 12
    return VirtualTable(8, tier.name, backend=tier, cache_rows=cache_rows, **place)


def reopen(tables, results):
    bags, optimizer = trained(tables)
    torch.save((optimizer.step_count, contents(bags)), results)
    bags.close()


def main(kills, folder, url):
    torch.set_num_threads(1)
    random.seed(0)
    tables = [table_on(member, folder, url) for member in BackendType]
    reference, reference_optimizer = trained([VirtualTable(8, table.name) for table in tables])
    trained([VirtualTable(8)], range(1))  # loads the kernels once, for every child
    for module in ("redis", "rocksdict"):
        import_module(module)

    durations = [0.01] * 4
    step = within_commits = 0
    for _ in range(kills):
        reports = kill_once(tables, durations)
        assert os.waitpid(in_child(reopen, tables, folder / "found.pt"), 0)[1] == 0
        reached, found = torch.load(folder / "found.pt")
        commits, rest = divmod(reached - step, STEPS_PER_COMMIT)
        assert rest == 0 and reports.count(b">") <= commits <= reports.count(b"<"), reports
        train(reference, reference_optimizer, range(step, reached))
        assert_same(found, contents(reference))
        step = reached
        within_commits += reports.endswith(b"<")
    print(step, within_commits)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
