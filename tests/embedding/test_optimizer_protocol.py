"""A fused optimizer among torch's own tools: schedulers, scalers, wrappers and graphs."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kernelgen import EmbeddingBags, Table, optim
from tests.embedding import oracle


class Model(nn.Module):
    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        tables = [Table(6, 8, "user", dtype), Table(5, 4, "item", dtype)]
        self.bags = EmbeddingBags(tables, device=device)
        self.head = nn.Linear(12, 1, device=device)

    def forward(self, *batch):
        return self.head(self.bags(*batch)).square().mean()


@pytest.fixture
def model(hardware):
    return Model(hardware)


@pytest.fixture
def batch(model):
    return oracle.random_batch(model.bags, 6, 4)


def snapshot(model):
    return [table.clone() for table in model.bags.weights]


def changed(model, before):
    return [not torch.equal(*pair) for pair in zip(model.bags.weights, before, strict=True)]


def train(model, optimizer, batch):
    model(*batch).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_scheduler_and_per_table_rates_match_torch(model, batch, as_tensor):
    twin = copy.deepcopy(model)
    rate = torch.tensor(0.1) if as_tensor else 0.1
    user, item = twin.bags.parameters()
    pairs = [
        (model, optim.SGD(model.bags, lr=rate, per_table={"item": {"lr": 0.4}})),
        (twin, torch.optim.SGD([{"params": [user]}, {"params": [item], "lr": 0.4}], lr=0.1)),
    ]
    for each, optimizer in pairs:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            train(each, optimizer, batch)
            scheduler.step()
    assert [group["tables"] for group in pairs[0][1].param_groups] == [["user"], ["item"]]
    torch.testing.assert_close(model.bags.weights, twin.bags.weights)


def test_tables_freeze_and_thaw_before_and_after_attaching(model, batch):
    model.bags.weight.user.requires_grad_(False)
    optimizer = optim.Adam(model.bags)

    def trained():
        before = snapshot(model)
        train(model, optimizer, batch)
        return changed(model, before)

    assert trained() == [False, True]
    model.bags.weight.user.requires_grad = True
    model.bags.weight.item.requires_grad = False
    assert trained() == [True, False]
    model.bags.requires_grad_(False)
    assert trained() == [False, False]
    assert not model.bags(*batch).requires_grad
    model.requires_grad_(True)
    assert trained() == [True, True]


def test_a_dense_optimizer_over_all_parameters_leaves_the_tables_alone(model, batch):
    dense = torch.optim.AdamW(model.parameters(), lr=0.1)
    fused, before = optim.SGD(model.bags), snapshot(model)
    model(*batch).backward()
    dense.step()
    dense.zero_grad()
    assert changed(model, before) == [False, False]
    fused.step()
    assert changed(model, before) == [True, True]


def test_zero_grad_on_a_parent_discards_the_batch(model, batch):
    optimizer, before = optim.SGD(model.bags), snapshot(model)
    model(*batch).backward()
    model.zero_grad()
    optimizer.step()
    assert changed(model, before) == [False, False]


def test_a_second_optimizer_replaces_the_first(model, batch):
    first, before = optim.SGD(model.bags), snapshot(model)
    second = optim.Adam(model.bags, lr=0)
    train(model, second, batch)
    assert (second.step_count, changed(model, before)) == (1, [False, False])
    with pytest.raises(RuntimeError, match="another optimizer has been attached"):
        first.step()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_forward_alone_is_not_a_step(model, batch, context):
    optimizer, expected = optim.Adam(model.bags), model(*batch)
    with context():
        assert model.eval()(*batch) == expected
    optimizer.step()
    assert optimizer.step_count == 0
    train(model, optimizer, batch)
    assert optimizer.step_count == 1


@pytest.mark.parametrize("clipping", [{}, {"max_gradient": 0.05}], ids=str)
def test_grad_scaler_unscales_and_skips_an_overflow(device, clipping):
    model = Model(device)
    twin, batch = copy.deepcopy(model), oracle.random_batch(model.bags, 6, 4)
    options = {"lr": 0.1, "per_table": {"item": {"lr": 0.2}}, **clipping}
    train(twin, optim.SGD(twin.bags, **options), batch)
    optimizer, scaler = optim.SGD(model.bags, **options), torch.GradScaler(device.type, 65536)
    for poison in (1.0, torch.nan, torch.inf):
        optimizer.zero_grad()
        scaler.scale(model(*batch) * poison).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(model.bags.weights, twin.bags.weights)
    assert (optimizer.step_count, scaler.get_scale()) == (1, 16384)


@pytest.mark.parametrize(("options", "limit"), [({"max_batches": 3}, 3), ({}, 1024)])
def test_batches_that_are_never_stepped_end_in_an_error(options, limit):
    bags = EmbeddingBags([Table(1, 1)])
    bags.weights[0].zero_()
    optimizer, batch = optim.SGD(bags, lr=1, **options), (torch.tensor([0]), torch.tensor([0, 1]))
    for _ in range(limit):
        bags(*batch).backward()
    with pytest.raises(RuntimeError, match=f"holds {limit} batches .* never stepped"):
        bags(*batch).backward()
    optimizer.step()
    assert bags.weights[0].item() == -limit


def test_unstepped_batches_cannot_fill_the_memory(model, batch, monkeypatch):
    monkeypatch.setattr("kernelgen.embedding.recorder.total_memory", lambda device: 8000)
    optim.SGD(model.bags)
    with pytest.raises(RuntimeError, match=r"holds \d batches"):
        for _ in range(10):
            model(*batch).backward()


def test_closure_hooks_and_activation_checkpointing(model, batch):
    twin, calls = copy.deepcopy(model), []
    train(twin, optim.Adagrad(twin.bags), batch)
    optimizer = optim.Adagrad(model.bags)
    optimizer.register_step_post_hook(lambda *_: calls.append(optimizer.step_count))
    optimizer.step(lambda: checkpoint(model, *batch, use_reentrant=False).backward())
    assert (calls, changed(model, twin.bags.weights)) == ([1], [False, False])


def test_memory_is_released_with_its_last_user(hardware, batch):
    optim.Adam(Model(hardware).bags)  # torch's first optimizer leaves its frames in a cycle
    model = Model(hardware)
    optimizer = optim.Adam(model.bags)
    train(model, optimizer, batch)
    held = [model.bags.weights[0], optimizer.table_state(0)["momentum1"]]
    held = [weakref.ref(each.untyped_storage()) for each in held]
    assert all(each() is not None for each in held)
    del model, optimizer
    assert all(each() is None for each in held)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"in_backward": True}),
        ("EMARowwiseAdagrad", {"step_ema": 3}),
        ("GlobalDecayRowwiseAdagrad", {"weight_decay": 0.5}),
    ],
)
def test_a_replayed_step_gives_the_bits_of_an_eager_one(hardware, name, options):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    offsets = torch.arange(0, 13, 2, device=hardware)
    feed = torch.randint(5, (8, 12), device=hardware)

    def run(replayed):
        torch.manual_seed(1)
        model, ids = Model(hardware, torch.float16), feed[0].clone()
        optimizer = getattr(optim, name)(model.bags, lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def step():
            model.bags(ids, offsets, batch_sizes=[[1, 3], [2, 0]]).sin().sum().backward()
            optimizer.step()

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        if replayed:
            with torch.cuda.graph(graph, stream=stream):
                step()
        for fresh in feed[1:]:
            ids.copy_(fresh)
            graph.replay() if replayed else step()
            scheduler.step()
        assert optimizer.step_count == len(feed)
        return [*model.bags.weights, *optimizer.table_state(0).values()]

    assert all(map(torch.equal, run(True), run(False)))


def test_attaching_adds_no_parameter(model):
    names = [name for name, _ in model.named_parameters()]
    optim.SGD(model.bags)
    assert [name for name, _ in model.named_parameters()] == names
    torch.optim.swa_utils.AveragedModel(model).update_parameters(model)


@pytest.mark.parametrize("replace", [False, True])
def test_every_way_of_changing_a_group_is_seen(model, batch, replace):
    optimizer, before = optim.SGD(model.bags, lr=0.5), snapshot(model)
    group = optimizer.param_groups[0]
    if replace:
        optimizer.param_groups[0] = {**group, "lr": 0}
    else:
        group |= {"lr": 0}
    model(*batch).backward()
    optimizer.step()
    assert all(map(torch.equal, snapshot(model), before))


def test_threads_apply_each_batch_once():
    bags = EmbeddingBags([Table(1, 4)])
    bags.weights[0].zero_()
    optimizer = optim.SGD(bags, lr=1, in_backward=True)
    with ThreadPoolExecutor(2) as threads:
        batch = torch.tensor([0]), torch.tensor([0, 1])
        list(threads.map(lambda _: bags(*batch).sum().backward(), range(1000)))
    assert optimizer.step_count == 1000
    assert bags.weights[0].unique().tolist() == [-1000]


def test_tables_cannot_share_a_parameter():
    bags = EmbeddingBags([Table(2, 4, "a"), Table(2, 4, "b")])
    bags.weight.b = bags.weight.a
    with pytest.raises(ValueError, match="feature_tables"):
        bags(torch.tensor([0, 1]), torch.tensor([0, 1, 2]))


@torch.inference_mode()
def test_a_model_can_be_built_with_its_optimizer_for_inference():
    bags = EmbeddingBags([Table(2, 4)])
    optim.SGD(bags)
    assert torch.equal(bags(torch.tensor([1]), torch.tensor([0, 1])), bags.weights[0][1:])
