"""The last few commits stay, and tables roll back to them together."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, StoreError, UnknownCommit, VirtualTable, optim
from kernelgen.stores.manifest import Manifest
from tests.virtual.rig import (
    IDS,
    assert_same,
    batch_for,
    contents,
    expected_after,
    files_in,
    train,
    trained,
)

SSD = BackendType.SSD


def with_commits(tables, count=3, **options):
    """A commit after every five steps."""
    bags, optimizer = trained(tables, **options)
    commits = []
    for number in range(count):
        train(bags, optimizer, range(5 * number, 5 * number + 5))
        commits.append(bags.commit(f"hour {number}"))
    return bags, optimizer, commits


def fail(*arguments):
    raise StoreError("injected")


def test_the_last_few_commits_stay(places, tier):
    bags, _, commits = with_commits([places.table(tier)], 5)
    assert bags.current_commit == commits[-1]
    bags.close()
    with EmbeddingBags([places.table(tier)]) as bags:
        found = bags.commits()
        assert [each[:3] for each in found] == [
            (commits[at], f"hour {at}", 5 * at + 5) for at in (2, 3, 4)
        ]
        assert found[0].time < found[1].time < found[2].time
        with pytest.raises(UnknownCommit, match=f"{commits[1]}.*hour 2"):
            bags.checkout(commits[1])


def test_a_rollback_trains_on_to_the_same_bits(hardware, places, tier):
    options = {"dtype": torch.float16}
    tables = [places.table(SSD, name="a", **options), places.table(tier, name="b", **options)]
    bags, optimizer, commits = with_commits(tables, device=hardware, rule="Adam")
    bags.virtual_table("b").erase(IDS[:50])
    bags(*batch_for(bags, 99)).sum().backward()
    bags.checkout("hour 0")
    assert (bags.current_commit, optimizer.step_count) == (commits[0], 5)
    train(bags, optimizer, range(5, 20))
    reference = [VirtualTable(8, name, **options) for name in "ab"]
    assert_same(contents(bags), contents(trained(reference, range(20), hardware, "Adam")[0]))
    bags.close()


def test_a_rollback_outlasts_a_crash_and_can_be_undone(places, tier):
    bags, _, commits = with_commits([places.table(tier)])
    bags.checkout(f" {commits[0].upper()}\n")
    bags.close(commit=False)
    bags, optimizer = trained([places.table(tier)])
    assert (bags.current_commit, optimizer.step_count) == (commits[0], 5)
    assert [each.id for each in bags.commits()] == commits
    bags.checkout(commits[2])
    assert_same(contents(bags), expected_after(range(15)))
    bags.close()


def test_checking_out_the_last_commit_discards_what_came_after(places, tier):
    bags, optimizer = trained([places.table(tier)], range(3))
    bags.checkout()
    assert (optimizer.step_count, len(bags.virtual_table(0)), bags.current_commit) == (0, 0, None)
    train(bags, optimizer, range(5))
    bags.commit()
    train(bags, optimizer, range(50, 60))
    bags.checkout()
    assert_same(contents(bags), expected_after(range(5)))
    bags.close()


def test_a_checkout_with_no_step_to_undo_still_discards_waiting_gradients(places):
    bags, optimizer, _ = with_commits([places.table(SSD)], count=1)
    bags(*batch_for(bags, 5)).sum().backward()
    bags.checkout()
    optimizer.step()
    assert_same(contents(bags), expected_after(range(5)))
    bags.close()


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_rollback_to_before_there_was_an_optimizer(places, tier, has_optimizer):
    with EmbeddingBags([places.table(tier)]) as bags:
        bags.virtual_table(0).write([7], torch.ones(1, 8))
        bags.commit("loaded")
        train(bags, optim.RowwiseAdagrad(bags), range(5))
    with EmbeddingBags([places.table(tier)]) as bags:
        optimizer = optim.RowwiseAdagrad(bags) if has_optimizer else None
        bags.checkout("loaded")
        optimizer = optimizer or optim.Adam(bags)
        assert optimizer.step_count == 0
        assert bags.virtual_table(0).export().weights.tolist() == [[1] * 8]
        train(bags, optimizer, range(2))


def test_a_tag_names_its_newest_commit(places):
    bags, optimizer, _ = with_commits([places.table(SSD)], 2)
    train(bags, optimizer, range(10, 12))
    newest = bags.commit("hour 0")
    bags.checkout("hour 1")
    bags.checkout("hour 0")
    assert bags.current_commit == newest
    for tag, error in ((" ", ValueError), (3, TypeError)):
        with pytest.raises(error, match="tag"):
            bags.commit(tag)


def test_half_a_rollback_is_never_seen_and_the_next_call_finishes_it(places):
    bags, optimizer, commits = with_commits([places.table(SSD, name=name) for name in "ab"])
    store = bags.virtual_table("b").durable
    store.checkout = fail
    with pytest.raises(StoreError, match="injected"):
        bags.checkout(commits[0])
    for call in (bags.commit, bags.close, lambda: bags(*batch_for(bags, 0))):
        with pytest.raises(StoreError, match="injected"):
            call()
    del store.checkout
    train(bags, optimizer, range(5, 10))
    assert optimizer.step_count == 10
    assert_same(contents(bags), expected_after(range(10), "ab"))
    bags.close()


@pytest.mark.parametrize("stage", ["prepare", "publish"])
@pytest.mark.parametrize("call", ["commit", "close"])
def test_a_call_that_failed_makes_one_commit_when_it_is_repeated(places, stage, call):
    tables = [places.table(SSD, name=name) for name in "ab"]
    bags, _ = trained(tables, range(5))
    setattr(store := bags.virtual_table("b").durable, stage, fail)
    with pytest.raises(StoreError, match="injected"):
        getattr(bags, call)()
    delattr(store, stage)
    getattr(bags, call)()
    bags.close()
    with EmbeddingBags(tables) as bags:
        assert len(bags.commits()) == 1
        assert_same(contents(bags), expected_after(range(5), "ab"))


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("damaged", ["commit-{}/CURRENT", "manifest.json"])
def test_damage_names_the_commits_that_open(places, damaged, read_only):
    tables = [places.table(SSD, name=name) for name in "ab"]
    bags, _, commits = with_commits(tables)
    bags.close()
    (tables[1].path / damaged.format(commits[2])).write_text("{")
    tables = [replace(table, read_only=read_only) for table in tables]
    before = files_in(places.folder)
    with pytest.raises(StoreError, match=rf"damaged.*commit=.*{commits[1]} \(hour 1\)"):
        EmbeddingBags(tables)
    assert files_in(places.folder) == before
    with EmbeddingBags([tables[0], replace(tables[1], commit="hour 1")]) as bags:
        assert_same(contents(bags), expected_after(range(10), "ab"))
    if not read_only:
        with EmbeddingBags(tables) as bags:
            assert bags.current_commit == commits[1]


def test_a_rollback_to_a_damaged_commit_changes_nothing(places):
    tables = [places.table(SSD, name=name) for name in "ab"]
    bags, optimizer, commits = with_commits(tables)
    train(bags, optimizer, range(15, 18))
    shutil.rmtree(tables[1].path / f"commit-{commits[0]}")
    with pytest.raises(StoreError, match="damaged"):
        bags.checkout(commits[0])
    assert_same(contents(bags), expected_after(range(18), "ab"))
    bags.close()


def test_a_commit_that_cannot_be_opened_replaces_none(places, monkeypatch):
    from kernelgen.stores.database import Database

    def write_badly(database, path):
        write(database, path)
        next(path.glob("MANIFEST*")).write_bytes(b"\1" * 100)

    bags, optimizer, commits = with_commits([places.table(SSD, keep_commits=1)], 1)
    train(bags, optimizer, range(5, 10))
    write = Database.write_checkpoint
    monkeypatch.setattr(Database, "write_checkpoint", write_badly)
    with pytest.raises(StoreError, match="cannot commit"):
        bags.commit()
    bags.close(commit=False)
    with EmbeddingBags([places.table(SSD)]) as bags:
        assert bags.current_commit == commits[0]
        assert_same(contents(bags), expected_after(range(5)))


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("version", [1, 2])
def test_an_older_store_opens_whole_without_the_file_that_it_never_synced(
    tmp_path, version, read_only
):
    pytest.importorskip("rocksdict")
    tests, path = Path(__file__).parent.parent, tmp_path / "with spaces"
    if version == 1:
        shutil.copytree(tests / "virtual" / "version_1", path)
    else:
        shutil.unpack_archive(tests / "released" / "0.2.0" / "stores" / "dram_ssd.zip", path)
    next(path.glob("*/rocksdict-config.json")).write_bytes(b"")
    old = Manifest.decode((path / "manifest.json").read_bytes(), path)
    weights, init_range = old.layout.weights, old.init_range if old.init_range != "unset" else None
    table = VirtualTable(weights.length, old.table, dtype=weights.dtype, init_range=init_range)
    with EmbeddingBags([replace(table, path=path, read_only=read_only)]) as bags:
        rows = bags.virtual_table(0)
        ids = rows.export().ids
        assert len(ids) == old.rows > 0
        assert [each[:3] for each in bags.commits()] == [(old.commit, None, old.progress["step"])]
        if not read_only:
            rows.erase(ids[:1])
            bags.commit()
            assert [chunk.deleted for chunk in rows.changes(old.commit)] == [ids[:1]]
            bags.checkout(old.commit)
            assert_same(rows.export().ids, ids)


def test_a_commit_keeps_the_sightings(places, tier):
    def table(**options):
        return places.table(tier, admit_after=2, admission_bytes=2**21, **options)

    with EmbeddingBags([table()]) as bags:
        for tag in "xy":
            bags.virtual_table(0).set_sightings(tag.encode() * 2**21)
            bags.commit(tag)
        bags.checkout("x")
        assert bags.virtual_table(0).cache.sightings == b"x" * 2**21
    for commit in (None, "y"):
        with EmbeddingBags([table(commit=commit)]) as bags:
            assert bags.virtual_table(0).cache.sightings == (commit or "x").encode() * 2**21


def test_a_folder_does_not_grow_with_the_commits_that_are_gone(places):
    table = places.table(SSD, keep_commits=2)
    with_commits([table], 8)[0].close()
    assert len(list(table.path.glob("commit-*"))) == 2
    assert len(list(table.path.glob("changes/*"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_commits": 0}, "keep_commits must be at least 1"),
        ({"read_only": True}, "read_only needs a path"),
        ({"commit": "x"}, "commit needs a path"),
        ({"checkpoint": "Commit "}, "needs a path"),
        ({"checkpoint": "all"}, "checkpoint must be one of"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        VirtualTable(8, **options)
