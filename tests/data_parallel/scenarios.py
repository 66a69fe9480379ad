"""Each of these runs on every rank of a group."""

import contextlib
import copy
import warnings
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from kernelgen import EmbeddingBags, Eviction, Table, VirtualTable, optim, replicate_tables
from tests.data_parallel.models import (
    Model,
    assert_same_bits,
    cached_tables,
    clipped_step,
    compare,
    dense_tables,
    joined,
    on_every_rank,
    plain_step,
    samples_of,
    state_of,
)
from tests.fbgemm.small_modules import split

SAMPLE = [[[1], [2], [3]]]


def in_turn(*scenarios):
    for scenario in scenarios:
        scenario()


def cached_model(**options):
    return Model(cached_tables(**options))


def shard(model, **options):
    mesh = init_device_mesh(model.bags.device.type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, **options)


def with_fsdp(model):
    return shard(model, ignored_params=replicate_tables(model))


def with_ddp_ignoring_tables(model):
    names = ["bags.weight.user", "bags.weight.item"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model)


@contextlib.contextmanager
def without_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def clipped_beside_shards(*arguments):
    with implicit_replication():
        norm = clipped_step(*arguments)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


def wrapped_model(model=None, **options):
    model = model or Model()
    return DistributedDataParallel(model), optim.SGD(model.bags, **options)


def every_wrapper_matches_one_process():
    for make in (Model, cached_model):
        for fuses_first in (False, True):
            each = partial(compare, make, fuses_first=fuses_first, passes=2)
            each(step=clipped_step)
            each(wrap=replicate, no_sync=without_sync, step=clipped_step)
            each(wrap=with_fsdp, no_sync=without_sync, step=clipped_beside_shards)


def every_kind_of_lookup_matches_one_process():
    for tables in (dense_tables, cached_tables):
        for options in ({"pooling": "mean"}, {"pooling": "max"}, {"pooling": "none"}):
            compare(partial(Model, tables(), **options), passes=2)
        compare(partial(Model, tables(), weighs=True))
    compare(partial(Model, [VirtualTable(8, "user"), dense_tables()[1]]), step=clipped_step)
    compare(partial(cached_model, admit_after=3, unknown_ids="zeros", cache_rows=4))
    compare(partial(cached_model, eviction=Eviction(min_updates=2, every=4)))


def stochastic_rounding_gives_the_same_bits():
    make = partial(Model, dense_tables(torch.float16), output_dtype=torch.float16)
    compare(make, lambda bags: optim.SGD(bags, lr=1.0), tolerance=0.004)


def fp8_tables_stay_in_step():
    fp8 = torch.float8_e4m3fn
    for wrap in (DistributedDataParallel, replicate, with_fsdp):
        torch.manual_seed(dist.get_rank())
        model = Model([VirtualTable(8, "user", dtype=fp8, seed=1), Table(12, 8, "item", fp8)])
        model.bags.virtual_table("user").write(torch.tensor([40]), torch.ones(1, 8))
        wrapped, optimizer = wrap(model), optim.SGD(model.bags, lr=4.0)
        for turn in (0, 1):
            loss = wrapped(samples_of(dist.get_rank(), turn))
            before = model.bags.weights["item"].float()
            plain_step(model, optimizer, loss.backward)
        assert not torch.equal(model.bags.weights["item"].float(), before)
        assert_same_bits({name: each.float() for name, each in state_of(model.bags).items()})


def updates_in_backward_are_shared():
    for make in (Model, cached_model):
        compare(make, lambda bags: optim.Adagrad(bags, lr=0.1, eps=0.1, in_backward=True))


def the_wrappers_options_are_kept():
    for options in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view"):
        for fuses_first in (False, True):
            wrap = partial(DistributedDataParallel, **{options: True})
            compare(wrap=wrap, fuses_first=fuses_first)
    sizes = []

    def with_hook(model):
        def hook(group, bucket):
            sizes.append(bucket.buffer().numel())
            return allreduce_hook(group, bucket)

        (wrapped := DistributedDataParallel(model)).register_comm_hook(None, hook)
        return wrapped

    compare(wrap=with_hook)
    assert sizes == [24 * 2 + 2] * 5  # the head's alone


