"""Under each habit a fused table trains like `nn.EmbeddingBag`, or refuses and keeps its rows."""

import copy
import gc
import inspect
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from tests.contracts.comparing import assert_same_bits
from tests.contracts.twins import (
    BAG,
    DIM,
    LR,
    NAMES,
    ROWS,
    RULES,
    SAMPLES,
    TABLES,
    Adapter,
    Ours,
    Twin,
    assert_alike,
    assert_close,
    assert_like_torch,
)

EVERY_TABLE = pytest.mark.parametrize("table", TABLES)
CACHED_TABLES = pytest.mark.parametrize("table", ["host", "virtual"])
EVERY_RULE = pytest.mark.parametrize("rule", RULES)
FOREACH = pytest.mark.parametrize("foreach", [None, False, True], ids="foreach={}".format)


def named(argument, choices):
    return pytest.mark.parametrize(argument, choices.values(), ids=choices)


# What a gradient is


@EVERY_TABLE
def test_backward_leaves_a_gradient_and_the_step_consumes_it(hardware, table):
    run = Ours(hardware, table=table)
    assert [(p.requires_grad, p.grad) for p in run.tables] == [(True, None)] * 2
    run.loss(0).backward()
    for parameter in run.tables:
        assert isinstance(parameter.grad, torch.Tensor) and type(parameter.grad) is not torch.Tensor
        assert (parameter.grad.dtype, parameter.grad.shape) == (torch.float32, parameter.shape)
    run.assert_no_row_changed()
    run.fused.step()
    assert [(p.requires_grad, p.grad) for p in run.tables] == [(True, None)] * 2
    stepped = run.rows()
    run.fused.step()
    assert torch.equal(run.rows(), stepped) and run.fused.step_count == 1


READINGS = {
    "to_dense": lambda gradient: gradient.to_dense(),
    "clone": lambda gradient: gradient.clone().to_dense(),
    "detach": lambda gradient: gradient.detach().to_dense(),
    "arithmetic": lambda gradient: (2 * gradient + 1).to_dense(),
    "square": lambda gradient: (gradient * gradient).to_dense(),
    "row_sums": lambda gradient: gradient.abs().sum(1),
    "row": lambda gradient: gradient[3].clone(),
    "norm": lambda gradient: gradient.norm(),
    "row_norms": lambda gradient: gradient.norm(dim=1),
    "isfinite": lambda gradient: gradient.isfinite().all(),
}


@named("read", READINGS)
def test_reading_a_gradient_gives_the_dense_result_and_changes_nothing(hardware, read):
    def habit(run):
        run.loss(0).backward()
        run.tables[0].grad.mul_(0.5)
        run.loss(1).backward()
        seen = [read(parameter.grad) for parameter in run.tables]
        run.step()
        return seen

    assert_like_torch(habit, hardware)


def test_a_copy_of_a_gradient_is_apart_from_it(hardware):
    def habit(run):
        run.loss(0).backward()
        copies = [parameter.grad.clone() for parameter in run.tables]
        copies[0].mul_(3)
        run.tables[1].grad.mul_(0.5)
        run.step()
        run.train([1])
        return [each.to_dense() for each in copies]

    assert_like_torch(habit, hardware)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max", "none"])
def test_the_gradient_of_a_table_that_two_features_share(hardware, pooling):
    """Its norm is that of each row's sum, with the padding left out."""
    tables = [Table(ROWS, DIM, "a", padding_id=2)]
    bags = EmbeddingBags(tables, pooling, hardware, feature_tables=[0, 0])
    optimizer, weight = optim.SGD(bags, lr=LR), bags.weights[0].clone().requires_grad_()
    ids = torch.tensor([[1, 1, 2], [3, 1, 5], [5, 2, 1], [7, 3, 3]], device=hardware)
    if pooling == "none":
        expected = nn.functional.embedding(ids.flatten(), weight, padding_idx=2)
    else:
        pooled = nn.functional.embedding_bag(ids, weight, mode=pooling, padding_idx=2)
        expected = torch.cat(pooled.chunk(2), dim=1)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    bags(ids.flatten(), torch.arange(0, 13, 3, device=hardware)).backward(upstream)
    assert_close(bags.weight.a.grad.to_dense(), weight.grad)
    assert_close(clip_grad_norm_(bags.parameters(), 1.0), clip_grad_norm_([weight], 1.0))
    optimizer.step()
    assert_close(bags.weights[0], weight - LR * weight.grad)


# Clearing and accumulating


