"""What each rank runs. The reference is the unsharded model, trained by torch on every batch."""

import copy
import io
import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan

import kernelgen.torchrec as ours
from kernelgen import EmbeddingBags, HostTable, VirtualTable, fbgemm, optim, spec

CPU, RATE, EPS, DIM = torch.device("cpu"), 0.1, 1e-3, 12
ROWS = {"a": 11, "b": 7, "c": 1}  # the last leaves a rank of a row-wise sharding no rows
FEATURES = {"a": ["a"], "b": ["b1", "b2"], "c": ["c"]}
KEYS = [key for keys in FEATURES.values() for key in keys]
ADAGRAD = {"optimizer": fbgemm.OptimType.EXACT_ADAGRAD, "learning_rate": RATE, "eps": EPS}
ID_SPACE = 2**50


@spec.optimizer
class HandWrittenAdagrad:
    lr: float = 1.0
    floor: float = 1.0
    squares: spec.PerElement

    def update(self, w, g):
        self.squares += g * g
        return w - self.lr * g / (spec.sqrt(self.squares) + self.floor)


class Model(nn.Module):
    def __init__(self, pooling, rows=ROWS, weighted=False, device=CPU, **options):
        super().__init__()
        shapes = [
            {"name": name, "num_embeddings": count, "embedding_dim": DIM} | options
            for name, count in rows.items()
        ]
        if pooling == "NONE":
            configs = [
                torchrec.EmbeddingConfig(**s, feature_names=FEATURES[s["name"]]) for s in shapes
            ]
            self.tables = torchrec.EmbeddingCollection(configs, device)
        else:
            kind = torchrec.PoolingType[pooling]
            configs = [
                torchrec.EmbeddingBagConfig(**s, feature_names=FEATURES[s["name"]], pooling=kind)
                for s in shapes
            ]
            self.tables = torchrec.EmbeddingBagCollection(configs, weighted, device)

    def forward(self, features):
        result = self.tables(features)
        if hasattr(result, "to_dict"):
            return torch.cat([result[key] for key in KEYS], dim=1)
        return torch.cat([result[key].values() for key in KEYS])


def shard(model, shardings, fused_params=ADAGRAD, **options):
    is_pooled = isinstance(model.tables, torchrec.EmbeddingBagCollection)
    kind = ours.EmbeddingBagCollectionSharder if is_pooled else ours.EmbeddingCollectionSharder
    sharder, ranks = kind(fused_params=dict(fused_params), **options), dist.get_world_size()
    set_gradient_division(False)
    plan = plan_for(model, shardings, sharder, ranks)
    sharded = DistributedModelParallel(copy.deepcopy(model), None, CPU, plan, [sharder])
    modules = ours.local_modules(sharded)
    ran = (
        fbgemm.SplitTableBatchedEmbeddingBagsCodegen,
        fbgemm.DenseTableBatchedEmbeddingBagsCodegen,
    )
    assert (modules or "first" in shardings) and all(isinstance(module, ran) for module in modules)
    return sharded


def plan_for(model, shardings, sharder, ranks):
    makers = {
        "table": lambda at: sharding_plan.table_wise(at % ranks, compute_kernel="fused"),
        "first": lambda at: sharding_plan.table_wise(0, compute_kernel="fused"),
        "row": lambda at: sharding_plan.row_wise(compute_kernel="fused"),
        # Two shards on the first rank, of a size that is no multiple of a cache line.
        "column": lambda at: sharding_plan.column_wise([0, ranks - 1, 0], compute_kernel="fused"),
        "data": lambda at: sharding_plan.data_parallel(),
    }
    chosen = {
        name: makers[kind](at) for at, (name, kind) in enumerate(zip(ROWS, shardings, strict=True))
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, chosen, sharder, ranks, ranks, "cpu"
    )
    return ShardingPlan({"tables": plan})


def features(size, generator, weighted=False, spacing=1):
    """`size` is the number of samples, or that and the length of the longest bag."""
    size, longest = size if isinstance(size, tuple) else (size, 3)
    lengths = torch.randint(longest + 1, (len(KEYS), size), generator=generator)
    ids = [
        torch.randint(ROWS[key[0]], (int(own.sum()),), generator=generator) * spacing
        for key, own in zip(KEYS, lengths, strict=True)
    ]
    weights = torch.rand(int(lengths.sum()), generator=generator) if weighted else None
    return KeyedJaggedTensor(KEYS, torch.cat(ids), weights, lengths.flatten(), stride=size)


def loss_of(output):
    return (output * torch.linspace(-1, 2, output.shape[-1])).sin().sum()


