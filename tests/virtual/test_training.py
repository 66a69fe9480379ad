"""Cached tables train to the same bits as a dense table, whatever is cached where."""

import sys

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, HostTable, Table, VirtualTable, optim, spec
from kernelgen.genscript.optimizers import BUILT_IN
from tests.virtual.rig import (
    IDS,
    assert_same,
    batch_for,
    contents,
    expected_after,
    gradient_for,
    ranks_for,
    spread_ids,
    train,
    trained,
)


class Twins:
    """A module with cached tables, and a dense one in which row n stands for `IDS[n]`."""

    def __init__(self, tables, device, make_optimizer=optim.Adam, written=0, **options):
        self.cached = EmbeddingBags(tables, device=device, **options)
        dense = [Table(len(IDS), each.dim, each.name, each.dtype) for each in tables]
        self.dense = EmbeddingBags(dense, device=device, **options)
        self.is_virtual = [isinstance(table, VirtualTable) for table in tables]
        for index, is_virtual in enumerate(self.is_virtual):
            if is_virtual:
                rows = self.cached.virtual_table(index)
                rows.write(IDS[:written], rows.read(IDS[:written]).weights)
                rows.write(IDS[::9], torch.zeros(len(IDS[::9]), tables[index].dim))
            self.dense.weights[index].copy_(self.weights(index))
        # Rounding noise follows the id, and the twins' ids differ.
        self.optimizers = [
            make_optimizer(bags, lr=0.05, stochastic_rounding=False)
            for bags in (self.cached, self.dense)
        ]

    def weights(self, index):
        if self.is_virtual[index]:
            return self.cached.virtual_table(index).read(IDS).weights
        return self.cached.weights[index]

    def batch(self, step, bags=6):
        features = self.cached.feature_tables
        ranks, offsets = ranks_for(step, len(features), bags)
        virtual = torch.tensor([self.is_virtual[table] for table in features])
        ids = torch.where(virtual.repeat_interleave(offsets[::bags].diff()), IDS[ranks], ranks)
        return [each.to(self.dense.device) for each in (ids, ranks, offsets)]

    def forward(self, step, bags=6):
        ids, ranks, offsets = self.batch(step, bags)
        outputs = self.cached(ids, offsets), self.dense(ranks, offsets)
        assert_same(*outputs)
        return outputs

    def backward(self, outputs, step):
        for output in outputs:
            output.backward(gradient_for(output, step))

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def run(self, steps, bags=6):
        for step in steps:
            self.backward(self.forward(step, bags), step)
            self.step()
        self.check()

    def check(self):
        for index, is_virtual in enumerate(self.is_virtual):
            assert_same(self.weights(index), self.dense.weights[index])
            states = self.optimizers[0].table_state(index)
            if is_virtual:
                states = states | self.cached.virtual_table(index).read(IDS).states
            assert_same(states, self.optimizers[1].table_state(index))


def test_every_tier_matches_a_dense_table_over_hundreds_of_steps(hardware, places, tier):
    twins = Twins([places.table(tier)], hardware)
    twins.run(range(300))
    statistics = twins.cached.virtual_table("t").statistics()
    assert statistics.resident_rows <= 24 < 1000 < statistics.rows_written


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_tier_rounds_at_random_as_dram_does(hardware, places, tier, dtype):
    bags, _ = trained([places.table(tier, dtype=dtype)], range(60), hardware)
    assert_same(contents(bags), expected_after(range(60), device=hardware, dtype=dtype))


@pytest.mark.parametrize("tier", [BackendType.DRAM_SSD, BackendType.PS])
def test_a_host_cache_between_the_slab_and_the_store(hardware, places, tier):
    table = places.table(tier, cache_rows=60, device_rows=10)
    bags, _ = trained([table], range(100), hardware)
    assert bags.virtual_table(0).statistics().resident_rows <= 10
    bags.close()
    assert_same(contents(EmbeddingBags([table])), expected_after(range(100), device=hardware))


