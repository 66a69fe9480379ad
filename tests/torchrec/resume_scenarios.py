"""A sharded run that resumes from a checkpoint gives the bits of one that never stopped."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.optim import CombinedOptimizer

import kernelgen.torchrec as ours
from tests.fbgemm.small_modules import RESUMED_OPTIONS
from tests.torchrec.scenarios import CPU, Model, everything_in, features, loss_of, plan_for, shard

SHARDINGS = ["row", "column", "table"]


def build(name, seed, shardings=SHARDINGS, **more):
    options = RESUMED_OPTIONS[name] | more
    kind = torchrec.DataType[options.pop("weights_precision", torchrec.DataType.FP32).name]
    torch.manual_seed(seed + dist.get_rank())
    return shard(Model("SUM", data_type=kind), shardings, options)


def batch(step):
    return features(5, torch.Generator().manual_seed(2 * step + dist.get_rank()))


def run(model, steps):
    for step in steps:
        loss_of(model(batch(step))).backward()


def counts(model):
    return {module.fused.step_count for module in ours.local_modules(model)}


def assert_go_on_alike(*models):
    held = []
    for model in models:
        run(model, range(5, 9))
        modules = ours.local_modules(model)
        held.append([(m.split_embedding_weights(), m.split_optimizer_states()) for m in modules])
    for other in held[1:]:
        torch.testing.assert_close(other, held[0], rtol=0, atol=0)


def resumes(folder):
    for name in RESUMED_OPTIONS:
        model, by_rank, in_place = (build(name, seed) for seed in (0, 10, 20))
        run(model, range(5))
        model(batch(5))  # it sweeps, and then its update never comes
        saved = copy.deepcopy(everything_in(model))
        by_rank.load_state_dict(saved["model"])
        CombinedOptimizer([by_rank.fused_optimizer]).load_state_dict(saved["optimizer"])
        checkpoint.save(everything_in(model), checkpoint_id=folder / name)
        checkpoint.load(everything_in(in_place), checkpoint_id=folder / name)
        assert_go_on_alike(model, by_rank, in_place)
    keeps_the_step_under_another_sharding(folder / "adam")
    loads_checkpoints_with_no_step(folder / "old")
    takes_a_saved_rate_at_once()
    counts_alike_after_one_shard_overflows()


def keeps_the_step_under_another_sharding(folder):
    model = build("adam", 0, ["table", "row", "column"])
    checkpoint.load(saved := everything_in(model), checkpoint_id=folder)
    model.fused_optimizer.load_state_dict(saved["optimizer"])
    assert counts(model) == {5}


def loads_checkpoints_with_no_step(folder):
    """TorchRec's own sharder saves them, as 0.2.0 and 0.3.0 did."""
    options = {"optimizer": pytest.importorskip("tests.fbgemm.peer").real.OptimType.EXACT_ADAGRAD}
    sharder = ours.EmbeddingBagCollectionSharder.__bases__[1](fused_params=options)
    plan = plan_for(Model("SUM"), SHARDINGS, sharder, 2)
    theirs = DistributedModelParallel(Model("SUM"), None, CPU, plan, [sharder])
    run(theirs, range(2))
    checkpoint.save(everything_in(theirs), checkpoint_id=folder)
    same = shard(Model("SUM"), SHARDINGS, options)
    checkpoint.load(everything_in(same), checkpoint_id=folder)
    torch.testing.assert_close(same(batch(2)), theirs(batch(2)))
    half = build("fp16", 0, **options)
    half.fused_optimizer.load_state_dict(theirs.fused_optimizer.state_dict())
    same.fused_optimizer.load_state_dict(half.fused_optimizer.state_dict())

    def without_progress(name):
        model, resumed = build(name, 0), build(name, 1)
        run(model, range(3))
        states = model.fused_optimizer.state_dict()["state"].items()
        old = {
            p: {k: v for k, v in own.items() if type(v) is not torch.Tensor} for p, own in states
        }
        resumed.fused_optimizer.load_state_dict({"state": old})
        return counts(resumed)

    with pytest.warns(UserWarning, match="no step count"):
        assert without_progress("adam") == {0}
    assert without_progress("counter") == {3}


def takes_a_saved_rate_at_once():
    model, resumed = build("adam", 0), build("adam", 1)
    for each in (model, resumed):
        each.fused_optimizer.save_param_groups(True)
    for group in model.fused_optimizer.param_groups:
        group["lr"] = 0.5
    model.fused_optimizer.step()
    resumed.load_state_dict(model.state_dict())
    resumed.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())
    assert_go_on_alike(model, resumed)


def counts_alike_after_one_shard_overflows():
    """The first columns are those of table a, which is on the first rank."""
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    model = build("adam", 0, ["table"] * 3, scaler=scaler)
    for overflowing, count in ((slice(0, 1), 1), (slice(None), 1), (slice(0, 0), 2)):
        output = model(batch(0))
        factors = torch.ones(output.shape[1])
        factors[overflowing] = math.inf
        scaler.scale((output * factors).sum()).backward()
        scaler.update()
        assert counts(model) == {count}
