"""Tables that FBGEMM cannot have, and the collections that wrap another."""

import copy

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.distributed.utils import EmbeddingQuantizationUtils
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import kernelgen.torchrec as ours
from tests.torchrec import scenarios
from tests.torchrec.scenarios import ADAGRAD, CPU, EPS, KEYS, RATE, Model, features, loss_of, shard


def serves_every_collection():
    takes_any_width()
    divides_only_row_wise_means()
    weighs_positions_as_torchrec_does()
    manages_collisions()
    plans_by_itself()
    refuses_a_conversion_in_place()


def takes_any_width():
    for pooling, width, shardings in [
        ("SUM", 1, ["row", "table", "row"]),
        ("MEAN", 1, ["table", "row", "table"]),
        ("NONE", 1, ["row", "table", "row"]),
        ("SUM", 7, ["table", "row", "row"]),
    ]:
        torch.manual_seed(0)  # the ranks have drawn for different shards
        reference = Model(pooling, embedding_dim=width)
        sharded = shard(reference, shardings)
        sharded.load_state_dict(reference.state_dict())
        optimizer = torch.optim.Adagrad(reference.parameters(), RATE, eps=EPS)
        scenarios.train(sharded, reference, optimizer, range(2))
        scenarios.assert_same_weights(sharded, reference)
    adam = shard(Model("SUM", embedding_dim=1), ["row"] * 3, {"optimizer": "ADAM"})
    state = adam.fused_optimizer.state_dict()["state"]["tables.embedding_bags.c.weight"]
    assert state["c.exp_avg_sq"].size() == (1, 1)


def divides_only_row_wise_means():
    """Tables a and c share a feature."""
    batch = features(5, torch.Generator().manual_seed(dist.get_rank()))
    for poolings, shardings in [
        (["MEAN", "SUM", "MEAN"], ["row", "table", "data"]),
        (["SUM", "MEAN", "MEAN"], ["row", "column", "row"]),
    ]:
        torch.manual_seed(0)
        configs = [
            torchrec.EmbeddingBagConfig(
                11, 12, name, feature_names=keys, pooling=torchrec.PoolingType[pooling]
            )
            for name, keys, pooling in zip(
                "abc", (["a"], ["b1", "b2"], ["a", "c"]), poolings, strict=True
            )
        ]
        reference = nn.ModuleDict({"tables": torchrec.EmbeddingBagCollection(configs)})
        sharded = shard(reference, shardings)
        sharded.load_state_dict(reference.state_dict())
        outputs = (each.tables(batch).to_dict() for each in (sharded.module, reference))
        torch.testing.assert_close(*outputs)


def sharded_by(sharders, module, how, tables):
    sharder = next(each for each in sharders if each.module_type is type(module))
    chosen = dict.fromkeys(tables, how)
    plan = sharding_plan.construct_module_sharding_plan(module, chosen, sharder, 2, 2, "cpu")
    model = nn.Sequential(copy.deepcopy(module))
    return DistributedModelParallel(model, None, CPU, ShardingPlan({"0": plan}), sharders)


def weighs_positions_as_torchrec_does():
    torch.manual_seed(0)
    positions = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 3))
    module = FeatureProcessedEmbeddingBagCollection(Model("SUM", weighted=True).tables, positions)
    whole, results = sharding_plan.table_wise(0, compute_kernel="fused"), []
    for sharders in (sharding_plan.get_default_sharders(), ours.get_default_sharders()):
        sharded = sharded_by(sharders, module, whole, scenarios.ROWS)
        sharded.load_state_dict(nn.Sequential(module).state_dict())
        for step in range(3):
            batch = features(5, torch.Generator().manual_seed(2 * step + dist.get_rank()))
            loss_of(output := sharded(batch).values()).backward()
        gradients = [p.grad for name, p in sharded.named_parameters() if "position" in name]
        results.append([output, gradients])
    assert len(ours.local_modules(sharded)) == (dist.get_rank() == 0)
    assert len(gradients) == len(KEYS)
    assert dist.get_rank() or all(each.any() for each in gradients)
    torch.testing.assert_close(*results)


def managed(pooling):
    """Its first table has two features, so the second's number is not that of its feature."""
    tables = Model(
        pooling, {"b": 8, "a": 8}, init_fn=lambda rows: nn.init.constant_(rows, 7)
    ).tables
    configs = tables.embedding_configs() if pooling == "NONE" else tables.embedding_bag_configs()
    policy = mc_modules.LRU_EvictionPolicy()
    slots = {
        name: mc_modules.MCHManagedCollisionModule(8, CPU, policy, 1, buckets=2) for name in "ba"
    }
    name = f"ManagedCollisionEmbedding{'' if pooling == 'NONE' else 'Bag'}Collection"
    collisions = mc_modules.ManagedCollisionCollection(slots, configs)
    return getattr(mc_embedding_modules, name)(tables, collisions)


def manages_collisions():
    """Ids of `a` keep changing, which evicts its rows. The one id of `b` trains undisturbed."""
    for pooling in ("SUM", "NONE"):
        rows = sharding_plan.row_wise(compute_kernel="fused")
        sharded = sharded_by(ours.get_default_sharders(ADAGRAD), managed(pooling), rows, "ba")
        expected = 7.0
        for step in range(1, 7):
            ids = torch.tensor([5, 5, *range(100 * step, 100 * step + 6)])
            lengths = torch.tensor([1, 1, 6])
            batch = torchrec.KeyedJaggedTensor(["b1", "b2", "a"], ids, lengths=lengths)
            result = sharded(batch)[0].wait()
            parts = [result[key] for key in ("b1", "b2", "a")]
            parts = [each.values() if pooling == "NONE" else each for each in parts]
            torch.testing.assert_close(parts[0], torch.full_like(parts[0], expected))
            sum(each.sum() for each in parts).backward()
            expected -= RATE * 4 / (4 * step**0.5 + EPS)
        (module,) = ours.local_modules(sharded)
        assert module.fused.rule.name == "Adagrad"


def plans_by_itself():
    model = nn.Sequential(Model("SUM", embedding_dim=1, num_embeddings=10**5), managed("NONE"))
    sharded = DistributedModelParallel(model, None, CPU, sharders=ours.get_default_sharders())
    assert sharded.module[0](features(5, torch.Generator().manual_seed(0))).shape == (5, 4)
    assert all(map(ours.local_modules, sharded.module))


def refuses_a_conversion_in_place():
    sharded = shard(Model("SUM"), ["row"] * 3)
    batch = features(5, torch.Generator().manual_seed(0))
    before = sharded(batch)
    with pytest.raises(NotImplementedError, match="tables have the new data_type"):
        EmbeddingQuantizationUtils().quantize_embedding_modules(sharded, torchrec.DataType.FP16)
    assert torch.equal(sharded(batch), before)
    half = shard(Model("SUM", data_type=torchrec.DataType.FP16), ["row"] * 3)
    half.load_state_dict(sharded.state_dict())
    torch.testing.assert_close(half(batch), before, atol=2e-3, rtol=0)