def set_to_none(run):
    for parameter in run.model.parameters():
        parameter.grad = None


def delete(run):
    for parameter in run.model.parameters():
        del parameter.grad


def zero_in_place(run):
    for parameter in run.model.parameters():
        parameter.grad.detach().zero_()


def through_each_optimizer(run, **options):
    run.fused.zero_grad(**options)
    run.dense.zero_grad(**options)


def through_another_optimizer(run, set_to_none=True, foreach=None):
    torch.optim.SGD(run.model.parameters(), foreach=foreach).zero_grad(set_to_none)


CLEARINGS = {
    "optimizer": through_each_optimizer,
    "optimizer_in_place": partial(through_each_optimizer, set_to_none=False),
    "another_optimizer": through_another_optimizer,
    "another_optimizer_in_place": partial(through_another_optimizer, set_to_none=False),
    "another_optimizer_foreach": partial(
        through_another_optimizer, set_to_none=False, foreach=True
    ),
    "module": lambda run: (run.bags.zero_grad(), run.head.zero_grad()),
    "parent": lambda run: run.model.zero_grad(),
    "parent_in_place": lambda run: run.model.zero_grad(set_to_none=False),
    "none": set_to_none,
    "del": delete,
    "zero_": zero_in_place,
}


@EVERY_TABLE
@named("clear", CLEARINGS)
def test_a_cleared_batch_is_never_applied(hardware, table, clear):
    def habit(run):
        for seed in range(3):
            (math.nan * run.loss(10 + seed)).backward()
            clear(run)
            run.loss(seed).backward()
            run.step()

    assert_like_torch(habit, hardware, table)


@EVERY_TABLE
def test_one_tables_gradient_can_be_dropped(hardware, table):
    def habit(run):
        run.loss(0).backward()
        run.tables[0].grad = None
        run.loss(1).backward()
        run.step()
        run.loss(2).backward()
        run.tables[1].grad = None
        run.step()

    assert_like_torch(habit, hardware, table)


@EVERY_TABLE
@EVERY_RULE
def test_gradients_accumulate_into_one_update(hardware, table, rule):
    def habit(run):
        (run.loss(0) + run.loss(1)).backward()
        kept = run.loss(2)
        kept.backward(retain_graph=True)
        kept.backward()
        run.step()
        run.train([3])

    assert_like_torch(habit, hardware, table, rule)


@EVERY_TABLE
def test_a_gradient_can_be_set_to_zeros_like_its_parameter(hardware, table):
    def habit(run):
        run.loss(0).backward()
        for parameter in run.tables:
            parameter.grad = torch.zeros_like(parameter)
        run.train([1])

    assert_like_torch(habit, hardware, table)


# Scaling

HALVINGS = {
    "mul_": lambda parameter: parameter.grad.mul_(0.5),
    "div_": lambda parameter: parameter.grad.div_(2),
    "by_a_tensor": lambda parameter: parameter.grad.div_(torch.tensor(2.0)),
    "data": lambda parameter: parameter.grad.data.mul_(0.5),
    "detached": lambda parameter: parameter.grad.detach().mul_(0.5),
    "foreach": lambda parameter: torch._foreach_mul_([parameter.grad], 0.5),
    "assigned": lambda parameter: setattr(parameter, "grad", parameter.grad / 2),
}


@EVERY_TABLE
@named("halve", HALVINGS)
def test_a_factor_acts_on_its_own_table_and_on_earlier_batches_only(hardware, table, halve):
    def habit(run):
        run.loss(0).backward()
        halve(run.tables[0])
        run.loss(1).backward()
        for parameter in run.tables:
            halve(parameter)
        run.step()
        run.train([2])

    assert_like_torch(habit, hardware, table)


@pytest.fixture
def new_scaler(hardware):
    """Its scale changes every few steps. No later test may find it still in use."""
    yield partial(torch.amp.GradScaler, hardware.type, init_scale=1024.0, growth_interval=2)
    gc.collect()


def scaled_steps(run, scaler, optimizers, before_the_step=lambda: None):
    """The third step overflows. Returns the scale after each."""
    scales = []
    for seed in range(5):
        scaler.scale(run.loss(seed) * (math.inf if seed == 2 else 1)).backward()
        before_the_step()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        run.model.zero_grad()
        scales.append(scaler.get_scale())
    return scales


