"""An adapter under the habits of the code around it: optimizers, scalers, wrappers and loads."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from kernelgen import fbgemm
from kernelgen.fbgemm import OptimType
from tests.fbgemm.small_modules import SHAPES, assert_same, split, train
from tests.quantized.oracle import sample
from tests.torchrec.ranks import run


class Model(nn.Module):
    def __init__(self, library=fbgemm):
        super().__init__()
        table = (4, 4, library.EmbeddingLocation.HOST, library.ComputeDevice.CPU)
        self.head = nn.Linear(4, 1, bias=False)
        self.tables = library.SplitTableBatchedEmbeddingBagsCodegen([table], learning_rate=0.5)
        self.head.weight.detach().fill_(2)
        self.rows.fill_(1)

    @property
    def rows(self):
        return self.tables.split_embedding_weights()[0]

    def forward(self):
        return self.head(self.tables(torch.tensor([1, 2]), torch.arange(3))).sum()


def step_everything(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()


def clip(model):
    model().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def differentiate_the_head(model):
    return torch.autograd.grad(model(), model.head.weight)


def differentiate_everything(model):
    head, *others = torch.autograd.grad(model(), list(model.parameters()), allow_unused=True)
    assert all(each is None for each in others)
    return head


def name_every_input(model):
    model().backward(inputs=list(model.parameters()))


def penalise_everything(model):
    (model() + sum(each.square().sum() for each in model.parameters())).backward()


def look_up_twice(model):
    (model() + model()).backward()


@pytest.mark.parametrize(
    "habit",
    [
        *(step_everything, clip, differentiate_the_head, differentiate_everything),
        *(name_every_input, penalise_everything, look_up_twice),
    ],
)
def test_a_habit_does_what_it_does_with_fbgemm(habit):
    theirs = Model(pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training"))
    expected = habit(theirs), theirs.rows, theirs.head.weight
    for ours in Model(), copy.deepcopy(Model()):
        torch.testing.assert_close((habit(ours), ours.rows, ours.head.weight), expected)


def under_ddp():
    wrap, rank = nn.parallel.DistributedDataParallel, torch.distributed.get_rank()
    shared, frozen, ignored = Model(), Model(), Model()
    frozen.tables.requires_grad_(False)
    names = [f"tables.{name}" for name, _ in ignored.tables.named_parameters()]
    wrap._set_params_and_buffers_to_ignore_for_model(ignored, names)
    for wrapped in map(wrap, (shared, frozen, ignored)):
        for _ in range(2):
            (wrapped() * (rank + 1)).backward()
    assert shared.rows[:, 0].tolist() == [1, -2, -2, 1]
    assert frozen.rows[:, 0].tolist() == [1] * 4
    assert ignored.rows[:, 0].tolist() == [1, -1 - 2 * rank, -1 - 2 * rank, 1]


def test_ddp_averages_the_update_unless_it_leaves_the_tables_alone(tmp_path):
    run(under_ddp, 2, tmp_path)


def test_a_scaler_set_later_leaves_clipping_as_it_was(hardware):
    plain, scaled = (split(hardware, gradient_clipping=True, max_gradient=0.5) for _ in range(2))
    plain.scaler = torch.amp.GradScaler(hardware.type, enabled=False)
    scaled.scaler = torch.amp.GradScaler(hardware.type, init_scale=256)
    indices, offsets = sample([9, 30], 4, hardware)
    gradients = []
    for module in plain, scaled:
        weights = torch.ones(len(indices), device=hardware, requires_grad=True)
        module.scaler.scale(module(indices, offsets, weights).square().sum()).backward()
        gradients.append(weights.grad / module.scaler.get_scale())
    torch.testing.assert_close(*gradients)
    scaled.scaler.scale(math.inf * scaled(indices, offsets, weights).sum()).backward()
    scaled.scaler.update()
    assert scaled.scaler.get_scale() == 128
    assert_same(plain, scaled)
    scaled.scaler = None


def test_sample_weights_get_a_gradient_after_a_later_update():
    module = copy.deepcopy(split(learning_rate=1))
    inputs, weights = (torch.tensor([3]), torch.tensor([0, 1, 1])), torch.ones(1).requires_grad_()
    earlier = module(*inputs, weights)
    module(*inputs).sum().backward()
    expected = module.split_embedding_weights()[0][3].sum()
    earlier.sum().backward()
    torch.testing.assert_close(weights.grad[0], expected)


@pytest.mark.parametrize("labels", [["training", "forward"], ["eval", "eval_table"]])
def test_any_label_is_accepted(labels):
    labelled, plain = split(table_names=labels), split()
    train([labelled.eval().train(), plain])
    assert_same(labelled, plain)
    assert labelled.table_names == labels


@pytest.mark.parametrize(
    "change",
    [
        {"iter": torch.zeros(2)},
        {"momentum2_dev": torch.zeros(3)},
        {"momentum2_offsets": torch.tensor([0, 10**6])},
        {"momentum2_placements": [0, 0]},
        {"surplus": torch.zeros(1)},
        {"lxu_cache_weights": torch.ones(1, 2), "lxu_cache_state": torch.tensor([[0]])}
        | {"cache_hash_size_cumsum": torch.tensor([-1, 0, 30])},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_refused_checkpoint_changes_nothing(change):
    module, twin, trained = (split(optimizer=OptimType.ADAM) for _ in range(3))
    train([trained])
    with pytest.raises((RuntimeError, IndexError)):
        module.load_state_dict(trained.state_dict() | change)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("optimizer", [OptimType.ADAM, OptimType.NONE])
def test_keys_of_the_inner_module_are_unexpected(optimizer):
    module = split(shapes=[(9, 4), (30, 4)], optimizer=optimizer)
    model, before = nn.Sequential(module), copy.deepcopy(module.state_dict())
    inner = {key: 0 * each for key, each in module.bags.state_dict(prefix="0.bags.").items()}
    assert model.load_state_dict(model.state_dict() | inner, strict=False) == ([], list(inner))
    torch.testing.assert_close(module.state_dict(), before)


def dense():
    return fbgemm.DenseTableBatchedEmbeddingBagsCodegen(SHAPES, use_cpu=True)


class Doubled(nn.Module):
    def forward(self, weights):
        return 2 * weights


def test_dense_tables_may_be_parametrized():
    module, inputs = dense(), sample([9, 30], 4, "cpu")
    expected, weights = module(*inputs), module.weights
    (gradient,) = torch.autograd.grad(expected.sum(), weights)
    parametrize.register_parametrization(module, "weights", Doubled())
    (output := module(*inputs)).sum().backward()
    torch.testing.assert_close((output, weights.grad), (2 * expected, 2 * gradient))
    parametrize.remove_parametrizations(module, "weights", leave_parametrized=False)
    torch.testing.assert_close(module(*inputs), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_dense_tables_take_the_weights_of_a_functional_call(compiled):
    module, inputs = dense(), sample([9, 30], 4, "cpu")
    expected = module(*inputs)

    def call(weights):
        return torch.func.functional_call(module, {"weights": weights}, inputs)

    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    torch.testing.assert_close(call(2 * module.weights.detach()), 2 * expected)
    torch.testing.assert_close(module(*inputs), expected)


@pytest.mark.parametrize("new", [dense, split])
def test_a_dropped_adapter_needs_no_collection(new):
    gc.disable()
    try:
        module = new()
        module(*sample([9, 30], 4, "cpu")).sum().backward()
        parameter = weakref.ref(next(module.parameters()))
        del module
        assert parameter() is None
    finally:
        gc.enable()
