"""The cache under churn, and what a GPU is promised: no waits, and graphs."""

import gc
import random
import sys
import threading
import weakref
from unittest.mock import patch

import pytest
import torch

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.fbgemm import ComputeDevice, EmbeddingLocation, SplitTableBatchedEmbeddingBagsCodegen
from kernelgen.genscript.operators.virtual import CLOCK
from kernelgen.virtual import cache
from tests.virtual.rig import IDS, assert_same, batch_for, contents, spread_ids, train, trained
from tests.virtual.test_training import Twins, mixed_tables

ROWS = len(IDS)
needs_gpu = pytest.mark.parametrize("hardware", ["gpu"], indirect=True)


def sharing_tables(dim=8):
    virtual = [VirtualTable(dim, cache_rows=rows) for rows in (0, 7, 20)]
    return [*virtual, *(HostTable(ROWS, dim, cache_rows=rows) for rows in (3, 30))]


@pytest.mark.parametrize("dim", [3, 24])
def test_tables_that_share_a_slab_agree_with_dense_ones_through_churn(device, dim):
    twins = Twins(sharing_tables(dim), device, optim.RowwiseAdagrad)
    twins.run(range(2))
    with patch.multiple(cache, _WORTH_ORDERING=0, STASH_BYTES=2000):  # it holds some of the moves
        twins.run(range(2, 5))
    resident = [each.resident_rows for each in twins.cached.statistics().values()]
    assert sum(resident[:3]) <= 27 and sum(resident[3:]) <= 33


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("waits", [False, True])
def test_any_order_of_calls_gives_a_dense_tables_bits(hardware, seed, waits, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_ORDERING", 2048 * (seed % 2))
    if waits:
        monkeypatch.setattr("kernelgen.virtual.room._MEMORY_SHARE", 2**62)
    shuffle_calls(hardware, seed, 150)


def test_any_order_of_calls_on_every_backend(device):
    shuffle_calls(device, 9, 25)


def shuffle_calls(device, seed, count):
    chance, pending = random.Random(seed), []
    twins = Twins([*sharing_tables(), *mixed_tables()[1:3]], device, optim.RowwiseAdagrad)
    for turn in range(count):
        bags = chance.choice((1, 3, 6, 25))
        match chance.choice("fffbbbsspevc"):
            case "f":
                pending.append(twins.forward(turn, bags))
            case "b" if pending:
                twins.backward(pending.pop(chance.randrange(len(pending))), turn)
            case "s":
                twins.step()
            case "p":
                twins.cached.prefetch(*twins.batch(turn + 1, bags)[::2])
            case "e":
                with torch.no_grad():
                    twins.forward(turn, bags)
            case "v":
                for each in (twins.cached, twins.dense):
                    each.weights[3][turn] = turn
            case "c" if twins.dense.weight.dense.grad is not None:
                for each in (twins.cached, twins.dense):
                    torch.nn.utils.clip_grad_value_(each.parameters(), 0.5)
    twins.step()
    twins.check()


def test_a_batch_that_is_all_one_tables_fits_beside_even_ones(device):
    twins = Twins(sharing_tables(), device)
    twins.run(range(2), bags=20)
    for table in (0, 3):
        ranks = torch.arange(250, device=device)
        offsets = torch.tensor([0] * (table + 1) + [250] * (5 - table), device=device)
        ids = IDS.to(device)[ranks] if table < 3 else ranks
        outputs = twins.cached(ids, offsets), twins.dense(ranks, offsets)
        assert_same(*outputs)
        twins.backward(outputs, table)
        twins.step()
    twins.check()


@pytest.mark.parametrize("bad_id", [10, 11, 39, 41, -1, -(2**63) + 1])
def test_a_bad_id_is_not_taken_for_a_slot_of_a_shared_slab(device, bad_id):
    tables = [HostTable(10, 4, "small", cache_rows=10), HostTable(100, 4, cache_rows=30)]
    batch = torch.tensor([bad_id, 5], device=device), torch.tensor([0, 1, 2], device=device)
    bags = EmbeddingBags(tables, device=device)
    with pytest.raises(IndexError, match=r"at position 0 .* 'small', which has 10 rows"):
        bags(*batch)
        bags.check()
    bags = EmbeddingBags(tables, device=device, bad_ids="skip")
    assert bags(*batch)[0, :4].tolist() == [0] * 4 and bags.skipped_ids == 1


def test_a_bad_id_is_not_taken_for_a_slot_that_its_own_lookup_adds(device, monkeypatch):
    monkeypatch.setattr("kernelgen.virtual.room._MEMORY_SHARE", 2**62)  # so it grows after `find`
    tables = [HostTable(10, 4, cache_rows=1), HostTable(100, 4, cache_rows=1)]
    ids = torch.cat([torch.tensor([20]), torch.arange(50)]).to(device)
    bags = EmbeddingBags(tables, device=device, bad_ids="skip")
    output = bags(ids, torch.tensor([0, 1, 51], device=device))
    assert output[0, :4].tolist() == [0] * 4 and bags.skipped_ids == 1


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
def test_updates_in_backward_take_any_number_of_lookups(hardware, location):
    computer = ComputeDevice["CPU" if hardware.type == "cpu" else "CUDA"]
    specs = [(4, 4, EmbeddingLocation[location], computer)]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=1.0, device=hardware)
    before, offsets = (
        module.split_embedding_weights()[0].clone(),
        torch.tensor([0, 1], device=hardware),
    )
    loss = sum(module(offsets[1:] * index, offsets).sum() for index in range(3))
    loss.backward(retain_graph=True)
    loss.backward()
    moved = before - module.split_embedding_weights()[0]
    torch.testing.assert_close(moved[:, 0].cpu(), torch.tensor([2.0, 2, 2, 0]))


