"""The quantized sharders, beside TorchRec's own with the real FBGEMM, in one process."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

pytest.importorskip("torchrec")
import torchrec
from torchrec import quant
from torchrec.distributed import DistributedModelParallel, ShardingEnv, infer_utils, sharding_plan
from torchrec.distributed import fused_params as keys
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_state import sharded_tbes_weights_spec
from torchrec.distributed.types import ShardingPlan
from torchrec.fx import Tracer
from torchrec.inference import modules as inference
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import ManagedCollisionCollection

import kernelgen.torchrec as ours
from tests.torchrec.scenarios import CPU, KEYS, Model

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

ROWS, DIM = {"a": 12, "b": 8, "c": 4}, 32
TYPES = {"a": torch.qint8, "b": torch.quint4x2, "c": torch.qint8}
PLACES = {
    "table": lambda at: sharding_plan.table_wise(at % 2, device="cpu", compute_kernel="quant"),
    "row": lambda at: sharding_plan.row_wise(compute_kernel="quant"),
    "column": lambda at: sharding_plan.column_wise([1, 0], compute_kernel="quant"),
}


@pytest.fixture(autouse=True)
def shards_on_cpus(monkeypatch):
    """To copy a module, TorchRec wants a class that only torch's builds for GPUs have."""
    if not torch.distributed.is_nccl_available():
        absent = type("ProcessGroupNCCL", (), {})
        monkeypatch.setattr(torch._C._distributed_c10d, absent.__name__, absent, raising=False)
    set_propogate_device(True)
    yield
    set_propogate_device(False)


def quantized(pooling, weighted=False, split=True, **options):
    model = Model(pooling, ROWS, weighted, embedding_dim=DIM)
    if split:
        kinds = [type(model.tables)]
        quant.embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias_for_types(
            model, kinds
        )
    return inference.quantize_inference_model(model, per_table_weight_dtype=TYPES, **options)


def batch(weighted=False):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, (len(KEYS) * 6,), generator=generator, dtype=torch.int32)
    ids = torch.randint(min(ROWS.values()), (int(lengths.sum()),), generator=generator)
    ids[: int(lengths[:6].sum())] *= 3
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths)


def their_twin(sharder):
    kind = next(k for k in type(sharder).__mro__ if k.__module__.startswith("torchrec."))
    twin = kind.__new__(kind)
    vars(twin).update(vars(sharder))
    return twin


def rows_of(model):
    """The other keys describe FBGEMM's modules, which differ with the sharding."""
    return {key: each for key, each in model.state_dict().items() if ".tbes." not in key}


def sharded_both_ways(model, sharding, sharders, path="tables"):
    """Ours, and then TorchRec's, each with the model's rows."""
    collection, results = model.get_submodule(path), []
    sharder = next(each for each in sharders if each.module_type is type(collection))
    chosen = {name: PLACES[sharding](at) for at, name in enumerate(ROWS)}
    plan = sharding_plan.construct_module_sharding_plan(collection, chosen, sharder, 2, 2, "cpu")
    for each in sharder, their_twin(sharder):
        sharded, _ = inference.shard_quant_model(
            copy.deepcopy(model), 2, "cpu", "cpu", [each], sharding_plan=ShardingPlan({path: plan})
        )
        sharded.load_state_dict(rows_of(model), strict=False)
        results.append(sharded)
    assert ours.local_modules(results[0]) and not ours.local_modules(results[1])
    return results


@pytest.mark.parametrize(
    ("pooling", "sharding"),
    [
        *(("SUM", each) for each in PLACES),
        *(("NONE", each) for each in ("table", "row")),  # TorchRec has no other on CPUs
        *(("MEAN", each) for each in ("table", "column")),
    ],
)
def test_it_answers_as_torchrec_and_the_unsharded_model_do(pooling, sharding):
    weighted = pooling == "SUM"
    model, features = quantized(pooling, weighted), batch(weighted)
    own, theirs = sharded_both_ways(model, sharding, ours.get_inference_sharders())
    assert model(features).any()
    torch.testing.assert_close(own(features), theirs(features))
    torch.testing.assert_close(own(features), model(features))
    assert sharded_tbes_weights_spec(own) == sharded_tbes_weights_spec(theirs)


def test_a_row_wise_mean_is_refused():
    with pytest.raises(NotImplementedError, match="'a' takes means, so it cannot be row-wise"):
        sharded_both_ways(quantized("MEAN"), "row", ours.get_inference_sharders())


def test_lengths_and_half_output():
    model = quantized("SUM", output_dtype=torch.float16)
    sharders = ours.get_inference_sharders({keys.FUSED_PARAM_LENGTHS_TO_OFFSETS_LOOKUP: True})
    own, theirs = sharded_both_ways(model, "table", sharders)
    assert own(batch()).dtype == torch.float16
    torch.testing.assert_close(own(batch()), theirs(batch()))