def a_model_may_have_only_tables():
    ranks = dist.get_world_size()
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        bags = EmbeddingBags([Table(ranks, 1)])
        nn.init.zeros_(bags.weights[0])
        optimizer, wrapped = optim.SGD(bags, lr=ranks), DistributedDataParallel(bags, **options)
        for _ in range(3):
            output = wrapped(torch.tensor([dist.get_rank()]), torch.tensor([0, 1]))
            plain_step(bags, optimizer, output.sum().backward)
        assert bags.weights[0].tolist() == [[-3]] * ranks


def each_module_has_its_own_exchange():
    class Towers(nn.ModuleList):
        def forward(self, samples):
            """Odd ranks look them up in the other order, and the first rank skips one."""
            towers = [*self][:: -1 if dist.get_rank() % 2 else 1][: 2 if dist.get_rank() else 1]
            return sum(tower.look_up(samples).sum() for tower in towers)

    towers = Towers([Model(), cached_model()])
    for tower in towers:
        del tower.head
    optimizer = optim.Combined(*(optim.SGD(tower.bags) for tower in towers))
    wrapped = DistributedDataParallel(towers)
    for turn in (0, 3):
        plain_step(towers, optimizer, wrapped(samples_of(dist.get_rank(), turn)).backward)
    assert len(towers[1].bags.virtual_table("user")) > 0
    assert_same_bits(state_of(towers))


def ignored_tables_can_be_replicated():
    def wrap(model):
        replicate_tables(model)
        return with_ddp_ignoring_tables(model)

    compare(cached_model, wrap=wrap, passes=2, step=clipped_step)


def clipping_beside_shards_takes_any_order():
    def head_first():
        model = cached_model()
        model.bags = model._modules.pop("bags")
        return model

    compare(head_first, wrap=with_fsdp, step=clipped_beside_shards)


def a_rank_may_skip_the_lookup():
    compare(samples=samples_or_none)
    compare(cached_model, samples=samples_or_none)
    sweeping = partial(optim.EnsembleRowwiseAdagrad, lr=0.1, step_ema=1, step_swap=1)
    compare(fuse=sweeping, samples=samples_or_none)


def samples_or_none(rank, turn):
    return samples_of(rank, turn) or (None if rank else [])


def a_rank_may_skip_the_lookup_of_chosen_inputs():
    def wrap(model):
        def call(samples):
            loss = wrapped(samples)
            return SimpleNamespace(backward=partial(loss.backward, inputs=[*model.parameters()]))

        wrapped = DistributedDataParallel(model)
        return call

    compare(wrap=wrap, samples=samples_or_none)


def one_rank_may_ask_for_a_gradient():
    def wrap(model):
        def call(samples):
            loss = wrapped(samples)
            if dist.get_rank() == 0:
                torch.autograd.grad(loss, model.head.weight, retain_graph=True)
            return loss

        wrapped = DistributedDataParallel(model)
        return call

    compare(wrap=wrap)


