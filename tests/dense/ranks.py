"""What each of several ranks runs. All see the same batch, so one process is their oracle."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from kernelgen import optim, replicate_tables, rowwise
from tests.dense import rig
from tests.dense.test_protocol import Model, train
from tests.own_package.operators import flawed_sum


class Layers(nn.Sequential):
    """Its rows divide unevenly, and one rank has none of the last layer's."""

    def __init__(self, device="cpu", dtype=torch.float32):
        super().__init__(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1))
        self.to(device, dtype).batch = torch.linspace(-1, 1, 24).view(4, 6).to(device, dtype)

    def forward(self, _=None):
        return super().forward(self.batch).sin().sum()


def shard(model, **options):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, **options)


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def shards_train_like_whole_tensors(device="cpu"):
    for name in ("Adam", "LAMB", "RowwiseAdagrad"):
        twin = copy.deepcopy(model := Layers(device))
        for each in (shard(model), twin):
            train(each, getattr(optim, name)(each.parameters(), lr=0.1), steps=3)
        rig.assert_close(whole(model), whole(twin))


def shards_and_tables_share_an_optimizer():
    twin = copy.deepcopy(model := Model("cpu"))
    for each in (shard(model, ignored_params=replicate_tables(model)), twin):
        train(each, optim.Adam(each.parameters(), lr=0.1), steps=3)
    rig.assert_close(whole(model), whole(twin))


def a_sharded_checkpoint_resumes_with_the_same_bits(folder):
    models = [shard(Layers(dtype=torch.bfloat16)) for _ in range(2)]
    first, second = ((m, optim.Adam(m.parameters(), seed=at)) for at, m in enumerate(models))
    train(*first, steps=2)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    dcp.load(saved := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    for run in (first, second):
        train(*run, steps=2)
    rig.assert_equal(*map(whole, models))
    assert second[1].step_count == 4


def zero_resumes_with_the_same_bits():
    twin = copy.deepcopy(model := Layers())
    train(twin, optim.Adam(twin.parameters()), steps=4)
    first, second = (ZeroRedundancyOptimizer(model.parameters(), optim.Adam) for _ in range(2))
    train(model, first, steps=2)
    for rank in range(dist.get_world_size()):
        first.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(first.state_dict())
    second.load_state_dict(saved)
    train(model, second, steps=2)
    rig.assert_equal(whole(model), whole(twin))


def replicas_round_alike():
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(Layers(dtype=torch.bfloat16))
    train(model, optim.Adam(model.parameters(), lr=1e-3), steps=3)
    dist.all_gather_object(found := [None] * dist.get_world_size(), list(model.parameters()))
    rig.assert_equal(*found)


def a_rule_of_rows_refuses_split_rows():
    model = shard(nn.Linear(4, 4, bias=False), shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(ValueError, match="only along its first axis"):
        optim.RowwiseAdagrad(model.parameters())


def operators_refuse_a_sharded_parameter():
    weight, x = shard(nn.LayerNorm(8)).weight, torch.ones(2, 8)
    for is_training in (False, True):
        with torch.set_grad_enabled(is_training):
            with pytest.raises(TypeError, match="weight is a DTensor with no memory"):
                rowwise.layer_norm(x, weight, x[0])
            rowwise.layer_norm(x, x[0], x[0])  # so that the next call takes the short way
    with pytest.raises(TypeError, match="x is a DTensor with no memory"):
        flawed_sum(shard(nn.Linear(8, 2)).weight, 0)


def everything(folder):
    shards_train_like_whole_tensors()
    shards_and_tables_share_an_optimizer()
    a_sharded_checkpoint_resumes_with_the_same_bits(folder)
    a_rule_of_rows_refuses_split_rows()
    zero_resumes_with_the_same_bits()
    operators_refuse_a_sharded_parameter()
    replicas_round_alike()
