"""Reading, writing, scanning and evicting rows, and the statistics."""

import pytest
import torch

from kernelgen import EmbeddingBags, Eviction, HostTable, Table, VirtualTable, optim
from tests.virtual.rig import IDS, assert_same, batch_for, contents, train, trained


def update(bags, optimizer, ids):
    ids = torch.tensor(ids, device=bags.device)
    bags(ids, torch.tensor([0, len(ids)], device=bags.device)).sum().backward()
    optimizer.step()


def ids_of(bags):
    return bags.virtual_table(0).export().ids.tolist()


def test_first_weights_depend_on_seed_name_and_id_alone():
    def first(name, seed, ids):
        return EmbeddingBags([VirtualTable(8, name, seed=seed)]).virtual_table(0).read(ids).weights

    assert_same(first("a", 1, IDS)[[5, 2, 5]], first("a", 1, IDS[[5, 2, 5]]))
    assert not (first("a", 1, IDS) == first("a", 2, IDS)).all(1).any()
    assert not (first("a", 1, IDS) == first("b", 1, IDS)).all(1).any()


def test_init_range():
    bags = EmbeddingBags([VirtualTable(64, init_range=(-0.5, 0.25))])
    weights = bags.virtual_table(0).read(IDS).weights
    assert -0.5 <= weights.min() < -0.49 and 0.24 < weights.max() <= 0.25


