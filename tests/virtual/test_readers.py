"""Read-only tables beside their writer, and the changes that take them from commit to commit."""

import random
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch

from kernelgen import (
    BackendType,
    EmbeddingBags,
    Eviction,
    StoreError,
    UnknownCommit,
    VirtualTable,
    optim,
)
from tests.processes import ROOT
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


def reader_of(tables, device="cpu", **options):
    return EmbeddingBags([replace(t, read_only=True, **options) for t in tables], device=device)


def test_a_reader_stays_at_its_commit_until_it_moves(hardware, places, tier):
    tables = [places.table(SSD, name="a"), places.table(tier, name="b")]
    bags, optimizer = trained(tables)
    with reader_of(tables, hardware) as reader:
        assert (reader.current_commit, reader.commits(), len(reader.virtual_table(1))) == (
            None,
            [],
            0,
        )
        commits = []
        for stop in (5, 10):
            train(bags, optimizer, range(stop - 5, stop))
            commits.append(bags.commit())
            expected = bags(*batch_for(bags, 0)).detach()
            reader.checkout()
            assert_same(reader(*batch_for(reader, 0)), expected)
        train(bags, optimizer, range(10, 15))
        assert_same(contents(reader), expected_after(range(10), "ab"))
        bags.checkout(commits[0])
        assert reader.current_commit == commits[1] and reader.commits() == bags.commits()
        reader.checkout()
        assert_same(contents(reader), expected_after(range(5), "ab"))
    bags.close()


def test_a_reader_changes_no_file_and_outlasts_its_commit(places):
    tables = [places.table(SSD, keep_commits=1)]
    trained(tables, range(5))[0].close()
    times = lambda: {path: path.stat().st_mtime_ns for path in places.folder.rglob("*")}  # noqa: E731
    before = files_in(places.folder), times()
    with reader_of(tables) as reader:
        list(reader.virtual_table(0).changes())
        assert (files_in(places.folder), times()) == before
        trained(tables, range(5, 10))[0].close()
        shutil.rmtree(tables[0].path)
        assert_same(contents(reader), expected_after(range(5)))


def test_readers_pass_over_a_commit_that_is_half_published(places):
    def fail():
        raise StoreError("injected")

    tables = [places.table(SSD, name=name, keep_commits=1) for name in "ab"]
    bags, optimizer = trained(tables, range(5))
    bags.commit("good")
    train(bags, optimizer, range(5, 10))
    bags.virtual_table("b").durable.publish = fail
    with pytest.raises(StoreError, match="injected"):
        bags.commit("good")
    for commit in (None, "good"):
        with reader_of(tables, commit=commit) as reader:
            assert_same(contents(reader), expected_after(range(5), "ab"))
    bags.close(commit=False)


def test_readers_see_whole_commits_while_the_writer_drops_them(places):
    def write():
        for value in range(1, 30):
            for name in "ab":
                bags.virtual_table(name).write(IDS, torch.full((len(IDS), 8), float(value)))
            bags.commit()

    tables = [places.table(SSD, name=name, keep_commits=1) for name in "ab"]
    with EmbeddingBags(tables) as bags, reader_of(tables) as follower:
        (writer := threading.Thread(target=write)).start()
        while writer.is_alive():
            follower.checkout()
            with reader_of(tables) as newcomer:
                for found in map(contents, (follower, newcomer)):
                    assert len(torch.cat([found[name]["weights"] for name in "ab"]).unique()) <= 1
        follower.checkout()
        assert follower.virtual_table("b").read(IDS).weights.eq(29).all()


def test_a_missing_store_is_an_error_and_is_not_made(places, tier):
    with pytest.raises(StoreError, match=r"no virtual table|does not exist"):
        reader_of([places.table(tier)])
    assert not (places.folder / "main").exists()


def test_a_reader_refuses_every_change_by_name(places):
    tables = [places.table(SSD, eviction=Eviction(max_rows=1000, every=1))]
    bags, _ = trained(tables, range(5))
    saved = bags.state_dict()
    bags.snapshot(snapshot := places.folder / "rows.zip")
    bags.close()
    with reader_of(tables) as reader:
        rows = reader.virtual_table(0)
        assert not reader(*batch_for(reader, 0)).requires_grad
        for change in (
            lambda: rows.write([1]),
            lambda: rows.erase([1]),
            lambda: rows.evict(Eviction(max_rows=1)),
            lambda: reader.load_state_dict(saved),
            lambda: reader.restore(snapshot),
            reader.commit,
            lambda: reader.requires_grad_(True)(*batch_for(reader, 0)),
        ):
            with pytest.raises(RuntimeError, match="'t' is read-only"):
                change()
        assert_same(contents(reader), expected_after(range(5)))


def test_a_read_only_table_beside_one_that_trains(places):
    trained([places.table(SSD, name="a")], range(5))[0].close()
    frozen = places.table(SSD, name="a", read_only=True, checkpoint="commit")
    bags, optimizer = trained([frozen, places.table(SSD, name="b", checkpoint="commit")], range(2))
    saved = bags.state_dict(), optimizer.state_dict()
    train(bags, optimizer, range(2, 4))
    bags.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert optimizer.step_count == 2 and [each.step for each in bags.commits()] == [2]
    assert_same(contents(bags)["a"], expected_after(range(5), "a")["a"])
    bags.close()


