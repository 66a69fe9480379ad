from contextlib import ExitStack

import pytest
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from tests.torchrec.ranks import run
from tests.virtual.rig import Server

pytest.importorskip("torchrec")
pytest.importorskip("rocksdict")
from tests.torchrec import commit_scenarios as scenarios


@pytest.mark.parametrize(
    ("ranks", "has_server", "pooling"),
    [(1, False, "SUM"), (2, False, "NONE"), (1, True, "NONE"), (2, True, "SUM")],
)
def test_a_kill_before_the_save_leaves_a_matching_pair(tmp_path, ranks, has_server, pooling):
    with ExitStack() as stack:
        url = stack.enter_context(Server(tmp_path / "server")).url() if has_server else None
        # A rank that outlives the killed one fails too, and may be noticed first.
        with pytest.raises((ProcessExitedException, ProcessRaisedException)):
            run(scenarios.is_killed_after_a_commit, ranks, tmp_path, tmp_path, url, pooling)
        assert (tmp_path / "killed").exists()
        run(scenarios.resumes, ranks, tmp_path, tmp_path, url, pooling)


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.changes_nothing_if_one_rank_lacks_its_commit,
        scenarios.refuses_files_of_different_saves,
        scenarios.gives_no_state_dict_if_one_rank_cannot_commit,
        scenarios.reshards_only_through_rows,
        scenarios.mixes_rows_and_commits,
        scenarios.reads_beside_the_writer,
        scenarios.loads_a_checkpoint_that_names_no_commit,
        scenarios.refuses_a_table_with_no_store,
    ],
)
def test_on_two_ranks_it(tmp_path, scenario):
    run(scenario, 2, tmp_path, tmp_path)