@EVERY_TABLE
@pytest.mark.parametrize("order", [1, -1], ids=["fused_first", "dense_first"])
@pytest.mark.parametrize("shared", [False, True], ids=["apart", "both_hold_the_tables"])
@pytest.mark.parametrize("clipped", [False, True], ids=["unclipped", "clipped"])
def test_a_scaler_unscales_once_and_skips_overflows(
    hardware, new_scaler, table, order, shared, clipped
):
    def habit(run):
        def clip():
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            clip_grad_norm_(run.model.parameters(), 2.0)

        scaler, dense = new_scaler(), run.optimizer_of_everything() if shared else run.dense
        optimizers = [run.fused, dense][::order]
        return scaled_steps(run, scaler, optimizers, *[clip] * clipped)

    assert_like_torch(habit, hardware, table)


@EVERY_TABLE
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_one_bad_element_skips_the_step_and_lowers_the_scale(hardware, new_scaler, table, value):
    run, scaler = Ours(hardware, table=table), new_scaler()
    upstream = torch.ones(SAMPLES, 2 * DIM, device=hardware)
    upstream[-1, -1] = value
    scaler.scale(run.look_up(run.ids(0))).backward(upstream)
    scaler.step(run.fused)
    scaler.update()
    run.assert_no_row_changed()
    assert (scaler.get_scale(), run.fused.step_count) == (512, 0)


def test_a_scaler_trains_an_fp16_table_to_the_same_bits(hardware, new_scaler):
    def trained(scaler):
        torch.manual_seed(0)
        bags = EmbeddingBags([Table(ROWS, DIM, "a", torch.float16)], device=hardware)
        optimizer, before = optim.SGD(bags, lr=LR), bags.weights[0].clone()
        ids = torch.arange(4, device=hardware)
        scaler.scale(bags(ids, ids.new_tensor([0, 4])).sin().sum()).backward()
        assert bags.weight.a.grad.dtype == torch.float32
        scaler.step(optimizer)
        assert not torch.equal(bags.weights[0], before)
        return bags.weights[0]

    assert_same_bits(trained(new_scaler(init_scale=2.0**20)), trained(new_scaler(enabled=False)))


@named("change", {"new": lambda data: data / 4, "same": lambda data: data.div_(4)})
def test_a_gradients_data_can_be_replaced(hardware, change):
    def habit(run):
        run.loss(0).backward()
        for table in run.tables:
            table.grad.data = change(table.grad.data)
        run.step()

    assert_like_torch(habit, hardware)


# Clipping


def clipped_steps(clip):
    def habit(run):
        norms = []
        for seed in range(2):
            run.loss(seed).backward()
            run.loss(seed + 10).backward()
            norms.append(clip(run))
            run.step()
        return norms

    return habit


@EVERY_TABLE
@FOREACH
@pytest.mark.parametrize(("order", "limit"), [(2, 2.0), (1, 20.0), (math.inf, 0.5), (2, 1e6)])
def test_clipping_by_norm(hardware, table, foreach, order, limit):
    def clip(run):
        return clip_grad_norm_(run.model.parameters(), limit, order, foreach=foreach)

    assert_like_torch(clipped_steps(clip), hardware, table)


@pytest.mark.parametrize("order", [2, 1, math.inf])
def test_every_backend_takes_the_norm_and_applies_the_factor(device, order):
    assert_like_torch(clipped_steps(lambda run: clip_grad_norm_(run.tables, 0.5, order)), device)


@EVERY_TABLE
def test_each_table_can_be_clipped_by_itself_and_again(hardware, table):
    def clip(run):
        return [clip_grad_norm_(p, limit) for limit in (2.0, 1.0) for p in run.tables]

    assert_like_torch(clipped_steps(clip), hardware, table)


@EVERY_TABLE
@pytest.mark.parametrize("order", [2, math.inf])
def test_a_norm_shows_a_nan(hardware, table, order):
    run = Ours(hardware, table=table)
    upstream = torch.ones(SAMPLES, 2 * DIM, device=hardware)
    upstream[1, 1] = math.nan
    run.look_up(run.ids(0)).backward(upstream)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(run.tables, 1.0, order, error_if_nonfinite=True)


def by_value(foreach):
    return clipped_steps(lambda run: clip_grad_value_(run.model.parameters(), 0.3, foreach))


@FOREACH
def test_clipping_by_value_acts_on_each_rows_sum(hardware, foreach):
    assert_like_torch(by_value(foreach), hardware)


@CACHED_TABLES
def test_clipping_a_cached_table_by_value_is_right_or_refused(hardware, table):
    ours, twin, habit = Ours(hardware, table=table), Twin(hardware), by_value(None)
    try:
        habit(ours)
    except RuntimeError as error:
        assert any(word in str(error).lower() for word in ("clamp", "clip", "dense"))
        ours.assert_no_row_changed()
    else:
        habit(twin)
        assert_alike(ours, twin)