def a_forward_may_hold_several_steps():
    """As Lightning's manual optimization does."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    class Stepping(nn.Sequential):
        def forward(self, ids):
            for _ in range(2):
                plain_step(self, optimizer, self[0](ids).sum().backward)
            return self[0](ids).sum()

    model = Stepping(bags := EmbeddingBags([Table(ranks, 1)]))
    nn.init.zeros_(bags.weights[0])
    optimizer, wrapped = optim.SGD(bags, lr=ranks), DistributedDataParallel(model)
    plain_step(model, optimizer, wrapped(torch.tensor([[rank]])).backward)
    assert bags.weights[0].tolist() == [[-3]] * ranks


def clipping_ignores_where_a_rank_keeps_its_rows():
    ids = torch.arange(200)
    bags = EmbeddingBags([VirtualTable(8, "user")])
    for each in ids.flip(0) if dist.get_rank() else ids:
        bags.virtual_table("user").write(each[None], torch.zeros(1, 8))
    optimizer, wrapped = optim.SGD(bags, lr=1.0), DistributedDataParallel(bags)
    # The squares of two rows sum to halfway between two floats. Even in float64, the other rows
    # break that tie only if they are added first. A root may hide one tie, so there are eight.
    tied = torch.zeros(8, len(ids), 8)
    tied[:, 0, 0], tied[:, 1, :2], tied[:, 2:, 0] = torch.arange(24, 32) / 16, 2.0**-12, 2.0**-27
    drawn = torch.randn(len(ids), 8, generator=torch.Generator().manual_seed(0))
    for gradient, order in (*((each, 2) for each in tied), (drawn, 2), (drawn, 1), (drawn, 3)):
        wrapped(ids[:, None]).backward(gradient)
        norm = nn.utils.clip_grad_norm_(bags.parameters(), 1.0, order)
        torch.testing.assert_close(norm, gradient.norm(order))
        assert_same_bits(norm)
        optimizer.step()
    assert_same_bits(state_of(bags))
    assert on_every_rank(int(bags.engine.store.storage.row_ids[0][0])) == [0, 199]


def a_lookup_may_be_recomputed():
    class Recomputing(Model):
        def forward(self, samples):
            one = torch.ones((), requires_grad=True)
            rows = checkpoint(lambda one: self.look_up(samples) * one, one, use_reentrant=True)
            return self.head(rows).sin().sum() / 8

    compare(Recomputing)


def one_ranks_overflow_skips_every_step():
    scalers = {}

    def step(model, optimizer, backward):
        scaler = scalers.setdefault(model, torch.amp.GradScaler("cpu"))
        model.steps = getattr(model, "steps", 0) + 1
        overflows = model.steps == 1 and (dist.get_rank() == 1 or model is not next(iter(scalers)))
        backward(lambda loss: scaler.scale(loss * (torch.inf if overflows else 1)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**15

    for wrap in (DistributedDataParallel, with_fsdp):
        scalers.clear()
        compare(cached_model, wrap=wrap, step=step)


def gradients_follow_torchs():
    """Through uneven accumulation, clearing and scaling, beside `nn.Embedding` under DDP."""
    rank = dist.get_rank()

    class Lookups(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(9, 4) for _ in range(2))

        def forward(self, ids):
            if isinstance(self.tables, EmbeddingBags):
                return self.tables(ids.repeat(2), torch.arange(2 * len(ids) + 1)).sin().sum()
            return sum(table(ids).sin().sum() for table in self.tables)

    theirs, ours = Lookups(), Lookups()
    ours.tables = EmbeddingBags.from_modules(theirs.tables, pooling="sum")
    optimizers = torch.optim.SGD(theirs.parameters(), lr=0.5), optim.SGD(ours.tables, lr=0.5)
    for model, optimizer in zip((theirs, ours), optimizers, strict=True):
        wrapped, (first, second) = DistributedDataParallel(model), model.parameters()
        with wrapped.no_sync():
            wrapped(torch.tensor([8])).backward()
            model.zero_grad()
            for turn in range(rank + 1):
                wrapped(torch.tensor([turn, rank])).backward()
            first.grad = None
        wrapped(torch.tensor([rank + 3])).backward()
        second.grad.mul_(3)
        wrapped(torch.tensor([rank + 4, 0])).backward()
        optimizer.step()
    torch.testing.assert_close(ours.tables.weights, [each.detach() for each in theirs.parameters()])
    assert_same_bits(state_of(ours))


def the_first_ranks_states_are_taken():
    for make in (Model, cached_model):
        wrapped = DistributedDataParallel(model := make())
        optimizer = optim.Adagrad(model.bags)
        optimizer.table_state("item")["momentum1"].fill_(dist.get_rank() + 1)
        plain_step(model, optimizer, wrapped(SAMPLE).backward)
        assert optimizer.table_state("item")["momentum1"][0].tolist() == [1] * 8
        assert_same_bits(state_of(model, optimizer))


def a_resumed_run_gives_the_same_bits():
    def train(model, optimizer, turns):
        wrapped = DistributedDataParallel(model)
        for turn in turns:
            plain_step(model, optimizer, wrapped(samples_of(dist.get_rank(), turn)).backward)
        return state_of(model, optimizer)

    model, resumed = (Model([VirtualTable(8, "user"), dense_tables(torch.half)[1]]) for _ in "ab")
    optimizer, resumeds = optim.Adagrad(model.bags), optim.Adagrad(resumed.bags)
    train(model, optimizer, (0, 1))
    saved = on_every_rank((model.state_dict(), optimizer.state_dict()))[0]
    resumed.load_state_dict(saved[0])
    resumeds.load_state_dict(saved[1])
    expected = train(model, optimizer, (3, 4))
    torch.testing.assert_close(train(resumed, resumeds, (3, 4)), expected, rtol=0, atol=0)


def sparse_gradients_are_averaged(device="cpu"):
    model = Model(sparse=True, device=device)
    wrapped, twin = DistributedDataParallel(model), Model(device=device)
    twin.load_state_dict(model.state_dict())
    for turn in range(4):
        wrapped(samples_of(dist.get_rank(), turn)).backward()
        (twin(joined(turn)) / dist.get_world_size()).backward()
        assert model.bags.weight.user.grad.is_sparse
        for each in (model, twin):
            plain_step(each, torch.optim.SGD(each.parameters(), lr=0.1), lambda: None)
    assert_same_bits(state_of(model))
    torch.testing.assert_close(state_of(model), state_of(twin))


def what_nccl_cannot_take_goes_another_way():
    """These are the paths of a GPU."""
    with mock.patch("kernelgen.embedding.data_parallel._is_on_accelerator", lambda _: True):
        sparse_gradients_are_averaged()
        compare(cached_model, passes=2, step=clipped_step)
        compare(cached_model, wrap=replicate, fuses_first=True)
        for syncs in (True, False):
            (model := cached_model()).bags.weights["item"].fill_(dist.get_rank())
            wrapped = DistributedDataParallel(model, init_sync=syncs)
            assert "bags.weight.item" in wrapped.parameters_to_ignore
            assert not hasattr(model, "_ddp_params_and_buffers_to_ignore")
            assert (model.bags.weights["item"] == (0 if syncs else dist.get_rank())).all()


def fbgemms_modules_stay_in_step(device="cpu"):
    rank, ranks = dist.get_rank(), dist.get_world_size()

    class Tables(nn.ModuleList):
        def forward(self, ids):
            return self[1](self[0](ids, torch.arange(3, device=device))).sum()

    for location, optimizer in (("MANAGED_CACHING", "EXACT_SGD"), ("DEVICE", "NONE")):
        options = {"optimizer": optimizer, "learning_rate": ranks}
        tables = split(device, (location, "DEVICE"), [(ranks, 1), (0, 1)], **options)
        model = Tables([tables, nn.Linear(2, 1, device=device)])
        nn.init.ones_(model[1].weight)
        tables.init_embedding_weights_uniform(rank, rank)
        wrapped = DistributedDataParallel(model)
        wrapped(torch.tensor([rank, 0], device=device)).backward()
        torch.optim.SGD(model.parameters(), lr=ranks).step()
        assert tables.split_embedding_weights()[0].tolist() == [[-1]] * ranks


def an_optimizer_may_come_after_dense_steps():
    wrapped = DistributedDataParallel(model := Model(), static_graph=True)
    for turn in (0, 1, 3, 4):
        if turn == 3:
            fused = optim.SGD(model.bags)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        wrapped(samples_of(dist.get_rank(), turn)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if turn >= 3:
            fused.step()
    assert fused.step_count == 2
    assert_same_bits(state_of(model))


def a_subgroup_keeps_to_itself():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group([0]), dist.new_group([*range(1, ranks)])]
    bags = EmbeddingBags([Table(4, 2)])
    nn.init.zeros_(bags.weights[0])
    wrapped = DistributedDataParallel(bags, process_group=groups[rank > 0])
    optimizer = optim.SGD(bags, lr=ranks - 1 if rank else 1)
    wrapped(torch.tensor([rank]), torch.tensor([0, 1])).sum().backward()
    optimizer.step()
    trained = [(each > 0) == (rank > 0) and each < ranks for each in range(4)]
    assert bags.weights[0][:, 0].tolist() == [-float(each) for each in trained]


def ignored_tables_are_each_ranks_own():
    def with_fsdp_ignoring_tables(model):
        return shard(model, ignored_params={*model.bags.parameters()})

    for wrap in (with_ddp_ignoring_tables, with_fsdp_ignoring_tables):
        wrapped, optimizer = wrap(model := Model()), optim.SGD(model.bags)
        before = model.bags.weights[0].clone()
        wrapped([[[dist.get_rank()], [], []]]).backward()
        optimizer.step()
        assert (model.bags.weights[0] != before).any(1).nonzero().tolist() == [[dist.get_rank()]]


def one_rank_may_evaluate_and_copy():
    for wrap in (DistributedDataParallel, lambda model: replicate_tables(model) and model):
        wrapped, optimizer = wrap(model := Model()), optim.SGD(model.bags)
        for turn in range(2):
            plain_step(model, optimizer, wrapped(samples_of(dist.get_rank(), turn)).backward)
            if dist.get_rank() == 0:
                with torch.no_grad():
                    model(SAMPLE)
                twin = copy.deepcopy(model)
                plain_step(twin, optim.SGD(twin.bags), twin(SAMPLE).backward)
        assert_same_bits(state_of(model.bags))


def unwrapped_tables_train_alone_and_are_freed():
    wrapped, optimizer = wrapped_model(model := Model())
    plain_step(model, optimizer, wrapped(SAMPLE).backward)
    del wrapped
    plain_step(model, optimizer, model(SAMPLE).backward)
    assert optimizer.step_count == 2
    engine = weakref.ref(model.bags.engine)
    del model, optimizer
    assert engine() is None


def an_unshared_gradient_is_not_stepped():
    wrapped, optimizer = wrapped_model()
    replicate_tables(listed := Model())
    with wrapped.no_sync():
        quiet = wrapped(SAMPLE)
    other, others = wrapped_model()
    listeds = optim.SGD(listed.bags)
    losses = quiet, other.module(SAMPLE), listed.look_up(SAMPLE).sum()
    for loss, each in zip(losses, (optimizer, others, listeds), strict=True):
        loss.backward()
        with pytest.raises(RuntimeError, match="other ranks have not seen"):
            each.step()
    plain_step(None, optimizer, wrapped(SAMPLE).backward)
    assert optimizer.step_count == 1


def an_update_in_backward_that_must_wait_is_reported():
    wrapped, optimizer = wrapped_model(in_backward=True)
    with pytest.warns(RuntimeWarning, match="outside the wrapped model's forward"):
        wrapped.module(SAMPLE).backward()
    with warnings.catch_warnings(action="error", category=RuntimeWarning), wrapped.no_sync():
        wrapped(SAMPLE).backward()
    assert optimizer.step_count == 0
    wrapped(SAMPLE).backward()
    assert optimizer.step_count == 3


def one_ranks_mistake_is_raised_on_all():
    is_first = dist.get_rank() == 0
    for change in (lambda table: table.grad.mul_(2), lambda table: table.grad.clamp_(-1, 1)):
        wrapped, optimizer = wrapped_model()
        with wrapped.no_sync():
            wrapped(SAMPLE).backward()
        if is_first:
            change(wrapped.module.bags.weight.user)
        with pytest.raises(
            RuntimeError, match="was changed before" if is_first else "rank 0 could"
        ):
            wrapped(SAMPLE).backward()
        assert not optimizer.has_gradients()
        plain_step(None, optimizer, wrapped(samples_of(dist.get_rank(), 0)).backward)
        assert_same_bits(state_of(wrapped.module, optimizer))


def ranks_that_differ_are_refused():
    rank = dist.get_rank()
    wrapped, optimizer = wrapped_model(lr=0.1 + rank)
    with pytest.raises(RuntimeError, match="ranks 0 and 1 have different hyper-parameters"):
        wrapped(SAMPLE).backward()
    wrapped, optimizer = wrapped_model()
    wrapped(SAMPLE).backward()
    optimizer.zero_grad() if rank else optimizer.step()
    with pytest.raises(RuntimeError, match="different step counts"):
        wrapped(SAMPLE).backward()
    filled = cached_model()
    filled.bags.virtual_table("user").write([*range(rank + 1)], torch.ones(rank + 1, 8))
    unlike = cached_model()
    unlike.bags.virtual_table("user").write([7], torch.full((1, 8), float(rank)))
    for model in (cached_model(seed=rank), filled, unlike):
        wrapped, optimizer = wrapped_model(model)
        with pytest.raises(RuntimeError, match="different virtual tables"):
            wrapped(SAMPLE)
    wrapped, optimizer = wrapped_model(stochastic_rounding=bool(rank))
    with pytest.raises(RuntimeError, match="different fused optimizers"):
        wrapped(SAMPLE)


def what_would_drift_is_refused():
    for eviction in (Eviction(max_age=60), Eviction(max_rows=5)):
        wrapped, _ = wrapped_model(cached_model(eviction=eviction))
        with pytest.raises(RuntimeError, match="each rank's own clock"):
            wrapped(SAMPLE)
    wrapped, _ = wrapped_model()
    with pytest.raises(RuntimeError, match=r"'user' is replicated.* tied head"):
        (wrapped(SAMPLE) + wrapped.module.bags.weight.user.square().sum()).backward()
    wrapped, _ = wrapped_model()
    with pytest.raises(RuntimeError, match=r"with join\(\)"), wrapped.join():
        wrapped(SAMPLE)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        wrapped, _ = wrapped_model()
    with pytest.raises(RuntimeError, match="python_reducer"):
        wrapped(SAMPLE)
    for count in (2, 3):  # the tables, then all that is trained
        model = Model()
        model.head.bias.requires_grad_(False)
        wrapped = DistributedDataParallel(
            model,
            delay_all_reduce_named_params=[*model.named_parameters()][:count],
            param_to_hook_all_reduce=model.head.weight,
        )
        optim.SGD(model.bags)
        with pytest.raises(RuntimeError, match="delay_all_reduce_named_params"):
            wrapped(SAMPLE)
    wrapped, _ = wrapped_model()
    wrapped.module.bags.weight.item.register_hook(lambda gradient: gradient)
    with pytest.raises(RuntimeError, match=r"'item' is replicated.* gradient hook"):
        wrapped(SAMPLE).backward()
    (model := Model())._ddp_params_and_buffers_to_ignore = ["bags.weight.user"]
    wrapped, _ = wrapped_model(model)
    with pytest.raises(RuntimeError, match="ignores only some tables"):
        wrapped(SAMPLE)
    with pytest.raises(RuntimeError, match="keeps only fused tables"):
        with_fsdp(Model())(SAMPLE)


def sharded_tables_are_refused():
    advice = r"ignored_params=kernelgen\.replicate_tables"
    for tables in (dense_tables, lambda: [VirtualTable(8, "user"), VirtualTable(8, "item")]):
        model = Model(tables())
        optim.SGD(model.bags)
        with pytest.raises(RuntimeError, match=advice):
            shard(model)(SAMPLE)
        with pytest.raises(RuntimeError, match=advice):
            optim.SGD(shard(Model(tables())).bags)


def a_compiled_model_matches_an_eager_one():
    class Flat(Model):
        def forward(self, ids):
            return self.head(self.bags(ids, torch.arange(4))).sin().sum()

    states, compiled = [], partial(torch.compile, backend="aot_eager")
    for wrap in (
        DistributedDataParallel,
        lambda model: compiled(DistributedDataParallel(model)),
        lambda model: DistributedDataParallel(compiled(model)),
        lambda model: compiled(replicate(model)),
    ):
        torch.manual_seed(0)
        wrapped, optimizer = wrap(model := Flat()), optim.SGD(model.bags, lr=0.5)
        for turn in range(3):
            ids = torch.tensor([turn, 5, dist.get_rank()])
            plain_step(model, optimizer, wrapped(ids).backward)
        states.append(state_of(model))
        assert_same_bits(states[-1])
        torch.testing.assert_close(states[-1], states[0])