def train(sharded, reference, optimizer, steps, sizes=(5, 5), **options):
    """Every rank draws every batch, and gives the sharded model its own."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        batches = [features(size, generator, **options) for size in sizes]
        expected = [reference(batch) if batch.stride() else None for batch in batches]
        if sharded is not None:
            output = sharded(batches[dist.get_rank()])
            own = expected[dist.get_rank()]
            own = torch.empty(0, output.shape[1]) if own is None else own
            torch.testing.assert_close(output, own, atol=1e-4, rtol=1e-4)
            loss_of(output).backward()
        sum(loss_of(each) for each in expected if each is not None).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_holds(value, whole):
    assert isinstance(value, ShardedTensor)
    for own in value.local_shards():
        (row, column), (rows, columns) = own.metadata.shard_offsets, own.metadata.shard_sizes
        expected = whole[row : row + rows, column : column + columns]
        torch.testing.assert_close(own.tensor, expected.detach(), atol=1e-4, rtol=1e-4)


def assert_same_weights(sharded, reference):
    saved = sharded.state_dict()
    for key, whole in reference.state_dict().items():
        assert_holds(saved[key], whole)


def pair(pooling, shardings, fused_params=ADAGRAD, weighted=False):
    reference = Model(pooling, weighted=weighted)
    sharded = shard(reference, shardings, fused_params)
    sharded.load_state_dict(reference.state_dict())
    return sharded, reference, torch.optim.Adagrad(reference.parameters(), RATE, eps=EPS)


def matches_the_unsharded_model(pooling, sharding, sizes):
    weighted = pooling == "SUM" and sharding != "table"
    sharded, reference, optimizer = pair(pooling, [sharding] * 3, weighted=weighted)
    train(sharded, reference, optimizer, range(2), sizes, weighted=weighted)
    for each in (sharded.fused_optimizer, optimizer):
        for group in each.param_groups:
            group["lr"] = 0.3
    sharded.fused_optimizer.step()
    train(sharded, reference, optimizer, [2], sizes, weighted=weighted)
    assert_same_weights(sharded, reference)
    assert {module.fused.step_count for module in ours.local_modules(sharded)} == {3}


def runs_a_users_optimizer():
    own = {"optimizer": HandWrittenAdagrad, "learning_rate": RATE, "floor": EPS}
    sharded, reference, optimizer = pair("SUM", ["row", "column", "table"], own)
    train(sharded, reference, optimizer, range(3))
    assert_same_weights(sharded, reference)
    assert {each.fused.rule.name for each in ours.local_modules(sharded)} == {"HandWrittenAdagrad"}


def replicates_small_tables():
    sharded, reference, _ = pair("SUM", ["data", "row", "table"])
    batches = [features(4, torch.Generator().manual_seed(rank)) for rank in range(2)]
    loss_of(sharded(batches[dist.get_rank()])).backward()
    sum(loss_of(reference(batch)) for batch in batches).backward()
    own, whole = (dict(m.named_parameters()) for m in (sharded, reference))
    key = "tables.embedding_bags.a.weight"
    torch.testing.assert_close(own[key].grad, whole[key].grad / 2)


def unscales_and_shares_an_overflow():
    """The second rank has no shard, so only the first can see the overflow."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    sharded, reference, optimizer = pair("SUM", ["first"] * 3, ADAGRAD | {"scaler": scaler})
    for step, factor in enumerate([1, math.inf, 1]):
        batches = [features(5, torch.Generator().manual_seed(2 * step + rank)) for rank in range(2)]
        scaler.scale(factor * loss_of(sharded(batches[dist.get_rank()]))).backward()
        scaler.update()
        if factor == 1:
            sum(loss_of(reference(batch)) for batch in batches).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_weights(sharded, reference)


class ModelWithHead(Model):
    def __init__(self):
        super().__init__("SUM")
        self.head = nn.Linear(len(KEYS) * DIM, 3)

    def forward(self, batch):
        loss = loss_of(self.head(super().forward(batch.sparse_features)))
        return loss, loss.detach()


def trains_in_a_pipeline_as_torchrec_does():
    """With a dense head under DDP, whose optimizer is given every parameter and clips them."""
    model, results = ModelWithHead(), []
    for kind in ours.EmbeddingBagCollectionSharder, ours.EmbeddingBagCollectionSharder.__bases__[1]:
        sharder = kind(fused_params={"learning_rate": RATE})
        plan = plan_for(model, ["data", "row", "table"], sharder, 2)
        sharded = DistributedModelParallel(copy.deepcopy(model), None, CPU, plan, [sharder])
        sharded.load_state_dict(model.state_dict())
        parameters = list(sharded.parameters())
        optimizer = torch.optim.AdamW(parameters, RATE)
        optimizer.register_step_pre_hook(partial(clip, parameters))
        generator, unused = torch.Generator().manual_seed(dist.get_rank()), torch.zeros(5)
        batches = (Batch(unused, features(5, generator), unused) for _ in range(4))
        pipeline = TrainPipelineSparseDist(sharded, optimizer, CPU)
        results.append([pipeline.progress(batches) for _ in range(4)] + parameters)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def clip(parameters, *_):
    nn.utils.clip_grad_norm_(parameters, 0.5)


