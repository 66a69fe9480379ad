import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, optim
from tests.embedding import oracle

HALF = [Table(20, 3, "user", torch.float16), Table(9, 16, "item", torch.float16)]
PLAIN = [Table(20, 3, "user"), Table(9, 16, "item")]


def train(bags, optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        bags(*oracle.random_batch(bags, 5, 4)).sin().sum().backward()
        optimizer.step()


def everything(bags, optimizer):
    states = (state for index in range(2) for state in optimizer.table_state(index).values())
    return [each.to("cpu", copy=True) for each in (*bags.weights, *states)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def reloaded(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


COUNTER = {"max_counter_update_freq": 2, "learning_rate_mode": "tail_id_lr_decrease"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"beta1": 0.5, "per_table": {"item": {"eps": 0.1}}}),
        ("CounterRowwiseAdagrad", {**COUNTER, "max_gradient": 0.5}),
    ],
)
def test_resuming_gives_the_bits_of_an_uninterrupted_run(device, name, options):
    bags = EmbeddingBags(HALF, device=device)
    optimizer = getattr(optim, name)(bags, **options)
    train(bags, optimizer, [1, 2])
    optimizer.param_groups[0]["lr"] = np.float64(0.3)
    saved = reloaded({"model": bags.state_dict(), "optimizer": optimizer.state_dict()})
    assert list(saved["model"]) == ["weight.user", "weight.item"]
    train(bags, optimizer, [3, 4])

    fresh = EmbeddingBags(HALF, device=device)
    resumed = getattr(optim, name)(fresh)
    fresh.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    train(fresh, resumed, [3, 4])
    assert_same_bits(everything(fresh, resumed), everything(bags, optimizer))
    assert resumed.step_count == 4


def test_a_sweep_made_before_saving_is_not_made_again():
    bags = EmbeddingBags(PLAIN)
    optimizer, batch = optim.EMARowwiseAdagrad(bags, step_ema=1), oracle.random_batch(bags, 5, 4)
    expected = bags(*batch)
    assert torch.equal(copy.deepcopy(optimizer).bags(*batch), expected)


def test_states_follow_names_and_not_positions():
    bags = EmbeddingBags(PLAIN)
    optimizer = optim.Adagrad(bags, per_table={"user": {"lr": 0.5}})
    train(bags, optimizer, [1])
    other = optim.Adagrad(EmbeddingBags(PLAIN[::-1]))
    other.load_state_dict(optimizer.state_dict())
    for name in ("user", "item"):
        assert_same_bits(other.table_state(name), optimizer.table_state(name))
    batch = oracle.random_batch(other.bags, 5, 4)
    oracle.check_step(other.bags, other, oracle.adagrad, 2, [batch], per_table={1: {"lr": 0.5}})


def test_loading_writes_into_a_rate_that_is_a_tensor():
    rate = torch.tensor(0.5)
    optimizer = optim.SGD(EmbeddingBags(PLAIN), lr=rate)
    optimizer.load_state_dict(optim.SGD(EmbeddingBags(PLAIN), lr=0.25).state_dict())
    assert rate == 0.25
    assert optimizer.param_groups[0]["lr"] is rate


MISFITS = [
    ([PLAIN[0], Table(9, 8, "item")], r"item\S* has shape \[9, 8\], not \[9, 16\]"),
    ([PLAIN[0], Table(9, 16, "film")], "film"),
    (PLAIN[:1], "item"),
]