def test_two_passes_through_one_lookup_are_clipped_and_outlast_a_slabs_growth(hardware):
    bags = EmbeddingBags([VirtualTable(DIM), Table(ROWS, DIM)], device=hardware)
    fused, expected = optim.SGD(bags, lr=1.0), bags.weights[1].clone()
    on_device = partial(torch.tensor, device=hardware)
    loss = bags(on_device([1, 3]), on_device([0, 1, 2])).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    clip_grad_norm_(bags.parameters(), 1e9)
    with torch.no_grad():
        bags(torch.arange(1000, device=hardware), on_device([0, 1000, 1000]))
    fused.step()
    expected[3] -= 2
    assert_close(bags.weights[1], expected)


# Other uses of a table


def tied_head(run, seed):
    logits = run.look_up(run.ids(seed))[:, :DIM] @ run.tables[0].T
    return nn.functional.cross_entropy(logits, torch.arange(SAMPLES, device=run.device))


def l2_term(run):
    return 0.1 * run.tables[0].square().sum().to(run.device)


OTHER_USES = {
    "tied_head": lambda run: tied_head(run, 0).backward(),
    "l2": lambda run: (run.loss(0) + l2_term(run)).backward(),
    "l2_before": lambda run: (l2_term(run).backward(), run.loss(0).backward()),
    "l2_after": lambda run: (run.loss(0).backward(), l2_term(run).backward()),
    "l2_alone": lambda run: l2_term(run).backward(),
    "added": lambda run: (run.loss(0).backward(), run.tables[0].grad.add_(run.tables[0].detach())),
    "assigned": lambda run: setattr(run.tables[0], "grad", torch.ones_like(run.tables[0])),
}


@EVERY_RULE
@named("use", OTHER_USES)
def test_another_use_of_a_table_updates_every_row(hardware, rule, use):
    def habit(run):
        use(run)
        run.step()
        assert (run.rows()[0] != run.first_rows[0]).any(dim=1).all()
        run.train([1])

    assert_like_torch(habit, hardware, rule=rule)


def test_a_tied_head_under_a_scaler_and_clipping(hardware, new_scaler):
    def habit(run):
        scaler, norms = new_scaler(), []
        for seed in range(2):
            scaler.scale(tied_head(run, seed)).backward()
            scaler.unscale_(run.fused)
            norms.append(clip_grad_norm_(run.tables, 0.5))
            scaler.step(run.fused)
            scaler.update()
            run.model.zero_grad()
        return norms

    assert_like_torch(habit, hardware)


def test_a_linear_layer_can_share_a_tables_parameter(hardware):
    bags = EmbeddingBags([Table(ROWS, DIM, "a")], "none", hardware)
    twin = nn.Embedding.from_pretrained(bags.weights[0].clone(), freeze=False)
    head, ids = nn.Linear(DIM, ROWS, bias=False), torch.tensor([1, 2, 1], device=hardware)
    head.weight = bags.weight.a
    optimizer = optim.SGD(bags, lr=LR)
    nn.functional.cross_entropy(head(bags(ids, ids.new_tensor([0, 3]))), ids + 4).backward()
    nn.functional.cross_entropy(twin(ids) @ twin.weight.T, ids + 4).backward()
    optimizer.step()
    assert_close(head.weight, twin.weight - LR * twin.weight.grad)
    assert torch.equal(head.weight, bags.weights[0])


@CACHED_TABLES
@pytest.mark.parametrize("use", ["l2", "l2_before", "l2_after"])
def test_another_use_of_a_cached_table_is_refused(hardware, table, use):
    ours, twin = Ours(hardware, table=table), Twin(hardware)
    with pytest.raises(RuntimeError, match=r"(?i)host|virtual"):
        OTHER_USES[use](ours)
        ours.fused.step()
    ours.assert_no_row_changed()
    ours.model.zero_grad()
    for run in ours, twin:
        run.train([1])
    assert_alike(ours, twin)


