"""Fused tables under DistributedDataParallel, `replicate` and FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

from kernelgen import optim, replicate_tables
from tests.data_parallel import models, scenarios
from tests.data_parallel.models import Model, compare
from tests.torchrec.ranks import run

TRAINING = (
    scenarios.every_wrapper_matches_one_process,
    scenarios.every_kind_of_lookup_matches_one_process,
    scenarios.stochastic_rounding_gives_the_same_bits,
    scenarios.updates_in_backward_are_shared,
    scenarios.a_rank_may_skip_the_lookup,
    scenarios.one_ranks_overflow_skips_every_step,
    scenarios.gradients_follow_torchs,
    scenarios.sparse_gradients_are_averaged,
    scenarios.what_nccl_cannot_take_goes_another_way,
    scenarios.fbgemms_modules_stay_in_step,
    scenarios.a_subgroup_keeps_to_itself,
)
HABITS = (
    scenarios.the_wrappers_options_are_kept,
    scenarios.fp8_tables_stay_in_step,
    scenarios.a_model_may_have_only_tables,
    scenarios.each_module_has_its_own_exchange,
    scenarios.ignored_tables_can_be_replicated,
    scenarios.clipping_beside_shards_takes_any_order,
    scenarios.clipping_ignores_where_a_rank_keeps_its_rows,
    scenarios.a_rank_may_skip_the_lookup_of_chosen_inputs,
    scenarios.one_rank_may_ask_for_a_gradient,
    scenarios.a_forward_may_hold_several_steps,
    scenarios.a_lookup_may_be_recomputed,
    scenarios.a_compiled_model_matches_an_eager_one,
    scenarios.the_first_ranks_states_are_taken,
    scenarios.a_resumed_run_gives_the_same_bits,
    scenarios.an_optimizer_may_come_after_dense_steps,
    scenarios.ignored_tables_are_each_ranks_own,
    scenarios.one_rank_may_evaluate_and_copy,
    scenarios.unwrapped_tables_train_alone_and_are_freed,
)
REFUSALS = (
    scenarios.an_unshared_gradient_is_not_stepped,
    scenarios.an_update_in_backward_that_must_wait_is_reported,
    scenarios.one_ranks_mistake_is_raised_on_all,
    scenarios.ranks_that_differ_are_refused,
    scenarios.what_would_drift_is_refused,
    scenarios.sharded_tables_are_refused,
)


def test_two_ranks_stay_in_step_or_are_refused(tmp_path):
    run(scenarios.in_turn, 2, tmp_path, *TRAINING, *HABITS, *REFUSALS)


def test_three_ranks_stay_in_step(tmp_path):
    run(scenarios.in_turn, 3, tmp_path, *TRAINING)


def test_one_rank_exchanges_through_its_devices_backend(hardware, one_rank):
    def making(tables, **options):
        return lambda: Model(tables, device=hardware, **options)

    dense, cached = models.dense_tables(), models.cached_tables()
    clipped = {"passes": 2, "step": models.clipped_step}
    quiet = {"passes": 2, "no_sync": scenarios.without_sync}
    for tables in (dense, cached):
        compare(making(tables), **clipped)
        compare(making(tables, pooling="max"), fuses_first=True, **clipped)
        compare(making(tables, weighs=True), wrap=replicate, **quiet)
        compare(making(tables), lambda bags: optim.SGD(bags, lr=0.1, in_backward=True))
        step = scenarios.clipped_beside_shards
        compare(making(tables), wrap=scenarios.with_fsdp, step=step, **quiet)

    wrapped = DistributedDataParallel(model := making(dense)())
    optimizer = optim.SGD(model.bags)
    with pytest.raises(IndexError, match="id 30 "):
        wrapped([[[30], [], []]]).backward()
    assert not optimizer.has_gradients()


def test_one_rank_takes_sparse_gradients(hardware, one_rank):
    scenarios.sparse_gradients_are_averaged(hardware)


def test_one_rank_takes_fbgemms_modules(hardware, one_rank):
    scenarios.fbgemms_modules_stay_in_step(hardware)


def test_replicate_tables_needs_a_module_with_tables():
    with pytest.raises(ValueError, match="this Linear has no kernelgen tables"):
        replicate_tables(nn.Linear(1, 1))
    with pytest.raises(TypeError, match="takes a module, got list"):
        replicate_tables([torch.ones(1)])
