"""Servers, tables on any tier, and training that any process can repeat."""

import os
import shutil
import socket
import subprocess
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, VirtualTable, optim

EXTREMES = [0, -1, 1, -7, -(2**63), -(2**63) + 1, 2**63 - 1, 2**32, 2**40]
_INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelgen-ci"
# Where each server may be. .ci/install.d/virtual.sh installs them.
PROGRAMS = {
    "redis": ["redis-server"],
    "valkey": [_INSTALLED / "valkey/bin/valkey-server", "valkey-server"],
    "redis8": [_INSTALLED / "redis8/bin/redis-server"],
}


def find_program(kind):
    return next(filter(None, map(shutil.which, PROGRAMS[kind])), None)


def kind_for(test):
    """Deals tests out between Redis and Valkey, unless KERNELGEN_TEST_SERVER names one for all."""
    kinds = [kind for kind in ("redis", "valkey") if find_program(kind)] or ["redis"]
    return os.environ.get("KERNELGEN_TEST_SERVER") or kinds[zlib.crc32(test.encode()) % len(kinds)]


class Server:
    """A real Redis or Valkey on loopback, with its files in `folder`."""

    def __init__(self, folder, *options, kind=None):
        self.redis = pytest.importorskip("redis")
        self.kind = kind or kind_for(os.environ.get("PYTEST_CURRENT_TEST", ""))
        self.program = find_program(self.kind)
        if self.program is None:
            pytest.skip(f"no {self.kind} server")
        folder.mkdir(exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder]
        self.options += ["--save", "", "--hz", 500, "--databases", 64, *options]

    def url(self, database=0):
        return f"redis://127.0.0.1:{self.port}/{database}"

    def client(self, database=0):
        return self.redis.Redis.from_url(self.url(database))

    def start(self):
        command = [self.program, *map(str, self.options)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any("eady to accept" in line for line in self.process.stdout), "it did not start"
        with self.client() as client:  # nobody reads its log from here on
            client.config_set("loglevel", "warning")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()


class Places:
    """Gives each (tier, site, table name) its own empty folder or database, the same every time."""

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.databases = defaultdict(lambda: len(self.databases))

    def table(self, tier, dim=8, name="t", site="main", **options):
        if tier.tier.requires == "url":
            if not self.databases:
                with self.server().client() as client:
                    client.flushall()
            options["url"] = self.server().url(self.databases[site])
        else:
            pytest.importorskip("rocksdict")
            options["path"] = self.folder / site / tier.name / name
        if tier is not BackendType.SSD:
            options.setdefault("cache_rows", 24)
        return VirtualTable(dim, name, backend=tier, **options)


def spread_ids(count):
    """Distinct ids from all over int64."""
    generator = torch.Generator().manual_seed(count)
    drawn = torch.randint(-(2**63), 2**63 - 1, (count - len(EXTREMES),), generator=generator)
    return torch.cat([torch.tensor(EXTREMES), drawn])


IDS = spread_ids(400)


def ranks_for(step, features=1, bags=6, count=400):
    """A skewed batch of numbers below `count`, and its offsets."""
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(6, (features * bags,), generator=generator)
    ranks = (count * torch.rand(int(lengths.sum()), generator=generator) ** 2).long()
    return ranks, torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def batch_for(bags, step):
    ranks, offsets = ranks_for(step, len(bags.feature_tables))
    return IDS[ranks].to(bags.device), offsets.to(bags.device)


def gradient_for(output, step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(output.shape, generator=generator).to(output)


def train(bags, optimizer, steps):
    for step in steps:
        output = bags(*batch_for(bags, step))
        output.backward(gradient_for(output, step))
        optimizer.step()


def trained(tables, steps=(), device="cpu", rule="RowwiseAdagrad"):
    bags = EmbeddingBags(tables, device=device)
    optimizer = getattr(optim, rule)(bags, lr=0.1, seed=5)
    train(bags, optimizer, steps)
    return bags, optimizer


def contents(bags):
    """Every bit of every virtual table, but for the times."""
    found = {}
    for table in bags.tables:
        if isinstance(table, VirtualTable):
            rows = bags.virtual_table(table.name).export()
            assert len(rows.ids) == len(bags.virtual_table(table.name))
            found[table.name] = {"ids": rows.ids, "weights": rows.weights, "updates": rows.updates}
            found[table.name] |= rows.states
    return found


def expected_after(steps, names=("t",), device="cpu", **options):
    """What tables that are wholly in memory hold after those steps."""
    tables = [VirtualTable(8, name, **options) for name in names]
    return contents(trained(tables, steps, device)[0])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
