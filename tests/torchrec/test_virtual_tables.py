import pytest

from tests.torchrec.ranks import run

pytest.importorskip("torchrec")
from tests.torchrec import virtual_scenarios as scenarios


def test_a_load_in_place_restores_the_rows(tmp_path):
    run(scenarios.saves_for_loads_in_place, 2, tmp_path, tmp_path)
    run(scenarios.loads_in_place, 1, tmp_path, tmp_path)


@pytest.mark.parametrize(
    "scenario",
    [scenarios.refuses_other_buckets_in_place, scenarios.keeps_any_id_of_a_whole_table],
)
def test_with_a_folder_on_two_ranks_it(tmp_path, scenario):
    run(scenario, 2, tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        (scenarios.draws_first_weights_from_the_range_it_was_given, 1),
        (scenarios.takes_a_saved_rate_at_once, 1),
        (scenarios.copies_of_a_state_dict_leave_the_model_alone, 1),
        (scenarios.refuses_a_name_that_only_another_model_has, 1),
        (scenarios.refuses_ids_out_of_range_on_every_rank, 2),
        (scenarios.refuses_the_right_batch_of_a_pipeline, 2),
        (scenarios.refuses_rows_and_shards_that_no_bucket_holds, 2),
    ],
)
def test_it(tmp_path, scenario, ranks):
    run(scenario, ranks, tmp_path)


def test_sightings_go_to_the_shard_that_counted_them(tmp_path):
    run(scenarios.resumes_with_its_sightings, 2, tmp_path, tmp_path)
    run(scenarios.counts_anew_in_other_shards, 1, tmp_path, tmp_path)
