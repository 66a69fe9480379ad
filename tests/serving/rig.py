"""A model of keyed tables in dicts, and the means to serve them on any device."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from kernelgen import EmbeddingBags, VirtualTable
from kernelgen.quantized import quantize
from kernelgen.runtime.devices import RUNTIMES
from tests.simulation import forget_chosen_kernels

EDGE_IDS = [-(2**63), 2**63 - 1, -1, 0, 1, 2**32, -(2**63) + 1]


@contextmanager
def on_cpu():
    """Sets any simulated device aside, so that what a test expects comes from the CPU."""
    with patch.dict(RUNTIMES, {"cpu": RUNTIMES["cpu"]} | RUNTIMES, clear=True):
        forget_chosen_kernels()
        try:
            yield
        finally:
            forget_chosen_kernels()


def random_ids(count):
    return torch.randint(-(2**63), 2**63 - 1, (count,))


def changes(ids=(), weights=None, deleted=(), dim=8):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    weights = torch.randn(len(ids), dim) if weights is None else weights
    written = SimpleNamespace(ids=ids, weights=weights)
    return SimpleNamespace(written=written, deleted=torch.as_tensor(deleted, dtype=torch.int64))


def one_each(ids, device="cpu"):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    return ids.to(device), torch.arange(len(ids) + 1, device=device)


class Model:
    """One keyed table of fp32 rows, whose unknown ids are zeros, beside a dict of what it holds."""

    def __init__(self, rows=300, dim=8, **options):
        ids, weights = random_ids(rows), torch.randn(rows, dim)
        with on_cpu():
            source = EmbeddingBags([VirtualTable(dim, "user")])
            self.served = quantize(source, "fp32", unknown_ids="zeros", **options)
        self.served.apply({"user": changes(ids, weights)}, since=None, until="0")
        self.dim, self.rows = dim, dict(zip(ids.tolist(), weights, strict=True))
        self.seen, self._commits = set(self.rows), map(str, itertools.count(1))

    def draw(self, new=5, updated=20, deleted=5):
        """Changes to ids that have a row, that once had one, and that never had."""
        known = torch.tensor(sorted(self.seen), dtype=torch.int64)
        known = known[torch.randperm(len(known))]
        ids = torch.cat([known[:updated], random_ids(new)])
        gone = torch.cat([known[updated : updated + deleted], random_ids(1)])
        return changes(ids, deleted=gone, dim=self.dim)

    def record(self, change):
        self.seen |= {*change.written.ids.tolist(), *change.deleted.tolist()}
        for each in change.deleted.tolist():
            self.rows.pop(each, None)
        self.rows.update(zip(change.written.ids.tolist(), change.written.weights, strict=True))

    def step(self, **counts):
        change, since = self.draw(**counts), self.served.current_commit
        self.served.apply({"user": [change]}, since=since, until=next(self._commits))
        self.record(change)

    def is_served_by(self, served, rows=None):
        rows, ids = self.rows if rows is None else rows, sorted(self.seen)
        expected = torch.stack([rows.get(each, torch.zeros(self.dim)) for each in ids])
        found = served(*one_each(ids, served.device)).cpu()
        return torch.equal(found, expected) and served.row_counts == {"user": len(rows)}
