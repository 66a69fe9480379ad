"""An operation completes or leaves no trace, whichever call of a store fails, and however.

A script runs once for each n. In that run the n-th store call of each of its operations is
disturbed, the operation is called again, and every bit is compared with an undisturbed run. The
kinds of fault take turns, so that a call meets a different one on each tier.
"""

import copy
import os
import random
import signal
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, Eviction, HostTable, Table, VirtualTable, optim
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.stores.manifest import StoreFull
from tests.contracts.comparing import differences, snapshot
from tests.contracts.test_interruption import interrupt, run_disturbed
from tests.virtual.rig import assert_same, contents, gradient_for, ranks_for, trained

CALLS = ("get", "put", "erase", "ids", "set_layout", "prepare", "publish", "drop")
WRITES = ("put", "erase", "prepare")
KINDS = ("before", "half", "after", "full", "signal")
DIM, POOL = 4, torch.tensor([2**63 - 1 - 7 * (11 * at % 30) for at in range(30)])


class Injected(Exception):
    pass


class Terminated(BaseException):
    pass


FAULTS = (Injected, Terminated, StoreFull)


@pytest.fixture
def tmp_path():
    """In memory, since hundreds of commits would each wait for a disk."""
    with TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a few rows take every path that a large table does."""
    monkeypatch.setattr("kernelgen.stores.base.CHUNK_BYTES", 700)
    monkeypatch.setattr("kernelgen.stores.background._MOST_QUEUED", 2)
    monkeypatch.setattr("kernelgen.virtual.rows.virtual._MOST_CHUNKS_AT_ONCE", 1)
    monkeypatch.setattr("kernelgen.virtual.rows.victims._MOST_HELD", 20)


@pytest.fixture(autouse=True)
def handler():
    def terminate(*_):
        raise Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    yield
    signal.signal(signal.SIGTERM, previous)


class Faults:
    """Wraps stores. A full one stays full until the script has met its error."""

    def __init__(self):
        self.kind, self.point, self.calls = None, -1, count()
        self.is_full, self.struck = False, []

    def wrap(self, store):
        for name in CALLS:
            wrapper = self._listing if name == "ids" else partial(self._call, name)
            setattr(store, name, partial(wrapper, getattr(store, name)))

    def arm(self, kind, point):
        self.kind, self.point, self.calls = kind, point, count()

    def _listing(self, ids, *arguments):
        chunks = ids(*arguments)
        while (chunk := self._call("ids", next, chunks, None)) is not None:
            yield chunk

    def _call(self, name, function, *arguments):
        kind = self.kind if next(self.calls) == self.point else None
        if kind:
            self.struck.append((name, kind))
        if kind == "signal":
            signal.raise_signal(signal.SIGTERM)
        self.is_full |= kind == "full"
        if kind in ("half", "full") and name in ("put", "erase") and len(arguments[0]) > 1:
            function(*(each[::2].contiguous() for each in arguments))
        if self.is_full and name in WRITES:
            raise StoreFull("there is no room")
        if kind in ("before", "half"):
            raise Injected
        result = function(*arguments)
        if kind == "after":
            raise Injected
        return result


class Run:
    """Two virtual tables, a host table and a dense one, with an optimizer that sweeps."""

    def __init__(self, places, tier, site):
        self.now, self.faults, self.file = 0, Faults(), places.folder / f"{site}.zip"
        options = {"site": site, "cache_rows": 6, "clock": lambda: self.now}
        self.tables = [
            places.table(tier, DIM, "a", eviction=Eviction(max_rows=21, every=3), **options),
            places.table(tier, DIM, "b", dtype=torch.float16, **options),
            HostTable(len(POOL), DIM, "host", cache_rows=6),
            Table(len(POOL), DIM, "dense"),
        ]
        torch.manual_seed(0)
        self.open()
        for rows in self.a, self.b:
            self.faults.wrap(rows.durable)

    def open(self):
        self.bags = EmbeddingBags(self.tables)
        self.optimizer = optim.EnsembleRowwiseAdagrad(self.bags, 0.1, step_ema=2, seed=1)
        self.a, self.b = map(self.bags.virtual_table, "ab")

    def script(self):
        bags, optimizer, a, b = self.bags, self.optimizer, self.a, self.b
        weights = torch.randn(len(POOL), DIM, generator=torch.Generator().manual_seed(0))
        yield "large write", partial(a.write, POOL[:24], weights[:24])
        yield "write", partial(b.write, POOL[:9], weights[:9])
        yield from self.step(0)
        yield "prefetch", partial(bags.prefetch, *self.batch(1))
        yield from self.step(1)  # it sweeps
        yield "commit", lambda: bool(bags.commit())
        yield "snapshot", partial(bags.snapshot, self.file)
        saved = {}
        for part in bags, optimizer:
            yield "state dict", lambda p=part: saved.update({p: copy.deepcopy(p.state_dict())})
        yield "erase", partial(b.erase, POOL[::2])
        yield "write of states", partial(a.write, POOL[20:], None, {"momentum1": torch.ones(10)})
        yield from self.step(2)  # it evicts
        yield "evict", partial(a.evict, Eviction(max_age=4, max_rows=9))
        yield "restore", partial(bags.restore, self.file)
        yield from self.step(3)
        yield "erase", partial(a.erase, POOL[5:25])
        for part in optimizer, bags:
            yield "load", partial(part.load_state_dict, saved[part])
        yield "commit", lambda: bool(bags.commit())

    def batch(self, number):
        ranks = torch.randint(len(POOL), (4, 8), generator=torch.Generator().manual_seed(number))
        return torch.cat([POOL[ranks[:2]], ranks[2:]]).flatten(), torch.arange(0, 33, 4)

    def step(self, number):
        outputs = []
        yield "lookup", lambda: outputs.append(self.bags(*self.batch(number))) or outputs[-1].data
        outputs.pop().backward(gradient_for(torch.empty(2, 4 * DIM), number))
        outputs.clear()
        yield "step", self.optimizer.step

    def attempt(self, operation):
        """Whether it returned, and what. Writes that it has left queued count as its calls."""
        outcome = False, None
        with suppress(*FAULTS):
            try:
                outcome = True, operation()
            finally:
                self.settle()
        return outcome

    @uninterrupted
    def settle(self):
        for rows in self.a, self.b:
            with suppress(Injected, StoreFull):
                rows.background.call(int)

    def state(self):
        """Every bit that a commit holds. Reading it changes nothing."""
        tables = [(len(rows), rows.export()) for rows in (self.a, self.b)]
        return snapshot([tables, self.optimizer.step_count])

    def whole_state(self):
        return snapshot([self.bags.state_dict(), self.optimizer.state_dict()])


def disturbed(run, expected, point, kinds, choices):
    """Returns the number of calls that were disturbed."""
    for now, (name, operation) in enumerate(run.script()):
        run.now = now
        before, after, result = expected[run.now]
        run.faults.arm(kind := kinds[(point + run.now) % len(kinds)], point)
        has_returned, found = run.attempt(operation)
        run.faults.arm(None, -1)
        place = f"{name}, operation {run.now}, call {point}, {kind}"
        if not has_returned:
            if run.faults.is_full and choices.random() < 0.5:
                has_returned, found = run.attempt(operation)  # with no more room than before
            run.faults.is_full = False
            if choices.random() < 0.4:  # a look could repair the table, so not every run looks
                assert run.state() in (before, after), place
            found = found if has_returned else operation()
        # A signal comes once the call is complete, and takes the place of its result.
        assert kind == "signal" or snapshot(found) == result, place
        if not run.faults.is_full and choices.random() < 0.1:
            assert not differences(run.state(), after), place
    return len(run.faults.struck)


def test_every_store_call_may_fail(places, tier):
    reference, expected = Run(places, tier, "reference"), []
    state = reference.state()
    for now, (_, operation) in enumerate(reference.script()):
        reference.now = now
        result = snapshot(operation())
        expected.append((state, state := reference.state(), result))
    whole = reference.whole_state()
    reference.bags.close()
    choices, struck, turn = random.Random(0), set(), list(BackendType).index(tier)
    for point in count():
        run = Run(places, tier, f"run{point}")
        calls = disturbed(run, expected, point, KINDS[turn:] + KINDS[:turn], choices)
        assert not differences(run.whole_state(), whole), f"call {point}"
        run.bags.close(commit=False)
        run.open()
        assert not differences(run.state(), state), f"reopened after call {point}"
        run.bags.close()
        struck.update(run.faults.struck)
        if not calls:
            break
    assert {kind for _, kind in struck} == set(KINDS)
    assert {name for name, _ in struck} >= {"get", "put", "erase", "ids", "prepare", "publish"}


def fail(*_):
    raise Injected


@pytest.mark.parametrize("form", ["snapshot", "state dict"])
def test_work_that_is_owed_does_not_need_its_inputs(places, tmp_path, form):
    source, _ = trained([VirtualTable(8, "t")], range(5))
    source.snapshot(path := tmp_path / "rows.zip")
    saved = source.state_dict()
    bags, _ = trained([places.table(BackendType.SSD)], range(7, 9))
    store = bags.virtual_table(0).durable
    store.ids = fail
    with pytest.raises(Injected):
        bags.restore(path) if form == "snapshot" else bags.load_state_dict(saved)
    path.unlink()
    saved["virtual.t.weights"].zero_()
    del store.ids
    assert_same(contents(bags)["t"]["weights"], contents(source)["t"]["weights"])


def test_an_optimizer_is_checked_against_a_restore_that_is_owed(places, tmp_path):
    trained([VirtualTable(8, "t")], range(2), rule="Adam")[0].snapshot(tmp_path / "rows.zip")
    bags = EmbeddingBags([places.table(BackendType.SSD)])
    store = bags.virtual_table(0).durable
    store.ids = fail
    with pytest.raises(Injected):
        bags.restore(tmp_path / "rows.zip")
    del store.ids
    with pytest.raises(ValueError, match="optimizer layout"):
        optim.RowwiseAdagrad(bags)


def test_a_scan_goes_on_after_an_error(places):
    rows = trained([places.table(BackendType.SSD)], range(5))[0].virtual_table(0)
    ids = next(scan := rows.scan()).ids.tolist()
    rows.durable.get = fail
    with pytest.raises(Injected):
        next(scan)
    del rows.durable.get
    assert ids + [id_ for chunk in scan for id_ in chunk.ids.tolist()] == rows.export().ids.tolist()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_sweep_that_is_cut_short_at_any_line_reaches_each_row_once():
    def build():
        torch.manual_seed(0)
        tables = [VirtualTable(4, cache_rows=12, clock=float), HostTable(30, 4, cache_rows=12)]
        bags = EmbeddingBags(tables)
        return bags, optim.EnsembleRowwiseAdagrad(bags, 0.1, step_ema=1, seed=1)

    runs = build(), build()
    for point in count(step=3):
        sweep = partial(runs[0][1].updater.before_lookup, trains=True)
        place = run_disturbed(sweep, point, interrupt)
        for bags, optimizer in runs:
            bags(*ranks_for(point, 2, count=30)).sum().backward()
            optimizer.step()
        if place is None:
            break
    assert point > 100
    assert not differences(*(snapshot([each.state_dict() for each in run]) for run in runs))
