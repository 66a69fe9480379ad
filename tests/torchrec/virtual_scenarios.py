"""What each rank runs to show that no row of a virtual table is lost or mistaken for another."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan

import kernelgen.torchrec as ours
from tests.torchrec.scenarios import CPU, ID_SPACE, KEYS, ROWS, Model, loss_of, shard, virtual_pair

IDS = [0, 1, 6, ID_SPACE // 2 - 1, ID_SPACE // 2, ID_SPACE - 1]
MIXED = ["row", "table", "first"]
META = torch.device("meta")


def build(pooling="SUM", shardings=MIXED, **options):
    return virtual_pair(pooling, shardings, **options)[0]


def batch_of(ids=IDS, dtype=torch.int64):
    values = torch.tensor(ids * len(KEYS), dtype=dtype)
    return KeyedJaggedTensor(KEYS, values, lengths=torch.ones(len(values), dtype=torch.int32))


def step(model, ids=IDS):
    loss_of(model(batch_of(ids))).backward()
    return model


@torch.no_grad()
def rows_of(model, ids=IDS):
    return model(batch_of(ids)).clone()


def bags_of(model):
    return [module.bags for module in ours.local_modules(model)]


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def draws_first_weights_from_the_range_it_was_given():
    model = build(shardings=["table"] * 3, virtual_tables={"a": {"init_range": (2, 3)}})
    for bags in bags_of(model):
        for table in bags.tables:
            low, high = (2, 3) if table.name == "a" else (-1, 1)
            weights = bags.virtual_table(table.name).read(range(500)).weights
            assert low <= weights.min() < low + 0.02 and high - 0.02 < weights.max() <= high


def takes_a_saved_rate_at_once():
    model, resumed = (build(shardings=["table"] * 3) for _ in range(2))
    for each in model, resumed:
        each.fused_optimizer.save_param_groups(True)
    for group in model.fused_optimizer.param_groups:
        group["lr"] = 0.5
    model.fused_optimizer.step()
    resumed.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())
    assert torch.equal(rows_of(step(resumed)), rows_of(step(model)))


def saves_for_loads_in_place(folder):
    for pooling in "SUM", "NONE":
        model = step(build(pooling))
        dcp.save(model.state_dict(), checkpoint_id=folder / f"{pooling}-top")
        dcp.async_save({"model": model}, checkpoint_id=folder / f"{pooling}-nested").result()
        expected = rows_of(model), rows_of(step(model))
        if dist.get_rank() == 0:
            torch.save(expected, folder / pooling)
    dist.barrier()
    loads_in_place(folder)


def loads_in_place(folder):
    ways = [
        ("top", lambda model: model.state_dict()),
        ("nested", lambda model: {"model": model.state_dict()}),
        ("nested", lambda model: {"model": dict(model.state_dict())}),
        ("nested", lambda model: {"model": model}),
    ]
    for pooling in "SUM", "NONE":
        saved, after_a_step = torch.load(folder / pooling)
        model = build(pooling)
        for name, target in ways:
            dcp.load(target(model), checkpoint_id=folder / f"{pooling}-{name}")
            assert torch.equal(rows_of(model), saved)
            step(model)
            if dist.get_world_size() == 2:
                assert torch.equal(rows_of(model), after_a_step)


def refuses_other_buckets_in_place(folder):
    def with_buckets(count):
        options = {"use_virtual_table": True, "total_num_buckets": count}
        return shard(Model("SUM", dict.fromkeys(ROWS, ID_SPACE), device=META, **options), MIXED)

    dcp.save(step(with_buckets(4)).state_dict(), checkpoint_id=folder / "four")
    for count in 2, 8:
        planner, model = dcp.DefaultLoadPlanner(allow_partial_load=True), with_buckets(count)
        with pytest.raises(CheckpointException, match="was saved with num_embeddings and total"):
            dcp.load(model.state_dict(), checkpoint_id=folder / "four", planner=planner)


def copies_of_a_state_dict_leave_the_model_alone():
    model = build()
    empty, trained = through_a_file(model.state_dict()), step(model).state_dict()
    expected = rows_of(model)
    for twin in copy.deepcopy(trained), through_a_file(trained):
        for table, buckets in empty.items():
            for key, data in buckets.items():
                twin[table][key] = data
    assert torch.equal(rows_of(model), expected)


def refuses_ids_out_of_range_on_every_rank():
    for pooling in "SUM", "NONE":
        model = step(build(pooling, ["row"] * 3))
        expected = rows_of(model)
        for bad in -1, ID_SPACE, 2**62:
            with pytest.raises(IndexError, match=rf"'a' takes ids in \[0, {ID_SPACE}\).* has 1 "):
                step(model, [1, bad if dist.get_rank() else 6])
        assert torch.equal(rows_of(model), expected)
        narrow = model(batch_of(IDS[:3], torch.int32))
        assert torch.equal(narrow, rows_of(model, IDS[:3]))


class Trained(Model):
    def forward(self, batch):
        loss = loss_of(super().forward(batch.sparse_features))
        return loss, loss.detach()


def refuses_the_right_batch_of_a_pipeline():
    options = {"use_virtual_table": True, "total_num_buckets": 4}
    model = shard(Trained("SUM", dict.fromkeys(ROWS, ID_SPACE), device=META, **options), MIXED)
    pipeline, unused = TrainPipelineSparseDist(model, model.fused_optimizer, CPU), torch.zeros(1)
    batches = (Batch(unused, batch_of([one]), unused) for one in (1, 2, -dist.get_rank(), 3))
    for _ in range(2):
        pipeline.progress(batches)
    with pytest.raises(IndexError, match="'a' takes ids in"):
        pipeline.progress(batches)
    assert {module.fused.step_count for module in ours.local_modules(model)} == {2}


def keeps_any_id_of_a_whole_table(folder):
    """Row-wise shards cannot look such rows up, but hand them on."""
    ids = [-(2**63), -1, 3, ID_SPACE, 2**63 - 1]
    model = step(build(shardings=["table"] * 3), ids)
    dcp.save({"model": model}, checkpoint_id=folder / "whole")
    split, whole = build(shardings=["row"] * 3), build(shardings=["first"] * 3)
    dcp.load({"model": split}, checkpoint_id=folder / "whole")
    dcp.save({"model": split}, checkpoint_id=folder / "split")
    dcp.load({"model": whole}, checkpoint_id=folder / "split")
    assert torch.equal(rows_of(whole, ids), rows_of(model, ids))


def refuses_rows_and_shards_that_no_bucket_holds():
    model = build(shardings=["row"] * 3)
    foreign = 0 if dist.get_rank() else ID_SPACE - 1
    bags_of(model)[0].virtual_table("a").write([foreign], torch.zeros(1, 12))
    with pytest.raises(ValueError, match=f"has 1 rows of other ids, such as {foreign},"):
        model.state_dict()

    model = Model("SUM", {"a": 16}, device=META, use_virtual_table=True, total_num_buckets=4)
    sharder = ours.EmbeddingBagCollectionSharder()
    uneven = {"a": sharding_plan.row_wise(([3, 13], "cpu"), compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(model.tables, uneven, sharder, 2, 2, "cpu")
    with pytest.raises(NotImplementedError, match="'a' needs shards of equal size"):
        DistributedModelParallel(model, None, CPU, ShardingPlan({"tables": plan}), [sharder])


def refuses_a_name_that_only_another_model_has():
    other = step(build(virtual_tables={"a": {}}))
    tables, sharder = Model("SUM", {"b": 7}).tables, ours.EmbeddingBagCollectionSharder
    sharders = [sharder(virtual_tables={"a": {}})]
    whole = {"b": sharding_plan.table_wise(0, compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(tables, whole, sharders[0], 1, 1, "cpu")
    model = DistributedModelParallel(tables, None, CPU, ShardingPlan({"": plan}), sharders)
    for use in model.state_dict, lambda: model.load_state_dict({}), lambda: model(batch_of([1])):
        with pytest.raises(ValueError, match=r"names \['a'\], but .* has \['b'\]"):
            use()
    step(other)


def with_admission():
    options = {"admit_after": 3, "admission_bytes": 4096}
    return build(virtual_tables=dict.fromkeys(ROWS, options))


def row_count(model):
    counts = (len(bags.virtual_table(t.name)) for bags in bags_of(model) for t in bags.tables)
    dist.all_reduce(total := torch.tensor(sum(counts)))
    return int(total)


def sight(model, ids):
    """One rank looks each id up once."""
    return step(model, ids if dist.get_rank() == 0 else [2] * len(ids))


def resumes_with_its_sightings(folder):
    model = sight(sight(with_admission(), IDS), IDS)
    dcp.save(model.state_dict(), checkpoint_id=folder / "sighted")
    resumed, before = with_admission(), row_count(model)
    dcp.load(resumed.state_dict(), checkpoint_id=folder / "sighted")
    for each in model, resumed:
        sight(each, IDS)
    assert row_count(resumed) == row_count(model) > before
    assert torch.equal(rows_of(resumed), rows_of(model))
    dcp.load((plain := build()).state_dict(), checkpoint_id=folder / "sighted")
    assert row_count(plain) == before


def counts_anew_in_other_shards(folder):
    model = with_admission()
    dcp.load(model.state_dict(), checkpoint_id=folder / "sighted")
    saved = {
        table.name: any(bags.virtual_table(table.name).cache.sightings)
        for bags in bags_of(model)
        for table in bags.tables
    }
    assert saved == {name: kind != "row" for name, kind in zip(ROWS, MIXED, strict=True)}