@pytest.mark.parametrize("sharding", ["table", "row"])
def test_checkpoints_go_both_ways(sharding):
    model, sharders = quantized("SUM"), ours.get_inference_sharders()
    for direction in 1, -1:
        source = sharded_both_ways(model, sharding, sharders)[::direction][0]
        target = sharded_both_ways(quantized("SUM"), sharding, sharders)[::direction][1]
        assert list(source.state_dict()) == list(target.state_dict())
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target(batch()), model(batch()))


def test_torchrecs_recipe_plans_by_itself_and_takes_the_weights():
    model = quantized("SUM", split=False)
    expected, rows = model(batch()), inference.get_table_to_weights_from_tbe(model)
    sharded, _ = inference.shard_quant_model(model, 2, "cpu", "cpu", ours.get_inference_sharders())
    inference.assign_weights_to_tbe(sharded, rows)
    torch.testing.assert_close(sharded(batch()), expected)
    torch.testing.assert_close(inference.get_table_to_weights_from_tbe(sharded), rows)
    assert infer_utils.get_tbes_from_sharded_module(sharded.tables) == ours.local_modules(sharded)


def test_the_default_sharders_serve_it_and_a_copy_has_rows_of_its_own():
    model, other = quantized("SUM"), quantized("SUM")
    sharders, env = ours.get_default_sharders({"learning_rate": 1}), ShardingEnv.from_local(2, 0)
    chosen = {name: PLACES["table"](at) for at, name in enumerate(ROWS)}
    plan = sharding_plan.construct_module_sharding_plan(model.tables, chosen, None, 2, 2, "cpu")
    sharded = DistributedModelParallel(
        copy.deepcopy(model), env, CPU, ShardingPlan({"tables": plan}), sharders, False
    )
    assert len(ours.local_modules(sharded)) == 2
    sharded.load_state_dict(rows_of(model), strict=False)
    twin = copy.deepcopy(sharded.module)
    twin.load_state_dict(rows_of(other), strict=False)
    torch.testing.assert_close(twin(batch()), other(batch()))
    for each in sharded, sharded.copy(CPU), pickle.loads(pickle.dumps(sharded.module)):
        torch.testing.assert_close(each(batch()), model(batch()))


class FromTensors(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, lengths):
        return self.model.tables(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths)).values()


def test_it_is_a_leaf_for_fx_and_refuses_torchscript():
    own, _ = sharded_both_ways(quantized("SUM"), "table", ours.get_inference_sharders())
    model, inputs = FromTensors(own), (batch().values(), batch().lengths())
    expected = model(*inputs)
    graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(model)
    traced = torch.fx.GraphModule(model, graph)
    assert torch.equal(traced(*inputs), expected)
    with pytest.raises(NotImplementedError, match="leaf_modules"):
        Tracer().trace(model)
    with pytest.raises(NotImplementedError, match="TorchScript cannot"):
        torch.jit.script(traced)


@torch.no_grad()
def test_position_weights():
    positions = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 3))
    for each in positions.parameters():
        nn.init.uniform_(each)
    tables = Model("SUM", ROWS, True, embedding_dim=DIM).tables
    model = nn.Sequential(nn.Sequential(FeatureProcessedEmbeddingBagCollection(tables, positions)))
    quant.embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias(tables)
    model = inference.quantize_inference_model(model)
    own, theirs = sharded_both_ways(model, "table", ours.get_inference_sharders(), "0.0")
    for each in theirs, model:
        torch.testing.assert_close(own(batch()).to_dict(), each(batch()).to_dict())


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_managed_collisions(pooling):
    tables = Model(pooling, ROWS, embedding_dim=DIM).tables
    is_pooled = pooling == "SUM"
    configs = tables.embedding_bag_configs() if is_pooled else tables.embedding_configs()
    configs = [replace(each, data_type=torchrec.DataType.INT8) for each in configs]
    slots = {
        name: HashZchManagedCollisionModule(rows, CPU, 2, is_inference=True)
        for name, rows in ROWS.items()
    }
    kind = f"QuantManagedCollisionEmbedding{'Bag' * is_pooled}Collection"
    collection = getattr(quant.embedding_modules, kind)(
        configs,
        *[False] * is_pooled,
        device=CPU,
        quant_state_dict_split_scale_bias=True,
        managed_collision_collection=ManagedCollisionCollection(slots, configs),
    )
    model = nn.Sequential(collection)
    for key, each in rows_of(model).items():
        if "weight" in key:
            each.copy_(torch.randint(1, 9, each.shape))
    outputs = []
    for each in sharded_both_ways(model, "row", ours.get_inference_sharders(), "0"):
        output = each(batch())[0]
        outputs.append(torch.cat([output[k] if is_pooled else output[k].values() for k in KEYS]))
    assert outputs[0].any()
    torch.testing.assert_close(*outputs)