def test_buckets_are_equal_ranges_that_cover_the_table(places, tier, monkeypatch):
    monkeypatch.setattr("kernelgen.stores.base.CHUNK_BYTES", 1000)
    bags, _ = trained([places.table(tier)], range(40))
    seen = torch.cat([batch_for(bags, step)[0] for step in range(40)]).unique().tolist()
    rows = bags.virtual_table(0)
    for bucket in range(7):
        low, high = (-(2**63) + at * 2**64 // 7 for at in (bucket, bucket + 1))
        part = rows.export(bucket, buckets=7)
        assert part.ids.tolist() == [each for each in seen if low <= each < high]
        assert_same(part, rows.read(part.ids))
    assert max(len(chunk.ids) for chunk in rows.scan()) < 20


def test_an_erased_row_starts_again(hardware, places, tier):
    bags, optimizer = trained([places.table(tier)], device=hardware)
    rows = bags.virtual_table(0)
    fresh = rows.read(IDS)
    train(bags, optimizer, range(20))
    bags.commit()
    train(bags, optimizer, range(20, 25))
    count = len(rows)
    assert rows.erase(IDS.repeat(2)) == count > 100
    assert len(rows) == 0
    assert_same(rows.read(IDS), fresh)
    bags.close()
    assert ids_of(EmbeddingBags([places.table(tier)])) == []


def test_erasing_a_row_before_its_step_trains_it_from_its_first_weights(hardware):
    bags, optimizer = trained([VirtualTable(4, cache_rows=2)], device=hardware, rule="SGD")
    rows = bags.virtual_table(0)
    first = rows.read([7]).weights
    update(bags, optimizer, [7])
    bags(torch.tensor([7], device=hardware), torch.tensor([0, 1], device=hardware)).sum().backward()
    rows.erase([7])
    optimizer.step()
    torch.testing.assert_close(rows.export().weights, first - 0.1)


def test_eviction_by_age(hardware, places, tier):
    now = [100.0]
    bags, optimizer = trained(
        [places.table(tier, cache_rows=2, clock=lambda: now[0])], (), hardware
    )
    for now[0], ids in ((100.0, [1, 2, 3, 4]), (150.0, [2, 5]), (160.0, [-6])):
        update(bags, optimizer, ids)
    assert bags.virtual_table(0).evict(Eviction(max_age=60)) == 0
    now[0] = 205.0
    assert bags.virtual_table(0).evict(Eviction(max_age=60)) == 3
    assert ids_of(bags) == [-6, 2, 5]
    assert bags.virtual_table(0).evict(Eviction(max_rows=2)) == 1
    assert ids_of(bags) == [-6, 2]


def test_eviction_by_count_every_few_steps(hardware, places, tier):
    table = places.table(tier, cache_rows=2, eviction=Eviction(min_updates=2, every=3))
    bags, optimizer = trained([table], device=hardware)
    update(bags, optimizer, [1, 1, 1, 2, 3])
    update(bags, optimizer, [2, 4])
    assert ids_of(bags) == [1, 2, 3, 4]
    update(bags, optimizer, [4, 5])
    assert ids_of(bags) == [2, 4]
    assert bags.virtual_table(0).statistics().rows_evicted == 3


def test_eviction_by_norm(places, tier):
    bags = EmbeddingBags([places.table(tier, dim=2)])
    bags.virtual_table(0).write([1, 2, 3], torch.tensor([[3.0, -4.0], [0.0, 0.0], [3.0, 3.9]]))
    bags.virtual_table(0).evict(Eviction(min_norm=5))
    assert ids_of(bags) == [1]


def test_statistics(hardware, places, tier):
    bags, optimizer = trained([places.table(tier, cache_rows=3)], device=hardware)
    for ids in ([1, 1, 2], [1, 2, 3], [1, 2, 4], [3]):
        update(bags, optimizer, ids)
    bags.commit()
    found = bags.virtual_table(0).statistics()
    assert (found.hits, found.misses, found.rows, found.resident_rows) == (4, 6, 4, 3)
    assert (found.rows_read, found.row_bytes) == (1, 16 + 32 + 8)
    assert min(found.memory_bytes, found.stored_bytes) >= 3 * found.row_bytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: rows.read([0.5]), "ids must be 1-D integers"),
        (lambda rows: rows.write([1, 1], torch.ones(2, 4)), "must be distinct"),
        (lambda rows: rows.write([1], torch.ones(1, 3)), r"shape \[1, 4\], got \[1, 3\]"),
        (lambda rows: rows.write([1], [[1.0] * 4]), "must be a tensor of shape .* got list"),
        (lambda rows: rows.read([2**63 + 5]), "that fit an int64"),
        (lambda rows: rows.erase(["a"]), "ids must be 1-D integers"),
        (lambda rows: rows.write([1], states={"speed": torch.ones(1)}), "has no state.speed"),
        (lambda rows: rows.scan(4, 4), "bucket must be from 0"),
        (lambda rows: rows.evict(), "no eviction of its own"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    rows = EmbeddingBags([VirtualTable(4)]).virtual_table(0)
    with pytest.raises((ValueError, TypeError), match=message):
        call(rows)
    assert len(rows) == 0


def test_what_only_one_kind_of_table_has():
    bags = EmbeddingBags([VirtualTable(4, "v"), Table(3, 4, "d")])
    assert bags.weights[1].shape == (3, 4)
    with pytest.raises(TypeError, match=r"virtual_table\('v'\)"):
        bags.weights[0]
    with pytest.raises(TypeError, match="'d' is not a VirtualTable"):
        bags.virtual_table("d")
    assert [each.dtype for each in bags.half().tables] == [torch.float32, torch.float16]


def test_another_optimizer_may_attach_until_there_are_rows():
    bags = EmbeddingBags([VirtualTable(8, "t")])
    optim.Adam(bags)
    optimizer = optim.RowwiseAdagrad(bags)
    train(bags, optimizer, range(2))
    with pytest.raises(ValueError, match="optimizer layout"):
        optim.Adam(bags)
    train(bags, optimizer, range(2))
    assert optim.RowwiseAdagrad(bags).step_count == 4


def test_a_table_fills_its_last_slot_and_then_refuses_more_rows(monkeypatch):
    monkeypatch.setattr("kernelgen.virtual.sharing.MAX_SLOTS", 100)
    bags, optimizer = trained([VirtualTable(8, "t")])
    for ids in IDS[:100].split(25):
        bags(ids, torch.tensor([0, 25])).sum().backward()
        optimizer.step()
    before = contents(bags)
    with pytest.raises(ValueError, match="at most 100 rows in memory, and this needs 101"):
        bags(IDS[100:101], torch.tensor([0, 1]))
    assert_same(contents(bags), before)
    assert len(bags.virtual_table(0)) == 100


def test_a_host_table_larger_than_the_host_is_refused():
    with pytest.raises(MemoryError, match=r"no room for .* 2,147,483,648 rows"):
        EmbeddingBags([HostTable(2**31, 2**20)])
