"""Which rows an eviction finds, when a table's own one runs, and what counts as age."""

import json
import zipfile
import zlib
from dataclasses import replace

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, Eviction, StoreError, VirtualTable
from kernelgen.virtual.rows.downtime import Downtime
from kernelgen.virtual.rows.virtual import VirtualRows
from tests.virtual.rig import IDS, assert_same, contents, train, trained
from tests.virtual.test_rows import ids_of, update

NEW_IN_3 = ("trained_by", "distribution", "saved_at", "downtime", "undated_downtime")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def edited(text, without=(), **changes):
    """A manifest, with a checksum that matches."""
    body = {key: x for key, x in json.loads(text).items() if key not in without} | changes
    head = {key: body.pop(key) for key in ("format_version", "checksum")}
    head["checksum"] = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    return json.dumps(head | body)


def edit_snapshot(path, without=(), **changes):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    members["0/manifest.json"] = edited(members["0/manifest.json"], without, **changes)
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            new.writestr(name, data)


@pytest.fixture
def scans(monkeypatch):
    """The size of the table at each scan."""
    sizes, chunks = [], VirtualRows.chunks

    def counted(rows, *ends):
        sizes.append(len(rows))
        yield from chunks(rows, *ends)

    monkeypatch.setattr(VirtualRows, "chunks", counted)
    return sizes


@pytest.mark.parametrize("spread", [3, 2**62], ids=["ties", "all distinct"])
@pytest.mark.parametrize("kept", [0, 1, 130, 399])
def test_the_newest_rows_stay_when_little_fits_in_memory(monkeypatch, spread, kept):
    monkeypatch.setattr("kernelgen.stores.base.CHUNK_BYTES", 1000)
    monkeypatch.setattr("kernelgen.virtual.rows.victims._MOST_HELD", 10)
    monkeypatch.setattr("kernelgen.virtual.rows.victims._MOST_TIMES", 8)
    bags = EmbeddingBags([VirtualTable(2, "t")])
    bags.virtual_table(0).write(IDS)
    saved, generator = bags.state_dict(), torch.Generator().manual_seed(0)
    history = saved["virtual.t.history"]
    history[:, 0] = torch.randint(-spread, spread, (400,), generator=generator)
    history[:, 1] = torch.randint(1, 5, (400,), generator=generator)
    bags.load_state_dict(saved)
    rows = zip(saved["virtual.t.ids"].tolist(), history.tolist(), strict=True)
    passing = sorted((-time, id_) for id_, (time, updates) in rows if updates >= 2)
    expected = sorted(id_ for _, id_ in passing[:kept])
    deleted = bags.virtual_table(0).evict(Eviction(min_updates=2, max_rows=kept))
    assert (ids_of(bags), deleted) == (expected, 400 - len(expected))


@pytest.mark.parametrize(("most", "batch"), [(10, 1), (2000, 20)])
def test_max_rows_is_kept_close_by_scans_that_new_rows_pay_for(scans, most, batch):
    bags, optimizer = trained([VirtualTable(2, eviction=Eviction(max_rows=most))])
    for step in range(300):
        update(bags, optimizer, list(range(step * batch, (step + 1) * batch)))
        assert len(bags.virtual_table(0)) <= 1.15 * most
    assert sum(scans) <= 12 * 300 * batch
    assert ids_of(bags)[-most:] == list(range(300 * batch - most, 300 * batch))


def test_max_age_alone_runs_by_the_clock(scans):
    clock = Clock()
    bags, optimizer = trained([VirtualTable(2, eviction=Eviction(max_age=40), clock=clock)])
    for clock.now in range(1, 101):
        update(bags, optimizer, [clock.now])
        assert len(bags.virtual_table(0)) <= 50
    assert len(scans) == 10 and ids_of(bags) == list(range(60, 101))


def test_min_updates_alone_gives_rows_time_to_pass():
    bags, optimizer = trained([VirtualTable(2, eviction=Eviction(min_updates=3))])
    for step in range(256):
        assert len(bags.virtual_table(0)) == step + min(step, 50)
        update(bags, optimizer, [step % 50, 1000 + step])
    assert ids_of(bags) == list(range(50))


