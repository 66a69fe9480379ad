"""What each rank runs to show that a checkpoint and its shards' commits belong together."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from kernelgen import UnknownCommit
from kernelgen.stores.manifest import StoreFull
from kernelgen.virtual.saving import Saving
from tests.torchrec.scenarios import ROWS
from tests.torchrec.virtual_scenarios import MIXED, bags_of, build, rows_of, step, through_a_file


def stored(folder, url=None, pooling="SUM", shardings=MIXED, **options):
    """With a url, `b` is on that server."""
    tables = {name: {"backend": "dram_ssd", "path": folder / name} | options for name in ROWS}
    if url:
        tables["b"] = {"backend": "ps", "url": url} | options
    return build(pooling, shardings, virtual_tables=tables, save_virtual_rows=False)


def close(model):
    for bags in bags_of(model):
        bags.close(commit=False)
    dist.barrier()


def commits_of(model):
    return [bags.current_commit for bags in bags_of(model)]


def own_file(folder):
    return folder / f"rank{dist.get_rank()}.pt"


def is_killed_after_a_commit(folder, url, pooling):
    """The last rank dies between its second commit and the saving of that checkpoint."""
    model = step(stored(folder, url, pooling, keep_commits=1))
    dcp.save({"model": model}, checkpoint_id=folder / "dcp")
    torch.save((model.state_dict(), rows_of(model), rows_of(step(model))), own_file(folder))
    for _ in range(2):
        for bags in bags_of(step(model)):
            bags.commit()
    saved = step(model).state_dict()
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    dcp.save(saved, checkpoint_id=folder / "unfinished")


def resumes(folder, url, pooling):
    saved, expected, after_a_step = torch.load(own_file(folder))
    for load in (
        lambda model: dcp.load({"model": model}, checkpoint_id=folder / "dcp"),
        lambda model: dcp.load({"model": model.state_dict()}, checkpoint_id=folder / "dcp"),
        lambda model: model.load_state_dict(saved),
    ):
        model = stored(folder, url, pooling, keep_commits=1)
        assert not torch.equal(rows_of(model), expected)
        load(model)
        assert torch.equal(rows_of(model), expected)
        assert torch.equal(rows_of(step(model)), after_a_step)
        for bags in bags_of(model):
            bags.commit()
        close(model)


def changes_nothing_if_one_rank_lacks_its_commit(folder):
    model = step(stored(folder / "rows"))
    dcp.save({"model": model}, checkpoint_id=folder / "dcp")
    saved = through_a_file(model.state_dict())
    close(model)
    model = step(stored(folder / ("not mounted" if dist.get_rank() else "rows")))
    expected = rows_of(model)
    with pytest.raises(UnknownCommit, match="has no commit"):
        model.load_state_dict(saved)
    with pytest.raises(CheckpointException, match="has no commit"):
        dcp.load({"model": model}, checkpoint_id=folder / "dcp")
    assert torch.equal(rows_of(model), expected)


def refuses_files_of_different_saves(folder):
    model = stored(folder)
    saves = [through_a_file(step(model).state_dict()) for _ in range(2)]
    expected = rows_of(step(model))
    with pytest.raises(RuntimeError, match="state dicts of different saves"):
        model.load_state_dict(saves[dist.get_rank()])
    assert torch.equal(rows_of(model), expected)


def gives_no_state_dict_if_one_rank_cannot_commit(folder):
    model = step(stored(folder))
    failure = StoreFull("no room") if dist.get_rank() else Saving.name_commits
    with (
        mock.patch.object(Saving, "name_commits", autospec=True, side_effect=failure),
        pytest.raises(StoreFull, match="no room"),
    ):
        model.state_dict()
    saved, expected = model.state_dict(), rows_of(model)
    step(model).load_state_dict(saved)
    assert torch.equal(rows_of(model), expected)


def reshards_only_through_rows(folder):
    model = step(stored(folder / "old"))
    saved, expected = through_a_file(model.state_dict()), rows_of(model)
    close(model)
    moved = stored(folder / "new", shardings=["first"] * 3)
    with pytest.raises(RuntimeError, match="commits of table 'a' under another sharding"):
        moved.load_state_dict(saved)
    close(moved)
    with pytest.raises(RuntimeError, match="which has no path or url here"):
        build().load_state_dict(saved)

    model = stored(folder / "old", checkpoint="rows")
    model.load_state_dict(saved)
    dcp.save({"model": model}, checkpoint_id=folder / "dcp")
    moved = stored(folder / "new", shardings=["first"] * 3, checkpoint="rows")
    dcp.load({"model": moved}, checkpoint_id=folder / "dcp")
    assert torch.equal(rows_of(moved), expected)


def mixes_rows_and_commits(folder):
    """The first rank has no shard of the only table that names a commit."""
    tables = {"b": {"path": folder / "b", "checkpoint": " Commit"}, "c": {"path": folder / "c"}}
    model = step(build(virtual_tables=tables))
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    saved, expected = through_a_file(model.state_dict()), rows_of(model)
    assert "tables.embedding_bags.b" not in saved
    dcp.load(step(model).state_dict(), checkpoint_id=folder / "dcp")
    assert torch.equal(rows_of(model), expected)
    step(model).load_state_dict(saved)
    assert torch.equal(rows_of(model), expected)


def reads_beside_the_writer(folder):
    writer = step(stored(folder))
    for bags in bags_of(writer):
        bags.commit("first")
    first = rows_of(writer)
    saved = through_a_file(step(writer).state_dict())
    reader = stored(folder, read_only=True, commit="first")
    assert torch.equal(rows_of(reader), first)
    reader.load_state_dict(saved)
    assert torch.equal(rows_of(reader), rows_of(writer))
    assert commits_of(reader) == commits_of(writer)

    # `b` is all that the second rank holds.
    frozen = {"b": {"backend": "dram_ssd", "path": folder / "b", "read_only": True}}
    model = build(shardings=["first", "table", "first"], virtual_tables=frozen)
    before = rows_of(model)
    changed = (rows_of(step(model)) != before).any(0).view(4, -1).any(1)
    assert changed.tolist() == [True, False, False, True]
    with pytest.raises(RuntimeError, match="read-only"):
        stored(folder, read_only=True).load_state_dict(build().state_dict())


def loads_a_checkpoint_that_names_no_commit(folder):
    model = step(stored(folder))
    expected = rows_of(model)
    with pytest.warns(UserWarning, match="names no commit of table"):
        assert model.load_state_dict({}) == ([], [])
    assert torch.equal(rows_of(model), expected)
    dense = {f"tables.embedding_bags.{name}.weight": torch.ones(3, 12) for name in ROWS}
    with pytest.raises(RuntimeError, match=r"Missing key.*virtual_commits"):
        model.load_state_dict(dense)


def refuses_a_table_with_no_store(folder):
    with pytest.raises(ValueError, match=r"'b', with save_virtual_rows=False: .* needs a path"):
        build(virtual_tables={"a": {"path": folder / "a"}}, save_virtual_rows=False)
    assert not (folder / "a").exists()