def test_the_directory_of_a_very_large_table_can_lie_on_the_host(hardware, monkeypatch):
    monkeypatch.setattr("kernelgen.virtual.arena._MEMORY_SHARE", 2**62)
    twins = Twins([VirtualTable(8, cache_rows=5)] * 2, hardware)
    twins.run(range(10))
    twins.run(range(10, 15), bags=300)
    assert twins.cached.virtual_table(0).erase(IDS) > 300
    assert len(twins.cached.virtual_table(1).export().ids) > 300


def test_memory_that_only_one_large_batch_needed_is_given_back(hardware):
    bags, optimizer = trained([VirtualTable(8, "t", cache_rows=32)], device=hardware)
    with torch.no_grad():
        bags(spread_ids(50_000).to(hardware), torch.tensor([0, 50_000], device=hardware))
    slab = bags.engine.store.storage.flats[0].numel()
    train(bags, optimizer, range(140))
    assert bags.engine.store.storage.flats[0].numel() < slab / 100
    assert_same(contents(bags), contents(trained([VirtualTable(8, "t")], range(140), hardware)[0]))


def test_a_module_that_is_dropped_after_a_prefetch_frees_its_cache(hardware):
    bags, optimizer = trained([VirtualTable(8, cache_rows=5)], range(2), hardware)
    slabs = weakref.ref(bags.virtual_table(0).cache.current_cache().slabs)
    gc.disable()
    try:
        bags.prefetch(*batch_for(bags, 2))
        del bags, optimizer
        for thread in threading.enumerate():
            if thread.name == "kernelgen-prefetch":
                thread.join()
        assert slabs() is None
    finally:
        gc.enable()


def test_a_new_optimizer_leaves_room_at_home_for_a_prefetchs_surplus(hardware):
    bags = EmbeddingBags([VirtualTable(8, cache_rows=5)], device=hardware)
    bags.prefetch(IDS.to(hardware), torch.tensor([0, ROWS], device=hardware))
    optim.Adam(bags)
    (slab,) = bags.virtual_table(0).cache.current_cache().slabs.all
    assert slab.arena.room >= len(slab.directory) - 5


def test_rows_that_are_used_often_outlast_a_stream_of_others(hardware):
    bags, optimizer = trained([VirtualTable(4, "t", cache_rows=2000)], device=hardware)
    hot, cold = spread_ids(30_200).to(hardware).split([200, 30_000])
    offsets = torch.tensor([0, 400], device=hardware)
    for step, others in enumerate(cold.split(300)):
        bags(torch.cat([hot[step % 2 :: 2], others]), offsets).sum().backward()
        optimizer.step()
    assert bags.statistics()["t"].misses < 30_200 + 100