def takes_variable_batch_sizes():
    reference = Model("SUM")
    reference.tables.embedding_bag_configs()[2].pooling = torchrec.PoolingType.MEAN  # two groups
    reference.tables.embedding_bags["c"].mode = "mean"
    sharded = shard(reference, ["table"] * 3)
    sharded.load_state_dict(reference.state_dict())
    rank, sizes = dist.get_rank(), [[2], [1], [3], [1]]
    inverse = (KEYS, torch.tensor([[0, 1, 1], [0, 0, 0], [2, 1, 0], [0, 0, 0]]))
    batches = [
        KeyedJaggedTensor(
            KEYS,
            torch.tensor([1, 2 + own, 3, 4, 5, 6, own, 0, 0]),
            lengths=torch.tensor([2, 1, 1, 0, 2, 1, 2]),
            stride_per_key_per_rank=sizes,
            inverse_indices=inverse,
        )
        for own in range(2)
    ]
    output, expected = sharded(batches[rank]), list(map(reference, batches))
    torch.testing.assert_close(output, expected[rank])
    loss_of(output).backward()
    sum(map(loss_of, expected)).backward()
    torch.optim.Adagrad(reference.parameters(), RATE, eps=EPS).step()
    assert_same_weights(sharded, reference)


def is_found_by_the_sync_of_replicas():
    """2D parallelism itself needs GPUs. This is how it finds the tensors to average."""
    sharded, context = shard(Model("SUM"), ["row"] * 3), SimpleNamespace()
    collection = SimpleNamespace(_dmp_wrapped_module=sharded.module)
    DMPCollection._group_sharded_modules(collection, [context])
    DMPCollection._cache_sync_tensors(collection, [context])
    (module,) = ours.local_modules(sharded)
    found, own = context.weights_by_dtype[torch.float32], module.split_embedding_weights()
    assert [each.data_ptr() for each in found] == [each.data_ptr() for each in own]


def saves_and_loads_cached_optimizer_state():
    """TorchRec caches tables only on a GPU, so the CPU's are made to look like those."""

    def cached(rows, dim, *rest):
        return HostTable(rows, dim, *rest, cache_rows=rows)

    with mock.patch("kernelgen.fbgemm.placement.Table", cached):
        sharded, reference, optimizer = pair("SUM", ["table"] * 3)
    assert all(module.bags.statistics() for module in ours.local_modules(sharded))
    train(sharded, reference, optimizer, range(2))
    saved = copy.deepcopy([sharded.fused_optimizer.state_dict(), optimizer.state_dict()])
    train(sharded, reference, optimizer, [2])
    sharded.fused_optimizer.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(sharded, reference, optimizer, [3])
    assert_same_weights(sharded, reference)


def everything_in(sharded):
    return {"model": sharded.state_dict(), "optimizer": sharded.fused_optimizer.state_dict()}


def saves(folder):
    sharded, reference, optimizer = pair("SUM", ["row", "column", "table"])
    train(sharded, reference, optimizer, range(2))
    checkpoint.save(everything_in(sharded), checkpoint_id=folder)


def loads(folder):
    sharded, reference, optimizer = pair("SUM", ["table"] * 3)
    train(None, reference, optimizer, range(2))
    saved = everything_in(sharded)
    checkpoint.load(saved, checkpoint_id=folder)
    sharded.load_state_dict(saved["model"])
    sharded.fused_optimizer.load_state_dict(saved["optimizer"])
    train(sharded, reference, optimizer, [2, 3], sizes=[6])
    assert_same_weights(sharded, reference)


class VirtualReference(nn.Module):
    def __init__(self, pooling):
        super().__init__()
        tables = [VirtualTable(DIM, name, init_range=(-1, 1)) for name in ROWS]
        self.bags = EmbeddingBags(tables, pooling, feature_tables=[key[0] for key in KEYS])

    def forward(self, batch):
        return self.bags(batch.values(), batch.offsets())


def virtual_pair(pooling, shardings, **options):
    model = Model(
        pooling,
        dict.fromkeys(ROWS, ID_SPACE),
        device=torch.device("meta"),
        weight_init_min=-1,
        weight_init_max=1,
        use_virtual_table=True,
        total_num_buckets=4,
    )
    reference = VirtualReference(pooling)
    sharded = shard(model, shardings, **options)
    return sharded, reference, optim.Adagrad(reference.bags, RATE, eps=EPS)