@pytest.mark.parametrize(("tables", "message"), MISFITS)
def test_a_checkpoint_that_does_not_fit_loads_nothing(tables, message):
    source, bags = EmbeddingBags(tables), EmbeddingBags(PLAIN)
    theirs, optimizer = optim.Adam(source, lr=0.5), optim.Adam(bags)
    train(source, theirs, [1])
    before = everything(bags, optimizer)
    with pytest.raises(RuntimeError, match=message):
        bags.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(theirs.state_dict())
    assert_same_bits(everything(bags, optimizer), before)
    assert (optimizer.step_count, optimizer.param_groups[0]["lr"]) == (0, 0.01)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.update(format=3), "format 3"),
        (lambda saved: saved["param_groups"][0].pop("fused rule"), "not the state_dict"),
        (lambda saved: saved["state"][0].pop("rounding seed"), "seed is missing"),
        (
            lambda saved: saved["param_groups"][0]["fused rule"].update(optimizer="LAMB"),
            "of LAMB, not Adam",
        ),
        (lambda saved: saved["state"][1].pop("momentum2"), "item.momentum2 is missing"),
        (lambda saved: saved["param_groups"][0].update(lr="fast"), "lr must be a number"),
        (lambda saved: saved["param_groups"][0].pop("eps"), "eps"),
    ],
)
def test_a_damaged_optimizer_checkpoint_loads_nothing(spoil, message):
    theirs, optimizer = optim.Adam(EmbeddingBags(PLAIN)), optim.Adam(EmbeddingBags(PLAIN))
    train(theirs.bags, theirs, [1])
    spoil(saved := theirs.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert not optimizer.table_state(0)["momentum1"].any()


def test_a_wrong_shape_loads_no_table_through_a_parent_either():
    bags, source = EmbeddingBags(PLAIN), EmbeddingBags([PLAIN[0], Table(8, 16, "item")])
    before = bags.weights[0].clone()
    with pytest.raises(RuntimeError, match="item has shape"):
        nn.Sequential(bags).load_state_dict(nn.Sequential(source).state_dict())
    assert_same_bits(bags.weights[0], before)


def test_a_lenient_load_takes_the_tables_that_are_there():
    bags = EmbeddingBags(PLAIN)
    result = bags.load_state_dict({"weight.item": torch.ones(9, 16)}, strict=False)
    assert result.missing_keys == ["weight.user"]
    assert bags.weights[1].eq(1).all()


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: reloaded(value, weights_only=False),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_module_and_optimizer_trains_on_alike_and_apart(hardware, copier):
    bags = EmbeddingBags(HALF, device=hardware)
    optimizer = optim.Adam(bags, per_table={1: {"lr": 0.2}}, state_dtypes={"momentum1": "bf16"})
    train(bags, optimizer, [1])
    bags.weight.user.requires_grad_(False)
    copies, before = COPIERS[copier]((bags, optimizer)), everything(bags, optimizer)
    train(*copies, [2])
    assert_same_bits(everything(bags, optimizer), before)
    train(bags, optimizer, [2])
    assert_same_bits(everything(*copies), everything(bags, optimizer))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_the_module_alone_has_ordinary_gradients(hardware, copier):
    bags = EmbeddingBags(PLAIN, device=hardware)
    optim.SGD(bags)
    alone = COPIERS[copier](bags)
    alone, dense = COPIERS[copier]((alone, torch.optim.SGD(alone.parameters(), lr=1)))
    assert_same_bits(alone.weights, bags.weights)
    train(alone, dense, [1])
    assert [type(each) for each in alone.parameters()] == [nn.Parameter] * 2
    assert not any(map(torch.equal, alone.weights, bags.weights))


def test_a_pickle_holds_each_table_once():
    bags = EmbeddingBags([Table(1000, 16)] * 8)
    assert len(pickle.dumps(bags)) < 1.1 * 8 * 64000
    assert len(pickle.dumps(optim.Adagrad(bags))) < 2.2 * 8 * 64000


def test_moving_keeps_states_their_types_and_a_waiting_batch(hardware):
    bags = EmbeddingBags(PLAIN)
    optimizer = optim.Adam(bags, lr=0.25)
    train(bags, optimizer, [1])
    states = everything(bags, optimizer)[2:]
    bags(*oracle.random_batch(bags, 5, 4)).sum().backward()
    nn.Sequential(bags).to(hardware, torch.bfloat16)
    assert {(each.dtype, each.device) for each in bags.weights} == {(torch.bfloat16, hardware)}
    assert_same_bits(everything(bags, optimizer)[2:], states)
    optimizer.step()
    batch = oracle.random_batch(bags, 5, 4)
    oracle.check_step(bags, optimizer, oracle.RULES["Adam"], 3, [batch], lr=0.25)
    with pytest.raises(TypeError, match="dtype must be one of"):
        bags.double()


@pytest.mark.parametrize("assign", [False, True])
def test_construction_on_the_meta_device(hardware, assign):
    with torch.device("meta"):
        assert EmbeddingBags([Table(10**9, 1024)]).weights[0].is_meta
        bags = EmbeddingBags(PLAIN)
        optimizer = optim.Adam(bags, lr=0.25)
    source = EmbeddingBags(PLAIN, device=hardware)
    if not assign:
        bags.to_empty(device=hardware)
    bags.load_state_dict(source.state_dict(), assign=assign)
    assert_same_bits(bags.weights, source.weights)
    batch = oracle.random_batch(bags, 5, 4)
    oracle.check_step(bags, optimizer, oracle.RULES["Adam"], 1, [batch], lr=0.25)


def test_shared_memory_and_a_replaced_tensor_are_what_lookups_read():
    bags = EmbeddingBags(PLAIN).share_memory()
    assert all(table.is_shared() for table in bags.weights)
    bags.weight.item.data = torch.full((9, 16), 7.0)
    assert bags(torch.tensor([0, 0]), torch.tensor([0, 1, 2]))[0, 3:].eq(7).all()


def test_swapping_tensors_in_and_out_loses_no_weights(hardware):
    bags = EmbeddingBags(PLAIN, device=hardware)
    batch = oracle.random_batch(bags, 5, 4)
    expected = bags(*batch)
    zeros = torch.zeros(9, 16, device=hardware, requires_grad=True)
    swapped = torch.func.functional_call(bags, {"weight.item": zeros}, batch)
    swapped.sum().backward()
    assert zeros.grad.any()
    assert not swapped[:, 3:].any()
    assert torch.equal(bags(*batch), expected)

    optimizer, backup = optim.Adagrad(bags), bags.weight.item.data
    bags.weight.item.data = torch.zeros_like(backup)
    assert torch.equal(bags(*batch), swapped)
    bags.weight.item.data = backup
    assert torch.equal(bags(*batch), expected)
    oracle.check_step(copy.copy(bags), optimizer, oracle.adagrad, 1, [batch])


@pytest.mark.parametrize(
    "put",
    [
        lambda owner, tensor: setattr(owner.item, "data", tensor),
        torch.no_grad()(lambda owner, tensor: owner.item.set_(tensor)),
        lambda owner, tensor: setattr(owner, "item", torch.nn.Parameter(tensor)),
        lambda owner, tensor: owner.load_state_dict({"item": tensor}, strict=False, assign=True),
    ],
    ids=["data", "set_", "parameter", "assign"],
)
def test_a_fused_table_is_trained_after_each_replacement(put):
    bags = EmbeddingBags([Table(2, 1, "user"), Table(2, 1, "item")])
    optimizer, twin = optim.SGD(bags, lr=1), copy.copy(bags)
    for module, value in ((bags, 5.0), (twin, 7.0), (bags, 9.0)):
        put(bags.weight, torch.full((2, 1), value))
        for _ in range(2):
            module(torch.tensor([1]), torch.tensor([0, 0, 1])).sum().backward()
            optimizer.step()
        assert bags.weight.item.flatten().tolist() == [value, value - 2]


def test_a_fused_step_does_not_visit_each_table(monkeypatch):
    bags = EmbeddingBags([Table(1, 1)] * 3)
    optimizer, batch = optim.SGD(bags), (torch.zeros(3, dtype=torch.int64), torch.arange(4))
    bags(*batch).sum().backward()
    optimizer.step()
    for listing in ("has_changed", "parameters"):
        monkeypatch.setattr(bags.engine.store, listing, None)
    bags(*batch).sum().backward()
    optimizer.step()
    assert optimizer.step_count == 2


def test_a_pickle_with_a_state_type_that_is_now_refused_loads_into_the_derived_one():
    optimizer = optim.Adam(EmbeddingBags(PLAIN))
    optimizer.table_state(0)["momentum2"].fill_(0.25)
    rebuild, (rule, bags, options, saved) = optimizer.__reduce__()
    for states in saved["state"].values():
        states["momentum2"] = states["momentum2"].half()
    loaded = rebuild(rule, bags, options | {"state_dtypes": {"momentum2": "fp16"}}, saved)
    assert_same_bits(loaded.table_state(0)["momentum2"], torch.full((20, 3), 0.25))