def mixed_tables(dims=(8, 5, 12, 4)):
    return [
        VirtualTable(dims[0], "small_cache", cache_rows=10),
        Table(len(IDS), dims[1], "dense"),
        VirtualTable(dims[2], "resident"),
        HostTable(len(IDS), dims[3], "host", cache_rows=10),
    ]


def test_beside_dense_and_host_tables_on_every_backend(device):
    Twins(mixed_tables(), device, feature_tables=[2, 0, 1, 3, 0]).run(range(6))


@pytest.mark.parametrize("pooling", ["mean", "max", "none"])
def test_every_pooling(hardware, pooling):
    Twins(mixed_tables([8] * 4), hardware, optim.RowwiseAdagrad, pooling=pooling).run(range(12))


def test_tables_of_several_types_and_odd_widths(hardware):
    tables = [
        VirtualTable(3, "a", dtype=torch.float16, cache_rows=5),
        VirtualTable(1, "b", cache_rows=0),
        HostTable(len(IDS), 7, "c", torch.bfloat16, cache_rows=5),
        Table(len(IDS), 2, "d", torch.float16),
    ]
    Twins(tables, hardware, optim.RowwiseAdagrad).run(range(12))


@spec.optimizer
class CountingSign:
    lr: float = 0.1
    visits: spec.PerRow = spec.stored_as("int64")
    trace: spec.PerElement = spec.stored_as("bf16")

    def update(self, w, g):
        self.visits += 1
        self.trace = 0.5 * self.trace + g
        return w - self.lr * spec.sign(self.trace) / self.visits


OFTEN = {"step_ema": 3, "step_swap": 4, "max_counter_update_freq": 3, "weight_decay": 0.1}


@pytest.mark.parametrize(
    "rule", [*(e.rule for e in BUILT_IN), CountingSign], ids=lambda r: r.__name__
)
def test_every_optimizer(hardware, rule):
    names = [setting.name for setting in optim.from_spec(rule).declared.settings]
    fields = {name: value for name, value in OFTEN.items() if name in names}

    def make_optimizer(bags, **options):
        return optim.from_spec(rule)(bags, **options, **fields)

    # A sweep visits the rows that exist, so all are written first.
    Twins(mixed_tables(), hardware, make_optimizer, written=len(IDS)).run(range(10))


def test_sweeps_and_rounding_on_every_backend(device):
    def run(**options):
        bags = EmbeddingBags([VirtualTable(8, dtype=torch.float16, **options)], device=device)
        train(bags, optim.EMARowwiseAdagrad(bags, step_ema=2, seed=1), range(6))
        return contents(bags)

    assert_same(run(cache_rows=5), run())


def test_python_does_no_more_for_many_hits_than_for_few():
    def calls_in_a_step(ids):
        offsets, calls = torch.tensor([0, len(ids)]), []
        for profile in (None, None, lambda *event: calls.append(event[1])):
            sys.setprofile(profile)
            bags(ids, offsets).sum().backward()
            optimizer.step()
        sys.setprofile(None)
        return len(calls)

    bags, optimizer = trained([VirtualTable(8)])
    assert calls_in_a_step(spread_ids(5000)) < 1.1 * calls_in_a_step(IDS[:10])


def test_variable_batch_sizes(device):
    twins = Twins(mixed_tables(), device)
    ranks, offsets = ranks_for(0, bags=12)
    sizes, starts = [[1, 2], [0, 1], [4, 2], [2, 0]], offsets[[0, 3, 4, 10]].tolist()
    ids = ranks.clone()
    for start, stop in (starts[:2], starts[2:]):
        ids[start:stop] = IDS[ranks[start:stop]]
    outputs = [
        bags(each.to(device), offsets.to(device), batch_sizes=sizes)
        for bags, each in ((twins.cached, ids), (twins.dense, ranks))
    ]
    assert_same(*outputs)
    twins.backward(outputs, 0)
    twins.step()
    twins.check()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole_while_slabs_grow_and_rows_leave(hardware, backend):
    twins = Twins(mixed_tables(), hardware)
    compiled = torch.compile(
        lambda *batch: twins.cached(*batch) * 1, backend=backend, fullgraph=True, dynamic=True
    )
    for turn in (0, 10):
        batches = [twins.batch(turn + step, bags=6 + turn + 20 * step) for step in range(2)]
        pending = [
            (compiled(ids, offsets), twins.dense(ranks, offsets)) for ids, ranks, offsets in batches
        ]
        for outputs in pending:
            assert_same(*outputs)
            twins.backward(outputs, turn)
        twins.step()
    twins.check()


