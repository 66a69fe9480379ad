"""State dicts that name a commit."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from kernelgen import BackendType, EmbeddingBags, Table, UnknownCommit, VirtualTable, optim
from tests.virtual.rig import IDS, assert_same, contents, expected_after, train, trained

SSD = BackendType.SSD


def save(bags, optimizer, path):
    torch.save((bags.state_dict(), optimizer.state_dict()), path)


def load(bags, optimizer, path):
    for owner, saved in zip((bags, optimizer), torch.load(path), strict=True):
        owner.load_state_dict(saved)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_checkpoint_outlasts_plain_commits_and_kills_before_the_next(places, tier, order):
    tables = [places.table(tier, name=name, checkpoint="commit", keep_commits=1) for name in "ab"]
    bags, optimizer = trained(tables, range(5))
    save(bags, optimizer, path := places.folder / "saved.pt")
    assert len(bags.commits()) == 1
    for _ in range(3):
        for step in range(50, 54):
            train(bags, optimizer, [step])
            bags.commit()
        bags.state_dict()  # which is never saved
        bags.close(commit=False)
        bags, optimizer = trained(tables)
        for at in order:
            (bags, optimizer)[at].load_state_dict(torch.load(path)[at])
        assert optimizer.step_count == 5
    train(bags, optimizer, range(5, 10))
    assert_same(contents(bags), expected_after(range(10), "ab"))
    bags.close()


def test_a_commit_that_is_gone_changes_nothing(places):
    bags = EmbeddingBags([places.table(SSD, checkpoint="commit", keep_commits=1), Table(4, 8, "d")])
    optimizer, rows = optim.SGD(bags), bags.virtual_table("t")
    save(bags, optimizer, path := places.folder / "saved.pt")
    for id_ in range(3):
        rows.write([id_])
        bags.state_dict()
    assert len(bags.commits()) == 2
    rows.write([9])
    bags.weights[1].zero_()
    optimizer.param_groups[0]["lr"] = 7.0
    for owner, saved in zip((bags, optimizer), torch.load(path), strict=True):
        with pytest.raises(UnknownCommit):
            owner.load_state_dict(saved)
    assert len(rows) == 4 and not bags.weights[1].any() and optimizer.param_groups[0]["lr"] == 7
    bags.close()


def test_through_safetensors(places):
    safetensors = pytest.importorskip("safetensors.torch")
    bags, optimizer = trained([places.table(SSD, checkpoint="commit")], range(5))
    model = torch.nn.Sequential(bags)
    safetensors.save_model(model, path := places.folder / "model.safetensors")
    train(bags, optimizer, range(5, 10))
    safetensors.load_model(model, path)
    assert_same(contents(bags), expected_after(range(5)))
    bags.close()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_through_distributed_checkpoint(places):
    def state_of(bags, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(bags, optimizer), strict=True))

    tables = [places.table(SSD, checkpoint="commit", keep_commits=1)]
    bags, optimizer = trained(tables, range(5))
    dcp.save(state_of(bags, optimizer), checkpoint_id=(path := places.folder / "saved"))
    train(bags, optimizer, range(50, 55))
    state_of(bags, optimizer)  # which is never saved
    train(bags, optimizer, range(55, 60))
    bags.close()

    bags, optimizer = trained(tables)
    dcp.load(state := state_of(bags, optimizer), checkpoint_id=path)
    set_state_dict(
        bags, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(bags, optimizer, range(5, 10))
    assert_same(contents(bags), expected_after(range(10)))
    bags.close()


def test_tables_of_both_kinds_in_one_module(places):
    tables = [
        places.table(SSD, name="a", checkpoint="commit"),
        places.table(SSD, name="b"),
        VirtualTable(8, "c"),
    ]
    bags, optimizer = trained(tables, range(5))
    save(bags, optimizer, path := places.folder / "saved.pt")
    train(bags, optimizer, range(50, 55))
    load(bags, optimizer, path)
    train(bags, optimizer, range(5, 10))
    assert_same(contents(bags), expected_after(range(10), "abc"))
    bags.close()


def test_a_table_loads_the_other_kind(places):
    save(*trained([VirtualTable(8, "t")], range(5)), path := places.folder / "saved.pt")
    bags, optimizer = trained([places.table(SSD, checkpoint="commit")])
    load(bags, optimizer, path)
    saved = bags.state_dict()
    bags.virtual_table(0).erase(IDS)
    bags.close()
    with EmbeddingBags([places.table(SSD, read_only=True)]) as reader:
        reader.load_state_dict(saved)
        assert_same(contents(reader), expected_after(range(5)))
    with pytest.raises(RuntimeError, match="names a commit of table 't', which has no path"):
        EmbeddingBags([VirtualTable(8, "t")]).load_state_dict(saved)


def test_an_entry_that_is_missing_or_no_id_is_refused(places):
    with EmbeddingBags([places.table(SSD, checkpoint="commit")]) as bags:
        with pytest.raises(RuntimeError, match=r"virtual\.t\.commit"):
            bags.load_state_dict({})
        with pytest.raises(RuntimeError, match="16 uint8"):
            bags.load_state_dict({"virtual.t.commit": torch.zeros(16)})
