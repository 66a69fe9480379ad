"""torch's `get_state_dict` and `set_state_dict`, given a model inside its wrapper."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from kernelgen import EmbeddingBags, Table, VirtualTable, optim
from kernelgen.quantized import quantize
from tests.fbgemm.small_modules import RESUMED_OPTIONS, split


def virtual(device):
    tables = [Table(9, 4), VirtualTable(12, admit_after=2)]
    bags = EmbeddingBags(tables, device=device)
    return bags, optim.RowwiseAdagrad(bags, lr=0.1)


def adapter(device):
    options = RESUMED_OPTIONS["counter"] | RESUMED_OPTIONS["fp16"]
    return split(device, ("DEVICE", "MANAGED_CACHING"), **options), None


def adapter_with_a_spec(device):
    return split(device, optimizer=optim.CounterRowwiseAdagrad), None


class Model(nn.Module):
    def __init__(self, make, device):
        super().__init__()
        (self.tables, fused), self.head = make(device), nn.Linear(16, 1, device=device)
        dense = torch.optim.SGD(self.head.parameters(), lr=0.1, momentum=0.5)
        self.optimizers = [dense] if fused is None else [dense, fused]

    def forward(self, ids):
        return self.head(self.tables(ids, torch.arange(3, device=ids.device))).sin().sum()


def losses(wrapped, model):
    found = []
    for ids in ([1, 2], [3, 2], [1, 5]):
        (loss := wrapped(torch.tensor(ids, device=model.head.weight.device))).backward()
        for optimizer in model.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        found.append(loss.item())
    return found


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("make", [virtual, adapter, adapter_with_a_spec])
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda model: model, {}),
        (DistributedDataParallel, {}),
        (DistributedDataParallel, {"full_state_dict": True, "broadcast_from_rank0": True}),
        (lambda model: torch.compile(model, backend="eager"), {}),
    ],
    ids=["plain", "ddp", "broadcast", "compiled"],
)
def test_a_wrapped_model_resumes(hardware, make, wrap, options):
    if options and make is virtual and hardware.type != "cpu":
        pytest.skip("torch broadcasts only states of one device, and the rows' are on the host")
    stopped, resumed = (Model(make, hardware) for _ in range(2))
    first, second, options = wrap(stopped), wrap(resumed), StateDictOptions(**options)
    losses(first, stopped)
    model, states = copy.deepcopy(get_state_dict(first, stopped.optimizers, options=options))
    saved = {"model_state_dict": model, "optim_state_dict": states}
    set_state_dict(second, resumed.optimizers, **saved, options=options)
    assert losses(second, resumed) == losses(first, stopped)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("make", [virtual, adapter])
def test_a_partial_load_leaves_the_tables(hardware, make):
    model, ids = Model(make, hardware), torch.tensor([1, 2], device=hardware)
    losses(wrapped := DistributedDataParallel(model), model)
    before = model.eval()(ids)
    saved = {"head.weight": -model.head.weight.detach(), "head.bias": -model.head.bias.detach()}
    options = StateDictOptions(full_state_dict=True, strict=False)
    set_model_state_dict(wrapped, saved, options=options)
    assert model(ids) == -before != 0


def test_a_serving_module_loads_through_a_wrapper():
    def served():
        bags = EmbeddingBags([Table(9, 4), VirtualTable(4)])
        return torch.compile(nn.Sequential(quantize(bags)), backend="eager")

    saved, loaded, ids = served(), served(), (torch.tensor([1, 2]), torch.arange(3))
    set_model_state_dict(loaded, get_model_state_dict(saved))
    ours, theirs = (each.get_submodule("0")(*ids) for each in (loaded, saved))
    assert ours.any() and torch.equal(ours, theirs)