def test_updating_in_backward(hardware):
    def make_optimizer(bags, **options):
        return optim.RowwiseAdagrad(bags, in_backward=True, **options)

    Twins(mixed_tables(), hardware, make_optimizer).run(range(12))


def test_sample_weights_and_their_gradient(hardware):
    twins = Twins(mixed_tables(), hardware)
    for step in range(5):
        ids, ranks, offsets = twins.batch(step)
        scales = torch.rand(len(ids), device=hardware)
        scales = [scales.clone().requires_grad_() for _ in range(2)]
        outputs = twins.cached(ids, offsets, scales[0]), twins.dense(ranks, offsets, scales[1])
        twins.forward(100 + step, bags=20 * (step + 1))  # the slabs move before backward
        twins.backward(outputs, step)
        assert_same(scales[0].grad, scales[1].grad)
        twins.step()
    twins.check()


def test_a_batch_larger_than_the_cache_grows_the_slab_for_that_step(hardware, places, tier):
    twins = Twins([places.table(tier, cache_rows=32)], hardware)
    rows = twins.cached.virtual_table(0)
    twins.run(range(3))
    outputs = twins.forward(3, bags=400)
    assert rows.statistics().resident_rows > 250
    twins.backward(outputs, 3)
    twins.step()
    assert rows.statistics().resident_rows == 32
    twins.run(range(4, 6))


def test_rows_come_back_after_accumulation_and_evaluation(device):
    twins = Twins(mixed_tables(), device)
    for turn in (0, 10):
        pending = [twins.forward(turn + step, bags=4 * step + 2) for step in range(3)]
        twins.backward(pending.pop(), turn)
        with torch.no_grad():
            twins.forward(turn + 5, bags=30)
        for step, outputs in enumerate(pending):
            twins.backward(outputs, step)
        twins.step()
    twins.check()


def test_zero_grad_between_forward_and_backward_changes_nothing(hardware):
    twins = Twins(mixed_tables(), hardware)
    for step in range(10):
        outputs = twins.forward(step)
        for optimizer in twins.optimizers:
            optimizer.zero_grad()
        twins.backward(outputs, step)
        twins.step()
    twins.check()


def test_a_forward_may_run_one_step_ahead(hardware):
    twins = Twins(mixed_tables(), hardware)
    outputs = twins.forward(0)
    for step in range(1, 10):
        twins.backward(outputs, step)
        outputs = twins.forward(step)
        twins.step()
    twins.check()


def test_an_output_that_is_kept_holds_no_row_and_trains_its_own_whenever_it_is_used(device):
    twins = Twins([VirtualTable(8, cache_rows=5), HostTable(len(IDS), 4, cache_rows=5)], device)
    kept = twins.forward(0)
    twins.run(range(1, 4))
    for step in range(4, 7):
        twins.forward(step)
    with torch.no_grad():
        twins.forward(7)
    assert twins.cached.virtual_table(0).statistics().resident_rows == 5
    twins.backward(kept, 0)
    twins.step()
    twins.check()


@pytest.mark.parametrize("lead", [0, 1, 2])
def test_prefetching_batches_that_share_rows_changes_nothing(hardware, places, tier, lead):
    bags, optimizer = trained([places.table(tier)], device=hardware)
    for step in range(60):
        if step % 2:
            bags.prefetch(*batch_for(bags, step + lead))
        output = bags(*batch_for(bags, step))
        bags.prefetch(*batch_for(bags, step + 1 + lead))
        output.backward(gradient_for(output, step))
        optimizer.step()
    assert_same(contents(bags), expected_after(range(60), device=hardware))


