"""Snapshots and state dicts carry a table from any tier to any other."""

import copy
import io
import pickle

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, HostTable, StoreError, Table, VirtualTable, optim
from tests.virtual.rig import (
    IDS,
    assert_same,
    contents,
    expected_after,
    gradient_for,
    ranks_for,
    train,
    trained,
)


@pytest.mark.parametrize("target", BackendType, ids=lambda member: member.name.lower())
def test_a_snapshot_restores_into_any_tier(places, tier, target, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgen.stores.base.CHUNK_BYTES", 3000)
    options = {"dtype": torch.float16}
    source, _ = trained([places.table(tier, seed=9, **options)], range(15))
    source.snapshot(tmp_path / "rows.zip")
    bags, optimizer = trained([places.table(target, site="other", **options)], range(50, 55))
    bags.restore(tmp_path / "rows.zip")
    assert optimizer.step_count == 15
    train(bags, optimizer, range(15, 25))
    assert_same(contents(bags), expected_after(range(25), seed=9, **options))


def test_a_snapshot_restores_before_the_optimizer_is_attached(hardware, tmp_path):
    trained([VirtualTable(8, "t")], range(10), hardware)[0].snapshot(tmp_path / "rows.zip")
    bags = EmbeddingBags([VirtualTable(8, "t", cache_rows=9)], device=hardware)
    bags.restore(tmp_path / "rows.zip")
    train(bags, optim.RowwiseAdagrad(bags, lr=0.1), range(10, 15))
    assert_same(contents(bags), expected_after(range(15), device=hardware))


def flip_a_bit(data):
    return data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]


@pytest.mark.parametrize(
    ("table", "rule", "damage", "message"),
    [
        (VirtualTable(4, "t"), "RowwiseAdagrad", bytes, "width is 8, not 4"),
        (VirtualTable(8, "u"), "RowwiseAdagrad", bytes, r"\['t'\], not \['u'\]"),
        (VirtualTable(8, "t", init_range=(0, 1)), "RowwiseAdagrad", bytes, "init_range is unset"),
        (VirtualTable(8, "t"), "Adam", bytes, "another optimizer layout"),
        (VirtualTable(8, "t"), "RowwiseAdagrad", flip_a_bit, "damaged"),
        (VirtualTable(8, "t"), "RowwiseAdagrad", lambda data: data[:-100], "damaged"),
    ],
)
def test_a_wrong_snapshot_changes_nothing(tmp_path, table, rule, damage, message):
    path = tmp_path / "rows.zip"
    trained([VirtualTable(8, "t")], range(10))[0].snapshot(path)
    path.write_bytes(damage(path.read_bytes()))
    bags, _ = trained([table], range(3), rule=rule)
    before = contents(bags)
    with pytest.raises((ValueError, StoreError), match=message):
        bags.restore(path)
    assert_same(contents(bags), before)


def saved(thing):
    buffer = io.BytesIO()
    torch.save(thing.state_dict(), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("order", [1, -1], ids=["module first", "optimizer first"])
def test_state_dicts_resume_to_the_same_bits(hardware, places, tier, order):
    source = trained([VirtualTable(8, "t", seed=9)], range(15), hardware)
    target = trained([places.table(tier)], range(50, 55), hardware)
    for old, new in list(zip(source, target, strict=True))[::order]:
        new.load_state_dict(saved(old))
    train(*target, range(15, 25))
    assert_same(contents(target[0]), expected_after(range(25), device=hardware, seed=9))


def test_a_state_dict_that_does_not_fit_loads_nothing():
    bags, _ = trained([VirtualTable(8, "t")], range(3))
    for other in (VirtualTable(4, "t"), VirtualTable(8, "u"), Table(5, 8, "t")):
        with pytest.raises((RuntimeError, ValueError)):
            bags.load_state_dict(EmbeddingBags([other]).state_dict())
    assert_same(contents(bags), expected_after(range(3)))


def test_a_table_too_large_for_a_state_dict_is_an_error(monkeypatch):
    bags, _ = trained([VirtualTable(8, "t")], range(3))
    monkeypatch.setattr("kernelgen.virtual.state_dicts.total_memory", lambda _: 1000)
    with pytest.raises(MemoryError, match=r"'t'.*snapshot"):
        bags.state_dict()


def test_host_and_dense_tables_load_each_others_checkpoints(hardware):
    def run(bags, optimizer, steps):
        for step in steps:
            output = bags(*(each.to(hardware) for each in ranks_for(step)))
            output.backward(gradient_for(output, step))
            optimizer.step()

    dense = trained([Table(400, 8, "t", torch.float16)], device=hardware)
    host = trained([HostTable(400, 8, "t", torch.float16, cache_rows=50)], device=hardware)
    for turn, (source, target) in enumerate([(dense, host), (host, dense)]):
        run(*source, range(5))
        run(*target, range(100, 103))
        for old, new in zip(source, target, strict=True):
            new.load_state_dict(saved(old))
        for each in (source, target):
            run(*each, range(10 * turn, 10 * turn + 10))
        assert_same(host[0].state_dict(), dense[0].state_dict())
    assert_same(host[0].float().weights[0], dense[0].float().weights[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags))])
def test_copies_have_rows_of_their_own(places, clone):
    bags, optimizer = trained([VirtualTable(8, "t", cache_rows=9)], range(5))
    twin = clone(bags)
    train(bags, optimizer, range(5, 8))
    assert_same(contents(twin)["t"]["weights"], expected_after(range(5))["t"]["weights"])
    host = EmbeddingBags([HostTable(9, 4)])
    assert_same(clone(host).weights[0], host.weights[0])
    with pytest.raises(TypeError, match=r"'t'.*snapshot"):
        clone(EmbeddingBags([places.table(BackendType.SSD)]))


def test_weights_loaded_before_any_optimizer_take_any_later_one(places, tier):
    weights = torch.randn(len(IDS), 8)
    reference, bags = EmbeddingBags([VirtualTable(8, "t")]), EmbeddingBags([places.table(tier)])
    for each in (reference, bags):
        each.virtual_table(0).write(IDS, weights)
    bags.close()
    bags = EmbeddingBags([places.table(tier)])
    for each in (reference, bags):
        train(each, optim.Adam(each), range(10))
    assert_same(contents(bags), contents(reference))


def test_a_move_to_the_meta_device_keeps_the_step_of_the_rows(places):
    tables = [places.table(BackendType.DRAM_SSD)]
    trained(tables, range(3))[0].to("meta").close()
    bags, optimizer = trained(tables)
    assert optimizer.step_count == 3
    assert_same(contents(bags), expected_after(range(3)))
    bags.close()


def test_reopening_on_the_meta_device(places):
    tables = [places.table(BackendType.DRAM_SSD)]
    trained(tables, range(4))[0].close()
    bags, optimizer = trained(tables, device="meta")
    bags.to_empty(device="cpu")
    assert optimizer.step_count == 4
    train(bags, optimizer, range(4, 6))
    assert_same(contents(bags), expected_after(range(6)))


def test_a_copy_of_module_and_optimizer_trains_on():
    bags, optimizer = copy.deepcopy(trained([VirtualTable(8, "t", cache_rows=9)], range(5)))
    train(bags, optimizer, range(5, 9))
    assert_same(contents(bags), expected_after(range(9)))