@pytest.mark.parametrize("kind", [VirtualTable, HostTable])
def test_python_does_no_more_for_many_tables_that_miss_than_for_one(hardware, kind):
    def calls_in_a_step(count):
        table = kind(*[10_000] * (kind is HostTable), 8, cache_rows=50)
        bags, optimizer = trained([table] * count, device=hardware)
        offsets, counts = torch.arange(count + 1, device=hardware) * 20, []
        for _ in range(12):
            ids, calls = torch.randint(10_000, (20 * count,), device=hardware), []
            sys.setprofile(lambda *event, calls=calls: calls.append(event[1]))
            bags(ids, offsets).sum().backward()
            optimizer.step()
            sys.setprofile(None)
            counts.append(len(calls))
        return min(counts[6:])

    assert calls_in_a_step(60) < 1.1 * calls_in_a_step(1)


@needs_gpu
def test_a_step_does_not_wait_for_the_gpu(hardware):
    tables = [*sharing_tables(), VirtualTable(8), Table(ROWS, 8)]
    twins = Twins(tables, hardware)
    twins.run(range(10), bags=20)
    batches = [twins.batch(step) for step in range(2)]
    gradient = torch.ones(6, 56, device=hardware)
    for _ in range(2):  # the first round loads the kernels
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        (asleep := torch.cuda.Event()).record()
        for ids, _, offsets in batches:
            output = twins.cached(ids, offsets)
            twins.cached.prefetch(ids, offsets)
            output.backward(gradient)
            twins.optimizers[0].step()
        has_waited = asleep.query()
        for _, ranks, offsets in batches:
            twins.dense(ranks, offsets).backward(gradient)
            twins.optimizers[1].step()
    assert not has_waited
    twins.check()


def captured(device, cache_rows):
    """Twins, and a function that trains them on a new batch: the cached one by a replay."""
    twins = Twins([*[HostTable(ROWS, 8, cache_rows=cache_rows)] * 2, Table(ROWS, 4)], device)
    ids, offsets = (
        torch.zeros(36, dtype=torch.int64, device=device),
        torch.arange(13, device=device) * 3,
    )
    gradient, graph = torch.randn(4, 20, device=device), torch.cuda.CUDAGraph()

    def step(bags, optimizer):
        output = bags(ids, offsets)
        output.backward(gradient)
        optimizer.step()
        return output

    pairs = list(zip((twins.cached, twins.dense), twins.optimizers, strict=True))
    for pair in pairs:
        step(*pair)
    with torch.cuda.graph(graph):
        output = step(*pairs[0])

    def replay(trains_dense=True):
        ids.random_(ROWS)
        graph.replay()
        if trains_dense:
            assert_same(output, step(*pairs[1]))

    return twins, replay


@needs_gpu
@pytest.mark.parametrize("cache_rows", [0, 5, 60])
def test_a_host_tables_step_replays_between_eager_calls_and_views(hardware, cache_rows):
    twins, replay = captured(hardware, cache_rows)
    for turn in range(6):
        pending = twins.forward(turn, bags=1)
        for _ in range(5):
            replay()
        twins.backward(pending, turn)
        twins.step()
        twins.cached.prefetch(*twins.batch(turn)[::2])
        replay()
        for bags in (twins.cached, twins.dense):
            bags.weights[0][:100] = turn
        replay()
        twins.check()


@needs_gpu
def test_a_graph_whose_cache_has_moved_trains_nothing_and_says_so(hardware):
    twins, replay = captured(hardware, 5)
    replay()
    twins.run([0], bags=200)
    replay(trains_dense=False)
    with pytest.raises(RuntimeError, match="Capture it again"):
        twins.cached.check()
    twins.run(range(3))


@needs_gpu
@pytest.mark.parametrize(
    ("table", "message"),
    [(VirtualTable(4), "cannot hold virtual"), (HostTable(400, 4, cache_rows=2), "Run one step")],
)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_cannot_hold_is_refused(hardware, table, message):
    bags = EmbeddingBags([table], device=hardware)
    batch = torch.arange(50, device=hardware), torch.tensor([0, 50], device=hardware)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        bags(*batch)


def test_the_counts_of_turns_and_calls_come_round(device):
    twins = Twins(sharing_tables(), device, optim.RowwiseAdagrad)
    twins.run([0], bags=12)
    own = twins.cached.virtual_table(0).cache.current_cache()
    own.slabs.clock[0, CLOCK.fields.index("stamp")] = 2**32 - 4
    for step in (1, 2, 3):  # each finds what the one before it left under the same number
        own._scratch["calls"][0] = step * 2**18 - 1
        twins.backward(twins.forward(step), step)
        twins.cached.prefetch(*twins.batch(step + 1)[::2])
        twins.step()
        own.ready()
    twins.check()