def test_a_prefetched_batch_does_not_read_the_store(places, monkeypatch):
    bags, _ = trained([places.table(BackendType.DRAM_SSD)], range(30))
    rows = bags.virtual_table(0)
    before = rows.statistics()
    bags.prefetch(*batch_for(bags, 2))
    assert rows.statistics().rows_read > before.rows_read  # it waits for the prefetch
    monkeypatch.setattr(rows.durable, "get", None)
    bags(*batch_for(bags, 2))
    assert rows.statistics().misses == before.misses


def test_a_row_written_or_erased_after_its_prefetch_is_not_stale(places, tier):
    bags = EmbeddingBags([places.table(tier)], "none")
    rows, batch = bags.virtual_table(0), (IDS[:2], torch.tensor([0, 2]))
    first = rows.read(IDS[:2]).weights
    rows.write(IDS[:2], torch.ones(2, 8))
    bags.prefetch(*batch)
    rows.write(IDS[:1], torch.full((1, 8), 2.0))
    rows.erase(IDS[1:2])
    with torch.no_grad():
        assert_same(bags(*batch), torch.stack([torch.full((8,), 2.0), first[1]]))


def test_evaluation_and_dropped_batches_create_no_rows(hardware, places, tier):
    bags, optimizer = trained([places.table(tier)], range(3), hardware)
    for step, mode in enumerate([torch.no_grad, torch.inference_mode] * 10):
        with mode():
            bags(*batch_for(bags, 100 + step))
    bags.eval()(*batch_for(bags, 200))
    bags.train()(*batch_for(bags, 201)).sum().backward()
    optimizer.zero_grad()
    train(bags, optimizer, range(3, 6))
    assert_same(contents(bags), expected_after(range(6), device=hardware))


def test_evaluating_many_unknown_ids_does_not_grow_a_dram_table():
    bags = EmbeddingBags([VirtualTable(8)])
    with torch.no_grad():
        for ids in spread_ids(50_000).split(500):
            bags(ids, torch.tensor([0, 500]))
    assert bags.virtual_table(0).statistics().resident_rows < 3000


def test_training_needs_a_fused_optimizer():
    for table in (VirtualTable(8, "wide"), HostTable(400, 8, "wide")):
        bags = EmbeddingBags([table])
        output = bags(torch.tensor([3]), torch.tensor([0, 1]))
        with pytest.raises(RuntimeError, match=r"'wide'.*fused optimizer"):
            output.sum().backward()


@pytest.mark.parametrize("sparse", [False, True])
def test_ordinary_gradients_beside_a_frozen_table_whose_slab_grows(sparse):
    bags = EmbeddingBags([VirtualTable(4, "v", cache_rows=2), Table(5, 4, "d")], sparse=sparse)
    bags.weight.v.requires_grad_(False)
    first = bags(torch.tensor([9, 3]), torch.tensor([0, 1, 2]))
    second = bags(torch.tensor([*range(50), 1]), torch.tensor([0, 50, 51]))
    (first + second).sum().backward()
    assert bags.weight.d.grad.to_dense()[:, 0].tolist() == [0, 1, 0, 1, 0]


def test_a_frozen_table_is_only_read():
    bags = EmbeddingBags([VirtualTable(8, "t"), VirtualTable(8, "frozen")])
    bags.get_parameter("weight.frozen").requires_grad_(False)
    train(bags, optim.SGD(bags), range(3))
    assert len(bags.virtual_table("frozen")) == 0 < len(bags.virtual_table("t"))


def test_padding_and_int32_ids(device):
    bags = EmbeddingBags([VirtualTable(4, padding_id=-1)], "mean", device)
    optimizer = optim.SGD(bags)
    expected = bags.virtual_table(0).read([-5]).weights
    ids, offsets = (torch.tensor(v, dtype=torch.int32, device=device) for v in ([-1, -5], [0, 2]))
    output = bags(ids, offsets)
    assert_same(output, expected)
    output.sum().backward()
    optimizer.step()
    assert bags.virtual_table(0).export().ids.tolist() == [-5]


