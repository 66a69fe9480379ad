import socket

import pytest

from tests.processes import ROOT, run_python
from tests.torchrec.ranks import run

pytest.importorskip("torchrec")
from tests.torchrec import collection_scenarios, resume_scenarios, scenarios


@pytest.mark.parametrize("sharding", ["table", "row", "column"])
@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
def test_two_ranks_match_the_unsharded_model(tmp_path, pooling, sharding):
    run(scenarios.matches_the_unsharded_model, 2, tmp_path, pooling, sharding, (5, 5))


# TorchRec itself cannot give a rank no samples of sequences, nor over gloo of row-wise tables.
@pytest.mark.parametrize("sharding", ["table", "column"])
def test_a_rank_with_no_samples(tmp_path, sharding):
    run(scenarios.matches_the_unsharded_model, 2, tmp_path, "SUM", sharding, (4, 0))


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_a_rank_with_no_ids(tmp_path, pooling):
    run(scenarios.matches_the_unsharded_model, 2, tmp_path, pooling, "row", ((4, 0), 4))


@pytest.mark.parametrize(
    "scenario",
    [
        collection_scenarios.serves_every_collection,
        scenarios.runs_a_users_optimizer,
        scenarios.replicates_small_tables,
        scenarios.unscales_and_shares_an_overflow,
        scenarios.trains_in_a_pipeline_as_torchrec_does,
        scenarios.takes_variable_batch_sizes,
        scenarios.saves_and_loads_cached_optimizer_state,
        scenarios.is_found_by_the_sync_of_replicas,
    ],
)
def test_on_two_ranks_it(tmp_path, scenario):
    run(scenario, 2, tmp_path)


def test_a_resumed_run_has_the_same_bits(tmp_path):
    run(resume_scenarios.resumes, 2, tmp_path, tmp_path)


def test_two_ranks_save_and_one_loads(tmp_path):
    run(scenarios.saves, 2, tmp_path, tmp_path / "checkpoint")
    run(scenarios.loads, 1, tmp_path, tmp_path / "checkpoint")


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_virtual_tables_are_sharded_and_saved(tmp_path, pooling):
    run(scenarios.saves_virtual_tables, 2, tmp_path, pooling, tmp_path)
    run(scenarios.loads_virtual_tables, 1, tmp_path, pooling, tmp_path)


def test_virtual_tables_load_whole_or_not_at_all(tmp_path):
    run(scenarios.loads_all_virtual_tables_or_none, 1, tmp_path)


def test_other_sharders_and_kernels(tmp_path):
    run(scenarios.leaves_torchrec_as_it_is, 1, tmp_path)


def test_a_misspelt_virtual_table_is_an_error(tmp_path):
    run(scenarios.checks_the_names_of_virtual_tables, 1, tmp_path)


MOVED_HOOKS = """
import importlib, sys, pytest
from torchrec.distributed import batched_embedding_kernel as kernels, embedding_lookup as lookups

def refuses(message):
    with pytest.raises(ImportError, match=f"cannot plug into TorchRec .*{message}"):
        importlib.import_module("kernelgen.torchrec")

del lookups.GroupedEmbeddingsLookup._create_embedding_kernel
refuses("_create_embedding_kernel cannot be found")
sys.modules.pop("kernelgen.torchrec.kernels")
kernels.BatchedFusedEmbeddingBag.__init__ = lambda self: None
refuses("does not make a SplitTableBatchedEmbeddingBagsCodegen")
"""


def test_a_hook_that_has_moved_is_an_error():
    run_python("-c", MOVED_HOOKS)


def test_the_example_learns():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    example = ROOT / "examples" / "sharded.py"
    output = run_python(*launcher, "--master-addr=127.0.0.1", example, GLOO_SOCKET_IFNAME="lo")
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.7 * losses[0]
    assert "RowwiseAdagrad" in output
