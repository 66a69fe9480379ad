"""The planner's estimates, beside the tables that they describe. Planning needs no device."""

import pytest
import torch
from torch import nn

pytest.importorskip("torchrec")
import torchrec
from torchrec.distributed import planner as theirs
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import kernelgen.torchrec as ours
from kernelgen import Eviction
from tests.torchrec.scenarios import HandWrittenAdagrad

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

GIB, ROWS, DIM = 2**30, 10**7, 128
VIRTUAL = {"rows": 2**50, "use_virtual_table": True, "total_num_buckets": 64}


def model(rows=ROWS, dim=DIM, **options):
    config = torchrec.EmbeddingBagConfig(rows, dim, "item", feature_names=["item"], **options)
    return nn.ModuleDict({"tables": torchrec.EmbeddingBagCollection([config], device="meta")})


def shard_of(model, kernel="fused", sharder=(), constraints=(), device="cuda", **options):
    own = ParameterConstraints(["table_wise"], [kernel], **dict(constraints))
    enumerator = ours.EmbeddingEnumerator(Topology(1, device), 8192, {"item": own}, **options)
    (option,) = enumerator.enumerate(model, ours.get_default_sharders(**dict(sharder)))
    return option.shards[0]


def plan_of(model, sharders, planner=ours.EmbeddingShardingPlanner, ranks=1, **options):
    topology = Topology(ranks, "cuda", hbm_cap=10 * GIB, ddr_cap=100 * GIB)
    return planner(topology, **options).plan(model, sharders).plan["tables"]["item"]


@pytest.mark.parametrize(
    ("optimizer", "data_type", "row_bytes"),
    [
        ("EXACT_SGD", "FP32", 4 * DIM),
        ("EXACT_ROWWISE_ADAGRAD", "FP32", 4 * DIM + 4),
        ("ADAM", "FP32", 12 * DIM),
        ("ADAM", "FP16", 10 * DIM),
        ("PARTIAL_ROWWISE_ADAM", "FP16", 6 * DIM + 4),
        (HandWrittenAdagrad, "FP32", 8 * DIM),
    ],
)
def test_memory_counts_the_states_of_the_sharders_optimizer(optimizer, data_type, row_bytes):
    tables = model(data_type=torchrec.DataType[data_type])
    storage = shard_of(tables, sharder={"fused_params": {"optimizer": optimizer}}).storage
    assert 0 < storage.hbm - ROWS * row_bytes < 8 * 2**20 and storage.ddr == 0


def test_memory_counts_the_states_of_a_tables_own_optimizer():
    tables = model()
    apply_optimizer_in_backward(torch.optim.Adam, tables.parameters(), {"lr": 0.1})
    assert shard_of(tables, device="cpu").storage.ddr == pytest.approx(ROWS * 12 * DIM, rel=1e-3)


def test_a_table_whose_states_do_not_fit_goes_to_the_host():
    sharders = ours.get_default_sharders({"optimizer": "ADAM"})
    assert plan_of(model(), sharders, theirs.EmbeddingShardingPlanner).compute_kernel == "fused"
    assert plan_of(model(), sharders).compute_kernel == "fused_uvm_caching"
    assert plan_of(model(), ours.get_default_sharders()).compute_kernel == "fused"


def test_a_host_table_pays_for_its_misses():
    def cached(share, stats=None):
        constraints = {"cache_params": CacheParams(load_factor=share, stats=stats)}
        return shard_of(model(), "fused_uvm_caching", constraints=constraints)

    small, large, uncached = cached(0.1), cached(0.5), shard_of(model(), "fused_uvm")
    assert small.storage.ddr == uncached.storage.ddr == ROWS * 4 * DIM
    assert large.storage.hbm - small.storage.hbm == 0.4 * ROWS * (4 * DIM + 44)
    assert small.perf.prefetch_compute == pytest.approx(0.9 * uncached.perf.prefetch_compute)
    assert large.perf.prefetch_compute == pytest.approx(0.5 * uncached.perf.prefetch_compute)
    assert shard_of(model()).perf.prefetch_compute == 0
    skewed = EmbeddingOffloadStats(0.1, 2000, torch.tensor([90, 5, 5] + [0] * 17), ROWS)
    assert 0 < cached(0.1, skewed).perf.prefetch_compute < 0.05 * small.perf.prefetch_compute


def test_fused_params_can_size_a_cache_or_keep_a_table_on_the_device():
    def storage(constraints=(), **fused_params):
        sharder = {"fused_params": fused_params}
        return shard_of(model(), "fused_uvm_caching", sharder, constraints).storage

    assert storage(cache_sets=ROWS // 64) == storage(cache_load_factor=0.5) != storage()
    assert storage(enforce_hbm=True) == shard_of(model()).storage
    assert storage({"enforce_hbm": False}, enforce_hbm=True) == storage()


def test_each_tier_has_its_own_memory_and_cost():
    def virtual(**options):
        sharder = {"virtual_tables": {"item": {"cache_rows": 10**6, **options}}}
        return shard_of(model(**VIRTUAL), sharder=sharder, expected_rows={"item": 10**8})

    dram, disk = virtual(), virtual(backend="dram_ssd", path="rows")
    server = virtual(backend="ps", url="redis://127.0.0.1:1")
    all_rows = 10**8 * 4 * DIM
    assert all_rows < dram.storage.ddr < 1.3 * all_rows and dram.storage.ssd == 0
    assert all_rows < disk.storage.ssd < 1.1 * all_rows and disk.storage.ddr < GIB
    assert (server.storage.ddr, server.storage.ssd) == (0, 0)
    assert server.storage.hbm == pytest.approx(10**6 * (4 * DIM + 60), rel=0.03)
    assert 10 * dram.perf.total < disk.perf.total < server.perf.total
    assert virtual(eviction=Eviction(max_rows=10**7)).storage.ddr == dram.storage.ddr / 10


def test_it_offers_a_virtual_table_only_what_it_can_be():
    sharders = ours.get_default_sharders()
    assert plan_of(model(**VIRTUAL), sharders, ranks=4).sharding_type in ("table_wise", "row_wise")
    split = plan_of(model(**VIRTUAL), sharders, ranks=4, expected_rows={"item": 2 * 10**8})
    assert split.sharding_type == "row_wise"
    with pytest.raises(theirs.types.PlannerError):
        plan_of(model(**VIRTUAL), sharders, ranks=4, expected_rows={"item": 10**10})
    assert plan_of(model(**VIRTUAL), sharders, ranks=3).sharding_type == "table_wise"
    by_columns = {"item": ParameterConstraints(["column_wise"])}
    with pytest.raises(NotImplementedError, match="'item' must be table-wise or row-wise"):
        plan_of(model(**VIRTUAL), sharders, ranks=2, constraints=by_columns)


def test_a_misspelt_name_is_an_error():
    with pytest.raises(ValueError, match=r"expected_rows names \['items'\]"):
        shard_of(model(**VIRTUAL), expected_rows={"items": 5})


def test_other_sharders_keep_torchrecs_estimates():
    sharders = [torchrec.distributed.embeddingbag.EmbeddingBagCollectionSharder()]
    own, plain = (
        {(o.sharding_type, o.compute_kernel): o.shards for o in kind.enumerate(model(), sharders)}
        for kind in (
            ours.EmbeddingEnumerator(Topology(2, "cuda"), 512),
            theirs.enumerators.EmbeddingEnumerator(Topology(2, "cuda"), 512),
        )
    )
    assert own == plain