@pytest.mark.parametrize("second", ["fused", "plain"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_two_modules_can_share_a_tables_parameter(hardware, second, in_backward):
    modules = [EmbeddingBags([Table(ROWS, DIM, n) for n in NAMES], device=hardware) for _ in "12"]
    shared = modules[1].weight.a = modules[0].weight.a
    expected, trained = shared.detach().clone(), modules if second == "fused" else modules[:1]
    optimizers = [optim.SGD(bags, lr=1.0, in_backward=in_backward) for bags in trained]
    batch = torch.tensor([1, 3], device=hardware), torch.arange(3, device=hardware)
    for _ in range(2):
        sum(bags(*batch).sum() for bags in modules).backward()
        for optimizer in optimizers:
            optimizer.step()
    expected[1] -= 4
    assert_close(shared.detach(), expected)


def test_a_table_that_is_deleted_and_set_again_keeps_its_own_gradient(hardware):
    bags = EmbeddingBags([Table(ROWS, DIM, name) for name in NAMES], device=hardware)
    first = bags.weight.a
    del bags.weight.a
    bags.weight.a = first
    bags(torch.tensor([1, 3], device=hardware), torch.arange(3, device=hardware)).sum().backward()
    assert bags.weight.a.grad[1].all() and bags.weight.b.grad[3].all()


# The rest of autograd


@EVERY_TABLE
def test_requires_grad_can_be_saved_and_restored(hardware, table):
    def habit(run):
        run.tables[1].requires_grad = False
        flags = {parameter: parameter.requires_grad for parameter in run.model.parameters()}
        run.bags.requires_grad_(False)
        run.train([0])
        run.assert_no_row_changed()
        for parameter, flag in flags.items():
            parameter.requires_grad = flag
        run.train([1])
        assert torch.equal(run.rows()[1], run.first_rows[1])
        run.bags.requires_grad_(True)
        run.train([2])
        return list(flags.values())

    assert_like_torch(habit, hardware, table)


def test_a_hook_can_change_a_gradient(hardware):
    def habit(run):
        run.train([0])
        with run.tables[0].register_hook(lambda gradient: gradient * 0.5):
            run.loss(1).backward()
            run.train([2])
        run.train([3])

    assert_like_torch(habit, hardware)


@pytest.mark.parametrize(
    "table", [HostTable(9, 4, "a"), VirtualTable(4, "a")], ids=["host", "virtual"]
)
def test_a_hook_on_a_cached_table_is_refused(hardware, table):
    bags, ids = EmbeddingBags([table], device=hardware), torch.arange(2, device=hardware)
    optimizer = optim.SGD(bags, in_backward=True)
    bags.weight.a.register_hook(lambda gradient: gradient * 0.5)
    with pytest.raises(RuntimeError, match="takes no gradient hook"):
        bags(ids[:1], ids).sum().backward()
    assert optimizer.step_count == 0


def test_a_gradient_survives_sharing_the_models_memory():
    def habit(run):
        run.model["tied"] = nn.ParameterList(run.tables[:1])
        run.loss(0).backward()
        run.model.share_memory()
        run.step()
        assert all(table.is_shared() for table in run.tables)

    assert_like_torch(habit, torch.device("cpu"))


def test_hooks_see_each_gradient_once(hardware):
    def habit(run):
        new, summed = [], []
        run.tables[0].register_hook(lambda gradient: new.append(gradient.to_dense().clone()))
        run.tables[1].register_post_accumulate_grad_hook(
            lambda parameter: summed.append(parameter.grad.to_dense().clone())
        )
        run.loss(0).backward()
        (run.loss(1) + run.loss(2)).backward()
        run.step()
        return new, summed

    assert_like_torch(habit, hardware)


@EVERY_TABLE
def test_backward_reaches_only_the_inputs_that_it_is_given(hardware, table):
    def habit(run):
        run.loss(0).backward(inputs=[run.head.weight])
        assert [parameter.grad for parameter in run.tables] == [None, None]
        run.loss(1).backward(inputs=[run.tables[1]])
        assert run.tables[0].grad is None
        run.step()

    assert_like_torch(habit, hardware, table)


@EVERY_TABLE
def test_asking_for_other_gradients_leaves_none_in_the_tables(hardware, table):
    def habit(run):
        weights = torch.ones(2, SAMPLES, BAG, device=run.device, requires_grad=True)
        gradients = torch.autograd.grad(run.loss(0, weights), [run.head.weight, weights])
        run.train([1])
        return gradients

    assert_like_torch(habit, hardware, table)


def test_asking_for_a_tables_gradient_is_right_or_refused(hardware):
    ours, twin = Ours(hardware), Twin(hardware)
    try:
        found = torch.autograd.grad(ours.loss(0), ours.tables)
    except RuntimeError as error:
        assert "fused" in str(error)
    else:
        expected = torch.autograd.grad(twin.loss(0), twin.tables)
        assert_close([gradient.to_dense() for gradient in found], expected)
    for run in ours, twin:
        run.train([1])
    assert_alike(ours, twin)


@pytest.mark.parametrize("reentrant", [False, True], ids="reentrant={}".format)
def test_a_recomputed_lookup_counts_once(hardware, reentrant):
    def habit(run):
        weights = torch.ones(2, SAMPLES, BAG, device=run.device, requires_grad=True)
        checkpoint(run.loss, 0, weights, use_reentrant=reentrant).backward()
        run.step()
        return weights.grad

    assert_like_torch(habit, hardware)


def a_step_between(run, weights):
    loss = run.loss(0, weights)
    run.loss(0).backward()
    run.fused.step()
    loss.backward()


def two_lookups_in_one_loss(run, weights):
    (run.loss(0, weights) + run.loss(0)).backward()


@EVERY_TABLE
@pytest.mark.parametrize("in_backward", [False, True], ids=["stepped", "in_backward"])
@pytest.mark.parametrize("habit", [a_step_between, two_lookups_in_one_loss])
def test_sample_weights_never_get_a_gradient_from_updated_rows(hardware, table, in_backward, habit):
    weights = torch.ones(2, SAMPLES, BAG, device=hardware, requires_grad=True)
    (expected,) = torch.autograd.grad(Twin(hardware).loss(0, weights), weights)
    try:
        habit(Ours(hardware, table=table, in_backward=in_backward), weights)
    except RuntimeError as error:
        assert in_backward or habit is a_step_between, "no update came between"
        assert any(word in str(error) for word in ("weights", "inplace"))
    else:
        assert_close(weights.grad, expected)


def test_a_hook_that_comes_after_the_lookup_does_not_cost_its_gradient(hardware):
    def habit(run):
        loss = run.loss(0)
        run.tables[0].register_hook(lambda gradient: None)
        loss.backward()
        run.step()

    assert_like_torch(habit, hardware)


# Beside torch's optimizers

LOOPS = {
    "dense_first": ["dense.step", "fused.step", "model.zero_grad"],
    "fused_first": ["fused.step", "dense.step", "dense.zero_grad"],
    "dense_cleared_first": ["dense.step", "dense.zero_grad", "fused.step", "fused.zero_grad"],
}


@EVERY_TABLE
@named("loop", LOOPS)
@pytest.mark.parametrize("set_to_none", [True, False], ids="set_to_none={}".format)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_torchs_optimizer_passes_over_fused_tables(hardware, table, loop, set_to_none):
    def habit(run):
        run.dense = run.optimizer_of_everything(torch.optim.AdamW)
        for seed in range(3):
            run.fused.zero_grad()
            run.loss(seed).backward()
            for owner, method in (call.split(".") for call in loop):
                arguments = [set_to_none] if method == "zero_grad" else []
                getattr(getattr(run, owner), method)(*arguments)
        assert list(map(id, run.dense.state)) == [id(run.head.weight)]

    assert_like_torch(habit, hardware, table)


def test_torchs_optimizer_passes_over_gradients_that_its_closure_made(hardware):
    def habit(run):
        dense = run.optimizer_of_everything(torch.optim.AdamW)
        dense.step(lambda: run.loss(0).backward())
        run.assert_no_row_changed()
        run.fused.step()

    assert_like_torch(habit, hardware)


@pytest.mark.parametrize("clearer", ["model", "dense", None])
def test_an_optimizer_that_is_never_stepped_is_reported(hardware, clearer):
    run = Ours(hardware, max_batches=8)
    run.dense = run.optimizer_of_everything()
    with warnings.catch_warnings(), pytest.raises((RuntimeWarning, RuntimeError), match="step"):
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(2000):
            run.loss(0).backward()
            run.dense.step()
            if clearer:
                getattr(run, clearer).zero_grad()
    run.assert_no_row_changed()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_optimizer_that_skips_some_steps_is_not_reported(hardware):
    run = Ours(hardware, max_batches=8)
    for seed in range(60):
        run.loss(seed).backward()
        if seed % 3 == 2:
            run.step()
        run.model.zero_grad()
    assert run.fused.step_count == 20


def test_accelerate_can_pass_set_to_none_to_an_optimizer_that_holds_tables(hardware):
    """It looks for that name in the signature, and raises if it is not there."""
    optimizer = Ours(hardware).optimizer_of_everything()
    expected = inspect.signature(optimizer.zero_grad)
    optimizer.step()
    assert inspect.signature(optimizer.zero_grad) == expected


def test_torchs_optimizer_clears_the_tables_after_its_step_has_raised(hardware):
    class OutOfMemory(torch.optim.SGD):
        def step(self):
            raise MemoryError

    run = Ours(hardware)
    optimizer = run.optimizer_of_everything(OutOfMemory)
    run.loss(0).backward()
    with pytest.raises(MemoryError):
        optimizer.step()
    optimizer.zero_grad()
    run.fused.step()
    run.assert_no_row_changed()


# Updates in backward

IN_BACKWARD = named(
    "new_run",
    {table: partial(Ours, table=table, in_backward=True) for table in TABLES} | {"fbgemm": Adapter},
)


@IN_BACKWARD
def test_given_the_scaler_backward_unscales_and_skips_overflows(hardware, new_scaler, new_run):
    twin = Twin(hardware)
    expected = scaled_steps(twin, new_scaler(), [twin.fused, twin.dense])
    gc.collect()
    scaler = new_scaler()
    ours = new_run(hardware, scaler=scaler)
    assert scaled_steps(ours, scaler, [ours.dense]) == expected
    assert_alike(ours, twin)
    assert ours.fused.step_count == 4


class Subclass(torch.amp.GradScaler):
    pass


class SubclassOfASubclass(Subclass):
    pass


@IN_BACKWARD
@pytest.mark.parametrize("when", ["made_first", "made_later", "after_a_step", "frozen", "subclass"])
def test_without_the_scaler_backward_refuses(hardware, new_scaler, new_run, when):
    scaler = new_scaler() if when == "made_first" else None
    run = new_run(hardware)
    if when == "after_a_step":
        (0 * run.loss(0)).backward()
    scaler = SubclassOfASubclass(hardware.type) if when == "subclass" else scaler or new_scaler()
    if when == "frozen":
        gc.freeze()  # servers do this, and it hides every object from `gc.get_objects`
    try:
        with pytest.raises(RuntimeError, match=r"(?i)scaler"):
            scaler.scale(run.loss(1)).backward()
    finally:
        gc.unfreeze()
    run.assert_no_row_changed()


@IN_BACKWARD
@pytest.mark.parametrize("given", [False, True], ids=["not_given", "given"])
def test_a_disabled_or_dropped_scaler_is_no_obstacle(hardware, new_scaler, new_run, given):
    new_scaler().scale(torch.ones((), device=hardware))
    gc.collect()
    scaler = new_scaler(enabled=False)
    ours, twin = new_run(hardware, **{"scaler": scaler} if given else {}), Twin(hardware)
    for run in ours, twin:
        scaler.scale(run.loss(0)).backward()
    twin.fused.step()
    assert_alike(ours, twin)


@IN_BACKWARD
def test_backward_for_other_inputs_updates_no_row(hardware, new_run):
    run = new_run(hardware)
    run.loss(0).backward(inputs=[run.head.weight])
    torch.autograd.grad(run.loss(0), run.head.weight)
    run.assert_no_row_changed()


@pytest.mark.parametrize("use", ["tied_head", "l2"])
def test_another_use_of_a_table_that_updates_in_backward_is_right_or_refused(hardware, use):
    ours, twin = Ours(hardware, in_backward=True), Twin(hardware)
    try:
        OTHER_USES[use](ours)
    except RuntimeError as error:
        assert "in_backward" in str(error)
        ours.assert_no_row_changed()
    else:
        OTHER_USES[use](twin)
        for run in ours, twin:
            run.step()
        assert_alike(ours, twin)


# optim.Combined


def steps_of(run, optimizer, seeds, scheduler=None):
    for seed in seeds:
        optimizer.zero_grad()
        run.loss(seed).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


@EVERY_TABLE
def test_combined_calls_a_closure_once(hardware, table):
    def habit(run):
        def closure():
            optimizer.zero_grad()
            losses.append(run.loss(len(losses)))
            losses[-1].backward()
            return losses[-1]

        optimizer, losses = run.combined(), []
        assert isinstance(optimizer, torch.optim.Optimizer)
        run.loss(10).backward()  # for `zero_grad` to drop
        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(2)], losses

    assert_like_torch(habit, hardware, table)


def test_combined_has_its_parts_own_groups(hardware):
    run = Ours(hardware, per_table={"b": {"lr": 0.5}})
    groups = run.combined().param_groups
    assert list(map(id, groups)) == list(map(id, run.fused.param_groups + run.dense.param_groups))
    held = [parameter for group in groups for parameter in group["params"]]
    assert list(map(id, held)) == list(map(id, run.model.parameters()))


SCHEDULERS = {
    "step": partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5),
    "lambda": partial(
        torch.optim.lr_scheduler.LambdaLR,
        lr_lambda=[lambda step: 1 + math.cos(step), lambda step: 0.5],
    ),
    "one_cycle": partial(
        torch.optim.lr_scheduler.OneCycleLR, max_lr=[0.5, 0.1], total_steps=8, cycle_momentum=False
    ),
}


