"""The private names of DDP and FSDP. tests/data_parallel trains through them."""

import copy
import runpy
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.embedding.data_parallel import _meet_unknown, _watch
from kernelgen.torch_compat import data_parallel

METHODS = [*data_parallel._METHODS]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_parameter_can_be_left_out_of_the_reducer(one_rank):
    model = nn.Module()
    model.ignored, model.unused, model.used = (nn.Parameter(torch.ones(1)) for _ in range(3))
    model.forward = lambda: model.used.sum()
    model._ddp_params_and_buffers_to_ignore = ["ignored", ".ignored"]
    wrapped = DistributedDataParallel(model)
    wrapper = data_parallel.Wrapper(wrapped, *wrapped._build_params_for_reducer(), {})
    assert list(map(id, wrapper.parameters)) == [id(model.unused), id(model.used)]
    wrapper.leave_out([model.unused])
    for _ in range(2):  # a reducer that was waiting for a gradient would raise
        wrapped().backward()
    assert model.used.grad == 2
    assert wrapper.synchronizes and wrapper.unusual_option is None
    with wrapped.no_sync():
        assert not wrapper.synchronizes


def test_a_wrapper_takes_fp8_parameters_over_gloo(one_rank):
    model = nn.Linear(1, 1).to(torch.float8_e4m3fn)
    model.bias.data.fill_(3)
    assert DistributedDataParallel(model).module.bias.float() == 3


def restore_torchs_methods(monkeypatch):
    for name in METHODS:
        method = getattr(DistributedDataParallel, name)
        monkeypatch.setattr(DistributedDataParallel, name, method.__wrapped__)


def assert_only_fused_tables_are_refused(changed, wrappers):
    ids = torch.tensor([[1]])
    for wrap in wrappers:
        wrap(nn.Linear(1, 1))(torch.ones(1)).backward()
        wrapped = wrap(EmbeddingBags([Table(2, 1)]))
        bags = getattr(wrapped, "module", wrapped)
        wrapped(ids).backward()
        assert next(bags.parameters()).grad[1] == 1
        optim.SGD(bags)
        with torch.no_grad():
            wrapped(ids)
        with pytest.raises(RuntimeError, match=f"whose {changed} has changed"):
            wrapped(ids)
    bags = EmbeddingBags([Table(2, 1, "own")])
    model = nn.Sequential(bags, nn.Linear(1, 1))
    model._ddp_params_and_buffers_to_ignore = ["0.weight.own"]
    wrapped, optimizer = DistributedDataParallel(model), optim.SGD(bags)
    wrapped(ids).backward()
    optimizer.step()
    assert optimizer.step_count == 1


def test_a_wrapper_without_tables_has_only_torchs_state(one_rank, monkeypatch):
    found = copy.deepcopy(DistributedDataParallel(nn.Linear(1, 1)))
    parameters, are_sparse = found._build_params_for_reducer()
    found._ddp_init_helper(parameters, are_sparse, param_to_name_mapping={}, static_graph=False)
    restore_torchs_methods(monkeypatch)
    expected = copy.deepcopy(DistributedDataParallel(nn.Linear(1, 1)))
    assert vars(found).keys() == vars(expected).keys()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_changed_method_stops_only_fused_tables(one_rank, monkeypatch, name, is_dropped):
    ddp = DistributedDataParallel
    restore_torchs_methods(monkeypatch)
    monkeypatch.setattr(ddp, "__setstate__", ddp.__setstate__)
    monkeypatch.setattr(nn.modules.module, "_global_module_registration_hooks", OrderedDict())
    before = [getattr(ddp, each) for each in METHODS]
    with monkeypatch.context() as later:
        later.delattr(ddp, name) if is_dropped else later.setattr(ddp, name, lambda self, new: None)
        runpy.run_path(data_parallel.__file__)["watch_wrappers"](_watch, _meet_unknown)
    assert [getattr(ddp, each) for each in METHODS] == before
    copied = lambda model: copy.deepcopy(ddp(model))  # noqa: E731
    assert_only_fused_tables_are_refused(name, [ddp, copied, replicate])


def test_a_dropped_attribute_stops_only_fused_tables(one_rank, monkeypatch):
    monkeypatch.setattr(data_parallel, "_ATTRIBUTES", ["_dropped"])
    assert_only_fused_tables_are_refused("_dropped", [DistributedDataParallel, replicate])


def test_a_module_that_fsdp_shards_is_marked(one_rank):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)), ignored_params={*model[0].parameters()})
    assert list(map(data_parallel.is_sharded, model)) == [False, True]


def test_the_tensors_of_an_output_are_found():
    @dataclass
    class Output:
        loss: torch.Tensor

    first, second = torch.ones(1), torch.ones(1)
    found = data_parallel.tensors_in(({"scores": [first]}, None, Output(second)))
    assert list(map(id, found)) == [id(first), id(second)]