def test_a_read_only_file_system(places):
    table = places.table(SSD)
    trained([table], range(5))[0].close()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && ! test -w "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, table.path]).returncode:
        pytest.skip("cannot mount a private file system")
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'src')!r})\n"
        "from kernelgen import EmbeddingBags, VirtualTable\n"
        "bags = EmbeddingBags([VirtualTable(8, 't', path=sys.argv[1], read_only=True)])\n"
        "print(len(bags.virtual_table(0).export().ids))"
    )
    command = [*private, f'{mount} && exec "$1" -c "$2" "$0"', table.path, sys.executable, program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.strip() == str(len(expected_after(range(5))["t"]["ids"])), result.stderr


def by_id(rows):
    columns = (rows.weights, rows.updates, rows.updated_at, rows.states["momentum1"])
    return dict(
        zip(rows.ids.tolist(), zip(*(c.tolist() for c in columns), strict=True), strict=True)
    )


def assert_changes(changes, old, new):
    written, deleted = [], []
    for chunk in changes:
        written += by_id(chunk.written).items()
        deleted += chunk.deleted.tolist()
    assert sorted(written) == sorted((id_, row) for id_, row in new.items() if old.get(id_) != row)
    assert sorted(deleted) == sorted(old.keys() - new.keys())


def test_changes_between_any_two_commits(places, tier, monkeypatch):
    """Through rollbacks, restarts, and the gaps that a checkpoint's commit leaves behind it."""
    monkeypatch.setattr("kernelgen.stores.changed_ids._BUFFER_IDS", 16)
    monkeypatch.setattr("kernelgen.stores.changed_ids._BLOCK_IDS", 8)
    draw, held = random.Random(0), {None: {}}
    tables = [places.table(tier, checkpoint="commit")]
    bags, optimizer = trained(tables)
    for turn in range(20):
        train(bags, optimizer, [turn])
        bags.virtual_table(0).erase(IDS[draw.sample(range(100), 10)])
        held[bags.commit()] = by_id(bags.virtual_table(0).export())
        if turn in (2, 13):
            bags.state_dict()
        if turn % 4 == 3:
            bags.checkout(draw.choice(bags.commits()).id)
        if turn % 7 == 6:
            bags.close()
            bags, optimizer = trained(tables)
        train(bags, optimizer, [100 + turn])
        kept = [each.id for each in bags.commits()]
        with reader_of(tables) as reader:
            for rows in (bags.virtual_table(0), reader.virtual_table(0)):
                since, until = draw.choice([None, *kept]), draw.choice(kept)
                assert_changes(rows.changes(since, until), held[since], held[until])
                assert_changes(rows.changes(kept[0]), held[kept[0]], held[bags.current_commit])
    with pytest.raises(UnknownCommit):
        bags.virtual_table(0).changes(since=next(iter(held.keys() - {None, *kept})))
    bags.close()


def test_changes_read_only_the_rows_that_changed(places, monkeypatch):
    from kernelgen.stores.database import Database

    def counted(database, ids, layout):
        read.extend(ids.tolist())
        return get(database, ids, layout)

    with EmbeddingBags([places.table(SSD)]) as bags:
        rows, read, get = bags.virtual_table(0), [], Database.get
        rows.write(torch.arange(20_000))
        first = bags.commit()
        rows.write([5], torch.ones(1, 8))
        bags.commit()
        monkeypatch.setattr(Database, "get", counted)
        assert [chunk.written.ids.tolist() for chunk in rows.changes(first)] == [[5]]
        assert read == [5, 5]


def test_changes_from_before_there_was_an_optimizer(places, tier):
    with EmbeddingBags([places.table(tier)]) as bags:
        assert list(bags.virtual_table(0).changes()) == []
        bags.virtual_table(0).write([3, 4])
        first = bags.commit()
        with reader_of(bags.tables) as reader:
            optimizer = optim.RowwiseAdagrad(bags)
            bags(torch.tensor([4]), torch.tensor([0, 1])).sum().backward()
            optimizer.step()
            (chunk,) = reader.virtual_table(0).changes(first, bags.commit())
    assert chunk.written.ids.tolist() == [4] and chunk.written.states["momentum1"].tolist() == [1]


def test_a_damaged_list_of_changes_is_an_error_and_training_goes_on(places):
    table = places.table(SSD)
    bags, optimizer = trained([table], range(5))
    first = bags.commit()
    train(bags, optimizer, range(5, 10))
    bags.commit()
    (run,) = table.path.glob("changes/*")
    run.write_bytes(run.read_bytes()[8:])
    with pytest.raises(StoreError, match="damaged"):
        list(bags.virtual_table(0).changes(first))
    bags.checkout(first)
    assert_same(contents(bags), expected_after(range(5)))
    bags.close()


def test_a_table_in_memory_has_no_commits():
    bags = EmbeddingBags([VirtualTable(8, "t")])
    assert (bags.commits(), bags.current_commit) == ([], None)
    for call in (bags.checkout, bags.virtual_table(0).changes):
        with pytest.raises(RuntimeError, match="'t' has no commits"):
            call()