@named("schedule", SCHEDULERS)
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_combined_follows_a_scheduler_across_a_load(hardware, schedule):
    """Loading replaces the groups of torch's optimizers."""

    def habit(run):
        optimizer = run.combined()
        scheduler = schedule(optimizer)
        steps_of(run, optimizer, range(2), scheduler)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        steps_of(run, optimizer, range(2, 5), scheduler)
        return scheduler.get_last_lr()

    assert_like_torch(habit, hardware)


@EVERY_TABLE
def test_combined_under_a_scaler(hardware, new_scaler, table):
    def habit(run):
        return scaled_steps(run, new_scaler(), [run.combined()])

    assert_like_torch(habit, hardware, table)


def test_combined_skips_every_part_if_one_overflows(hardware, new_scaler):
    run, scaler = Ours(hardware), new_scaler()
    scaler.scale(run.loss(0)).backward()
    run.head.weight.grad[0, 0] = math.inf
    scaler.step(run.combined())
    run.assert_no_row_changed()


@EVERY_TABLE
@pytest.mark.parametrize("way", ["state_dict", "deepcopy"])
def test_combined_resumes_to_the_same_bits(hardware, table, way, tmp_path):
    def new():
        run = Ours(hardware, "Adagrad", table=table)
        run.dense = torch.optim.Adam(run.head.parameters())
        return run, run.combined()

    run, optimizer = new()
    steps_of(run, optimizer, range(2))
    for group in optimizer.param_groups:
        group["lr"] /= 2
    if way == "deepcopy":
        resumed, resumed_optimizer = copy.deepcopy((run, optimizer))
    else:
        torch.save([run.model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
        resumed, resumed_optimizer = new()
        weights, states = torch.load(tmp_path / "saved.pt", weights_only=True)
        resumed.model.load_state_dict(weights)
        resumed_optimizer.load_state_dict(states)
    steps_of(run, optimizer, range(2, 4))
    steps_of(resumed, resumed_optimizer, range(2, 4))
    assert_same_bits([resumed.rows(), resumed.head.weight], [run.rows(), run.head.weight])


def test_combined_takes_the_tables_names_out_with_them(hardware):
    run = Ours(hardware)
    both = optim.Combined(run.fused, torch.optim.SGD(run.model.named_parameters()))
    assert both.param_groups[1]["param_names"] == ["head.weight"]


@pytest.mark.parametrize("stale", ["copied", "replaced"])
def test_an_update_in_backward_refuses_a_scaler_that_is_not_its_own(hardware, new_scaler, stale):
    scaler = new_scaler()
    run = Ours(hardware, in_backward=True, scaler=scaler)
    scaler.scale(torch.ones((), device=hardware))
    if stale == "copied":
        run.fused = copy.deepcopy(run.fused)
        run.bags = run.fused.bags
    else:
        scaler = new_scaler()
    with pytest.raises(RuntimeError, match="not their scaler"):
        scaler.scale(run.loss(0)).backward()
    run.assert_no_row_changed()
    run.fused.scaler = scaler
    scaler.scale(run.loss(0)).backward()
    twin = Twin(hardware)
    twin.train([0])
    assert_close(run.rows(), twin.rows())


@pytest.mark.parametrize("mistake", ["cleared_before_its_step", "piled_up"])
def test_tables_that_no_step_reaches_are_reported(hardware, mistake):
    run = Ours(hardware)
    dense = run.optimizer_of_everything()
    with pytest.warns(RuntimeWarning, match="not being trained"):
        for seed in range(40):
            run.loss(seed).backward()
            dense.step()
            dense.zero_grad()
            if mistake == "cleared_before_its_step":
                run.model.zero_grad()
                run.fused.step()


def test_gradients_are_cleared_after_a_dense_step_that_failed(hardware):
    class Failing(torch.optim.SGD):
        def step(self):
            raise MemoryError

    def habit(run):
        run.loss(0).backward()
        with pytest.raises(MemoryError):
            run.optimizer_of_everything(Failing).step()
        run.model.zero_grad()
        run.train([1])

    assert_like_torch(habit, hardware)
