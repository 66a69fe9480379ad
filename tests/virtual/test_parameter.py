"""Whatever is done to a virtual table's empty parameter has its effect, or is refused by name."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import init

from kernelgen import BackendType, EmbeddingBags, VirtualTable, optim
from tests.virtual.rig import IDS, assert_same, train, trained


def copy_of_another_table():
    return EmbeddingBags([VirtualTable(8, "other")]).weight.other.data.clone()


def looked_up(bags):
    return bags(IDS, torch.arange(len(IDS) + 1)).detach()


@pytest.mark.parametrize(
    ("initialise", "mean", "deviation"),
    [
        (lambda p: init.normal_(p, 2, std=0.02), 2, 0.02),
        (lambda p: init.uniform_(p, -3, 9), 3, 12**0.5),
        (lambda p: init.constant_(p, 0.5), 0.5, 0),
        (init.zeros_, 0, 0),
        (init.xavier_uniform_, 0, (2 / 64) ** 0.5),
        (lambda p: init.trunc_normal_(p, std=0.02), 0, 0.02),
        (init.ones_, 1, 0),
        (lambda p: p.data.normal_(std=0.1), 0, 0.1),
        (lambda p: p.detach().uniform_(to=12), 6, 12**0.5),
        (lambda p: p.data.mul_(0.25).add_(1), 1, 0.25),
    ],
)
@pytest.mark.parametrize("through", [nn.Module.parameters, lambda bags: bags.weights])
def test_an_initialiser_sets_first_weights(initialise, mean, deviation, through):
    bags = EmbeddingBags([VirtualTable(64)])
    looked_up(bags)
    for parameter in through(bags):
        initialise(parameter)
    weights = looked_up(bags)
    assert abs(weights.mean() - mean) <= 0.03 * deviation
    assert abs(weights.std() - deviation) <= 0.03 * deviation
    assert_same(bags.virtual_table(0).read(IDS).weights, weights)


def test_first_weights_last_and_a_resumed_program_may_set_them_again(places, tier, tmp_path):
    def start():
        bags, optimizer = trained([places.table(tier)])
        init.normal_(bags.weight.t, std=0.02)
        return bags, optimizer

    bags, optimizer = start()
    train(bags, optimizer, range(2))
    expected = looked_up(bags)
    with pytest.raises(RuntimeError, match=r"normal_ .* 't', which has rows"):
        init.normal_(bags.weight.t, std=0.02)
    bags.snapshot(tmp_path / "rows.zip")
    bags.close()
    with start()[0] as again:
        assert_same(looked_up(again), expected)
    reopened, restored = EmbeddingBags([places.table(tier)]), EmbeddingBags([VirtualTable(8, "t")])
    with pytest.raises(RuntimeError, match="has rows"):
        init.zeros_(reopened.weight.t)
    restored.restore(tmp_path / "rows.zip")
    for each in reopened, restored, copy.deepcopy(restored):
        each.reset_parameters()
        assert_same(looked_up(each), expected)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("kaiming_uniform_", init.kaiming_uniform_),
        ("copy_", lambda p: p.data.copy_(p.detach().clone())),
        ("clamp_", lambda p: p.data.clamp_(-1, 1)),
        ("lerp_", lambda p: p.detach().lerp_(torch.empty(0, 8), 0.1)),
        ("zero_", lambda p: p.data[:, :4].zero_()),
        ("add_", lambda p: p.data.add_(p.data)),
        ("add_", lambda p: p.data.add_(torch.randn_like(p))),
        ("__setitem__", lambda p: p.data.__setitem__(slice(None), 0)),
        ("_foreach_mul_", lambda p: torch._foreach_mul_([torch.ones(1), p.data], 0.5)),
        ("mul", lambda p: torch.mul(p.data, 2, out=p.data)),
        ("data", lambda p: setattr(p, "data", 0.9 * p.data + 0.1 * p.data)),
        ("data", lambda p: setattr(p, "data", copy_of_another_table())),
    ],
)
@pytest.mark.parametrize("is_fused", [False, True])
def test_any_other_write_is_refused(name, use, is_fused):
    bags = EmbeddingBags([VirtualTable(8, "t")])
    _ = is_fused and optim.SGD(bags)
    before = looked_up(bags)
    with pytest.raises(RuntimeError, match=rf"{name} cannot work on virtual table 't'"):
        use(bags.weight.t)
    assert_same(looked_up(bags), before)


def test_reads_see_an_empty_tensor_and_copies_are_apart():
    bags = EmbeddingBags([VirtualTable(8, "t")])
    before, parameter = looked_up(bags), bags.weight.t
    assert parameter.norm() == 0 and torch.equal(parameter, parameter)
    assert nn.utils.parameters_to_vector([parameter, torch.ones(3)]).tolist() == [1, 1, 1]
    parameter.detach().clone().zero_().lerp_(parameter.data, 0.1)
    parameter.data = parameter.data.clone()
    assert_same(looked_up(bags), before)


def test_a_penalty_gives_torchs_optimizers_nothing_to_decay():
    bags = EmbeddingBags([VirtualTable(8, "t")])
    before = looked_up(bags)
    sum(each.pow(2).sum() for each in bags.parameters()).backward()
    torch.optim.AdamW(bags.parameters()).step()
    assert_same(looked_up(bags), before)


def test_averaging_is_refused():
    bags, _ = trained([VirtualTable(8, "t")], range(1))
    with pytest.raises(RuntimeError, match="virtual table 't'"):
        torch.optim.swa_utils.AveragedModel(bags).update_parameters(bags)


def test_a_backup_of_the_parameter_is_not_put_back_in_silence():
    bags, optimizer = trained([VirtualTable(8, "t")])
    backup = bags.weight.t.detach().clone()
    train(bags, optimizer, range(1))
    with torch.no_grad(), pytest.raises(RuntimeError, match="copy_ cannot work"):
        bags.weight.t.copy_(backup)


@pytest.mark.parametrize(
    ("rule", "options"),
    [("AdamW", {}), ("Adagrad", {}), ("LBFGS", {}), ("LBFGS", {"line_search_fn": "strong_wolfe"})],
)
def test_ordinary_loops_go_on(rule, options):
    bags = EmbeddingBags([VirtualTable(8, "t")])
    model = nn.ModuleDict({"bags": bags, "head": nn.Linear(8, 1)}).to("cpu").float()
    fused, dense = optim.SGD(bags), getattr(torch.optim, rule)(model.parameters(), **options)
    head = model.head.weight.clone()

    def closure():
        model.zero_grad()
        (loss := model.head(bags(IDS[:2], torch.tensor([0, 2]))).square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    dense.step(closure)
    fused.step()
    assert len(bags.virtual_table("t")) == 2 and not torch.equal(model.head.weight, head)
    assert sum(each.numel() for each in model.parameters()) == 9
    assert (
        "size=(0, 8)" in repr(bags.weight.t) and type(bags.state_dict()["weight.t"]) is torch.Tensor
    )
    torch.save([each.detach().cpu() for each in model.parameters()], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0].shape == (0, 8)


def test_distributed_data_parallel_takes_a_frozen_table(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = EmbeddingBags([VirtualTable(8)]).requires_grad_(False)
            self.head = nn.Linear(8, 1)

        def forward(self, ids):
            return self.head(self.bags(ids, torch.tensor([0, len(ids)])))

    store = torch.distributed.FileStore(str(tmp_path / "rendezvous"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model := Model())(IDS[:3]).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert model.head.weight.grad.any()


def test_a_state_dict_carries_first_weights_into_a_store(places):
    source = EmbeddingBags([VirtualTable(8, "t", init_range=(-0.01, 0.03))])
    with EmbeddingBags([places.table(BackendType.SSD)]) as bags:
        bags.load_state_dict(source.state_dict())
    assert_same(looked_up(EmbeddingBags([places.table(BackendType.SSD)])), looked_up(source))


def test_an_old_state_dict_has_only_the_seed():
    source, bags = (
        EmbeddingBags([VirtualTable(8, "t", seed=x, init_range=(0, 1))]) for x in (3, 4)
    )
    bags.load_state_dict(source.state_dict() | {"virtual.t.seed": torch.tensor(3)})
    assert_same(looked_up(bags), looked_up(source))


def test_a_store_refuses_a_seed_with_which_it_would_not_open(places):
    bags = EmbeddingBags([places.table(BackendType.SSD, seed=4)])
    with pytest.raises(ValueError, match="seed of table 't' is 3, not 4"):
        bags.load_state_dict(EmbeddingBags([VirtualTable(8, "t", seed=3)]).state_dict())