def saves_virtual_tables(pooling, folder):
    on_disk = {"a": {"backend": "ssd", "path": folder / "a"}}
    trio = virtual_pair(pooling, ["row", "row", "table"], virtual_tables=on_disk)
    train(*trio, range(3), spacing=ID_SPACE // 11)
    assert 0 < len(ours.local_modules(trio[0])[0].bags.virtual_table("a")) < ROWS["a"]
    checkpoint.save(everything_in(trio[0]), checkpoint_id=folder / "checkpoint")
    for module in ours.local_modules(trio[0]):
        module.bags.close()


def loads_virtual_tables(pooling, folder):
    with pytest.raises(ValueError, match="written under another sharding"):
        virtual_pair(pooling, ["table"] * 3, virtual_tables={"a": {"path": folder / "a"}})
    sharded, reference, optimizer = virtual_pair(pooling, ["table"] * 3)
    train(None, reference, optimizer, range(3), spacing=ID_SPACE // 11)
    saved = everything_in(sharded)
    checkpoint.load(saved, checkpoint_id=folder / "checkpoint")
    assert sharded.load_state_dict(saved["model"]) == ([], [])
    train(sharded, reference, optimizer, [3, 4], sizes=[6], spacing=ID_SPACE // 11)


def loads_all_virtual_tables_or_none():
    """The buckets are rewritten as 0.2.0 saved them, under flat keys and with only a step."""
    trio, resumed = (virtual_pair("SUM", ["table"] * 3) for _ in range(2))
    train(*trio, range(2), sizes=[6])
    saved, wrong, tables = {}, {}, trio[0].state_dict().items()
    flat = {f"{table}.{key}": data for table, buckets in tables for key, data in buckets.items()}
    for key, data in flat.items():
        bucket = torch.load(io.BytesIO(data))
        bucket |= {"step": bucket.pop("progress")["step"], "wide": {}}
        for target, change in (saved, {}), (wrong, {"buckets": [1, 1]} if ".c." in key else {}):
            torch.save(bucket | change, file := io.BytesIO())
            target[key] = file.getvalue()
    (module,) = ours.local_modules(resumed[0])
    with pytest.raises(RuntimeError, match="none of it was loaded: 'c' was saved with"):
        resumed[0].load_state_dict(wrong)
    assert len(module.bags.virtual_table("a")) == module.fused.step_count == 0
    resumed[0].load_state_dict(saved)
    assert module.fused.step_count == 2
    train(resumed[0], *trio[1:], [2, 3], sizes=[6])


def leaves_torchrec_as_it_is():
    model, sharder = Model("SUM"), ours.EmbeddingBagCollectionSharder()
    plan = plan_for(model, ["table"] * 3, sharder, 1)
    theirs = DistributedModelParallel(copy.deepcopy(model), None, CPU, plan)
    assert ours.local_modules(theirs) == []
    plan.plan["tables"]["b"].compute_kernel = "key_value"
    with pytest.raises(NotImplementedError, match="'b' has the kernel 'key_value'"):
        DistributedModelParallel(model, None, CPU, plan, [sharder])


def checks_the_names_of_virtual_tables():
    """`a` is in the second of two collections, and both sharders are given its options."""
    batch = features(2, torch.Generator().manual_seed(0))

    def first_batch(name, device="meta"):
        unpooled = Model("NONE", {"a": 11}, device=torch.device(device))
        models = nn.ModuleDict({"pooled": Model("SUM", {"b": 7}), "rows": unpooled})
        kinds = {
            "pooled": ours.EmbeddingBagCollectionSharder,
            "rows": ours.EmbeddingCollectionSharder,
        }
        sharders = {key: kind(virtual_tables={name: {}}) for key, kind in kinds.items()}
        whole = sharding_plan.table_wise(0, compute_kernel="fused")
        plans = {
            f"{key}.tables": sharding_plan.construct_module_sharding_plan(
                models[key].tables, {table: whole}, sharders[key], 1, 1, "cpu"
            )
            for key, table in (("pooled", "b"), ("rows", "a"))
        }
        sharded = DistributedModelParallel(
            models, None, CPU, ShardingPlan(plans), list(sharders.values())
        )
        sharded.module["pooled"].tables(batch).wait()
        return ours.local_modules(sharded)[1].bags.tables[0]

    with pytest.raises(ValueError, match=r"virtual_tables names \['A'\], but no such table"):
        first_batch("A")
    assert isinstance(first_batch("a"), VirtualTable)
    with pytest.raises(ValueError, match="'a' is virtual, so build its collection on the meta"):
        first_batch("a", "cpu")
