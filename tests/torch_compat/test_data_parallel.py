"""The private names of DDP and FSDP. tests/data_parallel trains through them."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from kernelgen.torch_compat import data_parallel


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