def test_a_resumed_run_evicts_the_same_rows(places, tier):
    options = {"eviction": Eviction(max_rows=60), "clock": float}
    expected = contents(trained([VirtualTable(8, "t", **options)], range(16))[0])
    trained([places.table(tier, **options)], range(9))[0].close()
    assert_same(contents(trained([places.table(tier, **options)], range(9, 16))[0]), expected)
    assert len(expected["t"]["ids"]) <= 66


def test_every_follows_a_step_count_that_was_set():
    bags, optimizer = trained([VirtualTable(2, eviction=Eviction(max_rows=1, every=10))])
    optimizer.step_count = 8
    for ids, left in (([1, 2], [1, 2]), ([3], [3])):
        update(bags, optimizer, ids)
        assert ids_of(bags) == left


def test_a_step_with_nothing_due_reads_no_table(monkeypatch):
    eviction = Eviction(max_rows=10**6, max_age=10**6, min_norm=1e-9)
    bags, optimizer = trained([VirtualTable(8, eviction=eviction, clock=float)])
    monkeypatch.setattr("kernelgen.virtual.evictions.Evictions._evict_where_due", None)
    train(bags, optimizer, range(20))
    assert optimizer.step_count == 20


def test_a_step_returns_although_its_eviction_fails(places):
    def fail(*_):
        raise StoreError("injected")

    table = places.table(BackendType.SSD, eviction=Eviction(max_rows=1, every=2))
    bags, optimizer = trained([table])
    update(bags, optimizer, [1, 2])
    store = bags.virtual_table(0).durable
    store.ids = fail
    update(bags, optimizer, [3])
    with pytest.raises(StoreError, match="injected"):
        update(bags, optimizer, [4])
    del store.ids
    assert optimizer.step_count == 2 and ids_of(bags) == [3]


def test_downtime_is_not_age(places, tier):
    clock = Clock()
    tables = [places.table(tier, clock=clock)]
    for row, start in enumerate((0, 10_000, 20_000)):  # each run lasts 10 s
        clock.now = start
        bags, optimizer = trained(tables)
        update(bags, optimizer, [row])
        clock.now += 10
        bags.close()
    clock.now = 30_000
    rows = EmbeddingBags(tables).virtual_table(0)
    assert rows.export().updated_at.tolist() == [0, 10_000, 20_000]
    assert [rows.evict(Eviction(max_age=age)) for age in (30, 29, 20, 19)] == [0, 1, 0, 1]
    clock.now += 10
    assert rows.evict(Eviction(max_age=19)) == 1


@pytest.mark.parametrize("form", ["snapshot", "old snapshot", "state dict"])
def test_time_in_a_file_is_not_age(tmp_path, form):
    clock, path = Clock(), tmp_path / "rows.zip"
    source, bags = (EmbeddingBags([VirtualTable(2, "t", clock=clock)]) for _ in range(2))
    for clock.now in (0, 50, 100):
        source.virtual_table(0).write([clock.now])
    source.snapshot(path)
    clock.now = 10**6
    if form == "old snapshot":
        edit_snapshot(path, NEW_IN_3, format_version=2)
    bags.load_state_dict(source.state_dict()) if form == "state dict" else bags.restore(path)
    assert bags.virtual_table(0).evict(Eviction(max_age=60)) == 1


@pytest.mark.parametrize("own", [None, Eviction(max_age=60)], ids=["on request", "own"])
def test_an_old_store_was_down_from_its_last_update(places, monkeypatch, own):
    clock, manifest = Clock(), VirtualRows.manifest
    tables = [places.table(BackendType.SSD, clock=clock, eviction=own)]
    bags = EmbeddingBags(tables)
    for clock.now in (0, 50, 100):
        bags.virtual_table(0).write([clock.now])
    with monkeypatch.context() as patch:
        patch.setattr(VirtualRows, "manifest", lambda rows: replace(manifest(rows), saved_at=None))
        bags.close()
    clock.now = 10**6
    bags = EmbeddingBags(tables)
    bags.virtual_table(0).write([7])
    bags.close()
    clock.now = 10**7
    bags = EmbeddingBags(tables)
    assert bags.virtual_table(0).evict(Eviction(max_age=60)) == 1
    assert ids_of(bags) == [7, 50, 100]


def test_many_restarts_take_bounded_room_and_lose_no_downtime():
    downtime = Downtime()
    for run in range(1000):
        downtime = downtime.resumed(100 * run + 1, 100 * run + 100)
    assert len(downtime.spans) == 256 and downtime.uptime(100_000) == 1000
