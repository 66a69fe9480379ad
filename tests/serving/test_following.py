"""From a trainer's commits to a serving table."""

import pytest
import torch

from examples import stream
from kernelgen import EmbeddingBags, Table, VirtualTable, optim
from kernelgen.quantized import ServingBags, quantize
from tests.serving.rig import random_ids

IDS = torch.arange(400) * 0x5851F42D4C957F2D


def module(folder, **options):
    virtual = [VirtualTable(8, x, backend="dram_ssd", path=folder / x, **options) for x in "ab"]
    bags = EmbeddingBags([*virtual, Table(5, 4, "dense")])
    bags.weights[2].copy_(torch.arange(20).view(5, 4))
    return bags


def batch(ids):
    return torch.cat([ids, ids, ids % 5]), torch.arange(3 * len(ids) + 1)


class Trainer:
    def __init__(self, folder, **options):
        self.bags = module(folder, **options)
        self.optimizer = optim.RowwiseAdagrad(self.bags, lr=0.1)
        self.bags.get_parameter("weight.dense").requires_grad_(False)

    def step(self):
        self.bags(*batch(IDS[torch.randperm(len(IDS))[:60]])).sin().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def commit(self):
        self.step()
        self.bags.virtual_table("a").erase(IDS[torch.randperm(len(IDS))[:20]])
        return self.bags.commit()

    @torch.no_grad()
    def is_served_by(self, served):
        counts = {name: len(self.bags.virtual_table(name)) for name in "ab"} | {"dense": 5}
        found = served(*(each.to(served.device) for each in batch(IDS))).cpu()
        return served.row_counts == counts and torch.equal(found, self.bags(*batch(IDS)))


@pytest.fixture
def trainer(tmp_path):
    trainer = Trainer(tmp_path, keep_commits=2)
    yield trainer
    trainer.bags.close(commit=False)


def test_an_id_with_no_row_is_served_as_an_initialiser_left_it(trainer, tmp_path):
    with module(tmp_path, read_only=True) as source:
        served = quantize(source, "fp32")
        torch.nn.init.normal_(trainer.bags.get_parameter("weight.a"), std=0.02)
        trainer.commit()
        served.follow(source)
    assert trainer.is_served_by(served) and trainer.is_served_by(quantize(trainer.bags, "fp32"))


def test_it_follows_through_changes_or_else_a_copy(hardware, trainer, tmp_path):
    for _ in range(5):
        first = trainer.commit()
    with module(tmp_path, read_only=True) as source:
        served = quantize(source, "fp32", hardware, path=tmp_path / "rows")
        assert served.current_commit == served.follow(source) == first
        for commits, is_copied in ((1, False), (3, True), (1, False)):
            edition = served.engine.image.header.edition
            newest = [trainer.commit() for _ in range(commits)][-1]
            assert served.follow(source) == newest and trainer.is_served_by(served)
            assert (served.engine.image.header.edition != edition) == is_copied
        trainer.commit()
        served.follow(source)
        trainer.bags.checkout(newest)
        assert served.follow(source) == newest
    assert trainer.is_served_by(ServingBags(tmp_path / "rows", hardware))


def test_a_writer_can_hand_over_its_changes(trainer):
    since = trainer.commit()
    served, until = quantize(trainer.bags, "fp32"), trainer.commit()
    changes = {name: trainer.bags.virtual_table(name).changes(since, until) for name in "ab"}
    assert trainer.is_served_by(served.apply(changes, since=since, until=until))
    with pytest.raises(ValueError, match="read_only=True"):
        served.follow(trainer.bags)


@pytest.mark.parametrize("change", ["step", "erase"])
def test_rows_that_were_never_committed_are_not_taken_for_a_commit(trainer, tmp_path, change):
    commit = trainer.commit()
    trainer.step() if change == "step" else trainer.bags.virtual_table("b").erase(IDS)
    served = quantize(trainer.bags, "fp32")
    assert served.current_commit is None and trainer.is_served_by(served)
    trainer.bags.checkout()
    with module(tmp_path, read_only=True) as source:
        assert served.follow(source) == commit and trainer.is_served_by(served)


def test_the_example_survives_its_kill(tmp_path, capsys):
    ids = random_ids(500)[torch.randint(500, (2, 16 * stream.BATCH))]
    stream.run(tmp_path, ids, (ids.sum(0) % 5 + 1).float())
    printed = capsys.readouterr().out
    assert "step 9: the trainer was killed by signal 9\nstep 8: a new trainer" in printed
    assert printed.count("stars of the trainer") == stream.CHECKPOINTS
