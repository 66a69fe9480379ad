"""Seeded mixes of every call against dicts, with a reader and a serving table that follow."""

import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, Eviction, UnknownCommit, optim
from kernelgen.quantized import quantize
from tests.virtual.rig import IDS

DIM, FIRST, MOST_ROWS = 4, 0.25, 20
POOL = IDS[:40].tolist()
TIERS = {
    "folders": {"a": BackendType.DRAM_SSD, "b": BackendType.SSD, "c": BackendType.DRAM},
    "server": {"a": BackendType.PS, "b": BackendType.PS, "c": BackendType.DRAM_SSD},
}


class Row(NamedTuple):
    """All its elements are equal. Halving is exact, so one rounding gives the kernel's bits."""

    weight: float = FIRST
    momentum: float = 0.0
    updates: int = 0
    time: int = 0

    def after(self, gradient, now):
        momentum = rounded(self.momentum / 2 + gradient)
        return Row(rounded(self.weight - momentum / 2), momentum, self.updates + 1, now)


class State(NamedTuple):
    tables: dict[str, dict[int, Row]]
    step: int = 0

    def copy(self):
        return State({name: dict(rows) for name, rows in self.tables.items()}, self.step)


def rounded(number):
    return torch.tensor(number, dtype=torch.float32).item()


def as_dict(rows):
    columns = rows.weights[:, -1], rows.states["momentum1"][:, -1], rows.updates, rows.updated_at
    found = dict(zip(rows.ids.tolist(), map(Row, *(c.tolist() for c in columns)), strict=True))
    assert len(found) == len(rows.ids)
    return found


def batch_of(ids):
    """One id in each bag, and the same for each of the three tables."""
    return torch.tensor(ids * 3), torch.arange(3 * len(ids) + 1)