def test_an_empty_batch(device):
    bags, optimizer = trained([VirtualTable(4), VirtualTable(4, cache_rows=0)], device=device)
    for offsets in ([0], [0, 0, 0]):
        offsets = torch.tensor(offsets, device=device)
        bags(offsets[:0], offsets).sum().backward()
        optimizer.step()
    assert len(bags.virtual_table(0)) == 0


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([5, 400], [0, 1, 2], r"id 400 at position 1 .* 'host', which has 400 rows"),
        ([5, -7], [0, 1, 2], r"id -7 at position 1"),
        ([5, 6], [0, 2**40, 2], "offsets must start at 0"),
        ([5, 6], [-9, -3, 1], "offsets must start at 0"),
        ([5, 6], [0, 2], "features x batch"),
    ],
)
def test_a_bad_batch_trains_and_creates_nothing(device, ids, offsets, message):
    bags, optimizer = trained([VirtualTable(4), HostTable(400, 4, "host")], device=device)
    before = bags.weights[1].clone()
    with pytest.raises((IndexError, ValueError), match=message):
        bags(*(torch.tensor(each, device=device) for each in (ids, offsets))).sum().backward()
        optimizer.step()
        bags.check()
    assert len(bags.virtual_table(0)) == optimizer.step_count == 0
    assert_same(bags.weights[1], before)


def test_a_host_tables_views_are_current_and_writable(hardware):
    twins = Twins([HostTable(len(IDS), 8, "host", cache_rows=100)], hardware)
    twins.run(range(5))
    for bags, optimizer in zip((twins.cached, twins.dense), twins.optimizers, strict=True):
        bags.weights[0][:50] = 3
        optimizer.table_state(0)["momentum2"][:50] = 1
    twins.run(range(5, 10))
    assert twins.cached.weights[0].is_cpu
    assert twins.cached.weights[0].is_pinned() == (hardware.type == "cuda")


@pytest.mark.parametrize(
    "read", [torch.clone, lambda p: p.data, lambda p: torch.cat(tensors=[p]), lambda p: p[:]]
)
def test_a_host_tables_parameter_is_current(hardware, read):
    twins = Twins([HostTable(len(IDS), 8, "host", cache_rows=100)], hardware)
    (kept,) = twins.cached.parameters()
    for step in range(3):
        twins.backward(twins.forward(step), step)
        twins.step()
        assert_same(read(kept), twins.dense.weights[0])


@pytest.mark.parametrize("is_fused", [False, True])
def test_initializing_a_host_tables_parameter_reaches_its_cached_rows(hardware, is_fused):
    bags = EmbeddingBags([HostTable(len(IDS), 8, cache_rows=100)], device=hardware)
    if is_fused:
        optim.SGD(bags)
    batch = torch.tensor([3], device=hardware), torch.tensor([0, 1], device=hardware)
    for value in (1, 2):
        for parameter in bags.parameters():
            torch.nn.init.constant_(parameter, value)
        assert bags(*batch).tolist() == [[value] * 8]


def test_a_training_loop_over_parameters_does_not_flush_a_host_table():
    model = torch.nn.ModuleList([EmbeddingBags([HostTable(len(IDS), 8, "t", cache_rows=400)])])
    model.append(torch.nn.Linear(8, 1))
    optimizers = optim.SGD(model[0]), torch.optim.AdamW(model.parameters())
    for step in range(3):
        model[1](model[0](*ranks_for(step))).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        assert sum(each.numel() for each in model.parameters()) == 8 * len(IDS) + 9
    assert model[0].statistics()["t"].rows_written == 0


def test_moving_between_devices_keeps_rows_and_state(hardware):
    twins = Twins(mixed_tables(), "cpu")
    for turn, device in enumerate((hardware, "cpu", hardware)):
        twins.run(range(5 * turn, 5 * turn + 5))
        twins.cached.to(device)
        twins.dense.to(device)
    twins.run(range(20, 25))