class Run:
    def __init__(self, places, tiers, seed):
        self.choices, self.now, self.folder = random.Random(seed), 0, places.folder
        self.keep = self.choices.randint(1, 3)
        shared = {"init_range": (FIRST, FIRST), "clock": lambda: self.now, "checkpoint": "commit"}
        own = {"a": {"cache_rows": 12, "device_rows": 6}, "b": {}, "c": {}}
        own["b"]["eviction"] = Eviction(max_rows=MOST_ROWS, every=3)
        self.tables = [
            places.table(tier, DIM, name, keep_commits=self.keep, **shared, **own[name])
            for name, tier in tiers.items()
        ]
        self.model, self.waiting = State({name: {} for name in tiers}), []
        self.committed, self.tags = {}, {}  # by id, with the one that was last used at the end
        self.checkpoints, self.snapshots = [], []
        self.open()
        self.commit()
        self.reader = EmbeddingBags([replace(each, read_only=True) for each in self.tables])
        self.served = quantize(self.reader, "fp32", path=self.folder / "served")

    @property
    def last(self):
        return list(self.committed)[-1]

    def open(self, commit=None):
        self.bags = EmbeddingBags([replace(each, commit=commit) for each in self.tables])
        self.optimizer = optim.MomentumSGD(self.bags, lr=0.5, momentum=0.5)

    def some_rows(self):
        name = self.choices.choice("abc")
        return self.bags.virtual_table(name), self.model.tables[name], self.choices.sample(POOL, 9)

    def some_commit(self):
        return self.choices.choice(self.bags.commits()).id

    def note_commit(self, commit):
        if commit not in self.committed:
            self.committed[commit] = self.model.copy()
        assert self.committed[commit] == self.model

    def note_rollback(self, commit):
        self.committed[commit] = self.committed.pop(commit)
        self.model, self.waiting = self.committed[commit].copy(), []

    def assert_looks_up(self, module, state, ids):
        output = module(*batch_of(ids))
        expected = [[rows.get(id_, Row()).weight for rows in state.tables.values()] for id_ in ids]
        assert output[:, ::DIM].tolist() == expected
        return output

    def backward(self):
        ids = self.choices.choices(POOL, k=10)
        self.assert_looks_up(self.bags, self.model, ids).sum().backward()
        self.waiting += ids

    def step(self):
        self.backward()
        if self.choices.random() < 0.3:
            self.prefetch()
        self.optimizer.step()
        for rows in self.model.tables.values():
            for id_ in set(self.waiting):
                rows[id_] = rows.get(id_, Row()).after(self.waiting.count(id_), self.now)
        self.model, self.waiting = self.model._replace(step=self.model.step + 1), []
        if self.model.step % 3 == 0:
            rows = self.model.tables["b"]
            for id_ in sorted(rows, key=lambda id_: (-rows[id_].time, id_))[MOST_ROWS:]:
                del rows[id_]

    def prefetch(self):
        for bags in self.bags, self.reader:
            bags.prefetch(*batch_of(self.choices.choices(POOL, k=10)))

    def write(self):
        table, rows, ids = self.some_rows()
        table.write(ids, torch.full((len(ids), DIM), float(self.now)))
        for id_ in ids:
            rows[id_] = rows.get(id_, Row(updates=1, time=self.now))._replace(weight=self.now)

    def erase(self):
        table, rows, ids = self.some_rows()
        assert table.erase(ids) == sum(rows.pop(id_, None) is not None for id_ in ids)

    def evict(self):
        table, rows, _ = self.some_rows()
        gone = [rows.pop(id_) for id_ in list(rows) if rows[id_].updates < 2]
        assert table.evict(Eviction(min_updates=2)) == len(gone)

    def commit(self):
        tag = self.choices.choice([None, "even", "odd"])
        self.note_commit(commit := self.bags.commit(tag))
        self.tags[commit] = tag

    def checkout(self):
        kept = [each.id for each in self.bags.commits()]
        name = commit = self.choices.choice([*self.committed, *kept, *kept])
        if commit not in kept:
            with pytest.raises(UnknownCommit):
                self.bags.checkout(commit)
            return
        if tag := self.tags.get(commit):
            name, commit = tag, [each for each in kept if self.tags.get(each) == tag][-1]
        self.bags.checkout(name)
        self.note_rollback(commit)

    def save(self):
        saved = self.bags.state_dict(), self.optimizer.state_dict()
        self.note_commit(self.bags.current_commit)
        self.checkpoints.append((self.bags.current_commit, saved))

    def load(self):
        if self.checkpoints:
            commit, (module, optimizer) = self.checkpoints[-1]
            self.bags.load_state_dict(module)
            self.optimizer.load_state_dict(optimizer)
            self.note_rollback(commit)

    def snapshot(self):
        self.snapshots.append((self.folder / f"{self.now}.zip", self.model.copy()))
        self.bags.snapshot(self.snapshots[-1][0])

    def restore(self):
        if self.snapshots:
            path, state = self.choices.choice(self.snapshots)
            self.bags.restore(path)
            self.model, self.waiting = state.copy(), []

    def close(self):
        self.bags.close()
        self.open()
        self.note_commit(self.bags.current_commit)
        self.waiting = []

    def abandon(self):
        commit = self.choices.choice([None, self.some_commit()])
        if self.choices.random() < 0.5:
            self.bags.close(commit=False)
        del self.bags, self.optimizer
        self.open(commit)
        self.note_rollback(commit or self.last)

    def follow(self):
        assert self.served.follow(self.reader) == self.reader.current_commit == self.last
        for module in self.served, self.reader:
            self.assert_looks_up(module, self.committed[self.last], POOL)
        for name, rows in self.committed[self.last].tables.items():
            assert as_dict(self.reader.virtual_table(name).export()) == rows
            assert self.served.has_rows(name, POOL).tolist() == [id_ in rows for id_ in POOL]

    def changes(self):
        since, until = self.some_commit(), self.some_commit()
        bags = self.choices.choice([self.bags, self.reader])
        for name, new in self.committed[until].tables.items():
            old, written, deleted = self.committed[since].tables[name], {}, []
            for chunk in bags.virtual_table(name).changes(since, until):
                written |= as_dict(chunk.written)
                deleted += chunk.deleted.tolist()
            assert written == {id_: row for id_, row in new.items() if old.get(id_) != row}
            assert deleted == sorted(old.keys() - new.keys())

    def compare(self):
        assert (self.bags.current_commit, self.optimizer.step_count) == (self.last, self.model.step)
        for name, rows in self.model.tables.items():
            table = self.bags.virtual_table(name)
            assert (as_dict(table.export()), len(table)) == (rows, len(rows))
        kept = {each.id: each.step for each in self.bags.commits()}
        assert kept.items() <= {id_: each.step for id_, each in self.committed.items()}.items()
        assert kept.keys() >= set(list(self.committed)[-self.keep :])


CALLS = ["step"] * 6 + ["commit", "checkout", "follow", "changes", "compare"] * 2
CALLS += ["backward", "prefetch", "write", "erase", "evict", "save", "load", "snapshot", "restore"]
CALLS += ["close", "abandon"]


def check_history(places, tiers, seed, calls):
    run = Run(places, TIERS[tiers], seed)
    chosen = [*run.choices.choices(CALLS, k=calls), "compare", "follow"]
    for run.now, call in enumerate(chosen, 1):
        print(run.now, call)
        getattr(run, call)()
    for bags in run.bags, run.reader:
        bags.close(commit=False)


@pytest.mark.parametrize(("tiers", "seed"), [("folders", 0), ("server", 1)])
def test_any_order_of_calls_agrees_with_dicts(places, tiers, seed):
    check_history(places, tiers, seed, calls=80)
