"""The public members of FBGEMM's training modules are here, or else belong to its machinery."""

import logging
import re
import warnings
from itertools import product

import pytest
import torch

from kernelgen import fbgemm
from tests.fbgemm.peer import assert_close, placed, real, twins
from tests.fbgemm.small_modules import assert_same, split, train

CPU = torch.device("cpu")
TRAINING = "SplitTableBatchedEmbeddingBagsCodegen"
# The manual lists these kinds as absent.
MACHINERY = {
    "its cache": r"lxu_.*|cache_(hash_size_cumsum|index_table_map)|total_cache_.*|max_D_cache"
    r"|lock_cache_line|timestep.*|.*prefetch(_passes|_depth|_stream|ed_info_list)|use_uniq_.*",
    "its reports": r".*_timer|last_.*|.*breakdown.*|stats_reporter|should_log|tbe_input_.*",
    "its kernels' arguments": r"prepare_inputs|info_B_.*|learning_rate_tensor|placeholder_.*"
    r"|bounds_check_version|is_experimental|use_homogeneous_placements|int8_emb_row_dim_offset",
    "what is refused": r"res_.*|raw_embedding_stream|writeback_hook",
    "states that the optimizer lacks": r"(momentum2|prev_iter|row_counter)_.*",
}
DESCRIPTIONS = (
    "cache_algorithm embedding_table_index_type gather_uvm_cache_stats gwd_lower_bound "
    "gwd_start_iter logging_table_name record_cache_metrics step use_rowwise_bias_correction"
)


def test_no_other_member_is_absent():
    options = {
        "embedding_specs": placed(real, [(9, 4), (5, 8)], CPU),
        "optimizer": real.OptimType.EXACT_ROWWISE_ADAGRAD,
        "table_names": ["b", "a"],
    }
    training = twins(TRAINING, options)
    dense = twins(
        "DenseTableBatchedEmbeddingBagsCodegen", {"embedding_specs": [(9, 4)], "use_cpu": True}
    )
    excused = "|".join(("_.*", *MACHINERY.values()))
    for ours, theirs in (training, dense):
        assert [n for n in dir(theirs) if not (re.fullmatch(excused, n) or hasattr(ours, n))] == []
        assert ours.total_hash_size_bits == theirs.total_hash_size_bits
    for module in training:
        module(torch.tensor([1]), torch.tensor([0, 1, 1]))
    for name in DESCRIPTIONS.split():
        assert getattr(training[0], name) == getattr(training[1], name), name


def test_global_decay_is_described_as_it_is_now():
    decay = fbgemm.GlobalWeightDecayDefinition(start_iter=3, lower_bound=0.5)
    module = split(
        optimizer="EXACT_ROWWISE_ADAGRAD",
        weight_decay_mode="DECOUPLE_GLOBAL",
        global_weight_decay=decay,
    )
    module.update_hyper_parameters({"lower_bound": 0.25})
    assert (module.gwd_start_iter, module.gwd_lower_bound) == (3, 0.25)


def test_a_log_tells_modules_apart(caplog):
    first, second = split(), split()
    with caplog.at_level(logging.INFO):
        first.log("100%")
    assert caplog.messages == [f"[TBE={first.uuid}] 100%"] and first.uuid != second.uuid


@pytest.mark.parametrize("step_mode", [0, 2])
@pytest.mark.parametrize("method", ["ema_inplace", "ensemble_and_swap"])
def test_an_average_by_hand_is_fbgemms(method, step_mode):
    """FBGEMM has these optimizers on a GPU only, so its method is run on one of our modules."""
    ours, theirs = (split(optimizer="ENSEMBLE_ROWWISE_ADAGRAD") for _ in range(2))
    mode = {"step_ema": 2, "step_swap": 3, "step_start": 3, "step_ema_coef": 0.75}
    for step in range(1, 8):
        for module, kind in ((ours, type(ours)), (theirs, getattr(real, TRAINING))):
            module.set_optimizer_step(step)
            module.split_embedding_weights()[1].add_(step).sin_()
            getattr(kind, method)(module, mode | {"step_mode": step_mode})
        assert_close(ours.split_embedding_weights(), theirs.split_embedding_weights())
        assert_close(ours.split_optimizer_states(), theirs.split_optimizer_states())


def test_an_assignment_takes_effect_or_is_refused():
    options = {"embedding_specs": placed(real, [(9, 4)], CPU)}
    modules = twins(TRAINING, options | {"optimizer": real.OptimType.EXACT_ADAGRAD})
    for module in modules:
        module.split_embedding_weights()[0].fill_(1)
        module.optimizer_args = module.optimizer_args._replace(eps=3.0)
        module(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
    assert_close(*(each.split_embedding_weights() for each in modules))
    ours = modules[0]
    ours.iter, ours.output_dtype = torch.tensor([7]), ours.output_dtype
    assert ours.fused.step_count == 7
    with pytest.raises(NotImplementedError, match="stochastic_rounding"):
        ours.optimizer_args = ours.optimizer_args._replace(eps=1.0, stochastic_rounding=False)
    assert ours.optimizer_args.eps == 3
    with pytest.raises(AttributeError, match="set_learning_rate"):
        ours.learning_rate_tensor = torch.tensor(0.5)
    dense = fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(9, 4)], use_cpu=True)
    for module, name in product((ours, dense), ("pooling_mode", "output_dtype")):
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(module, name, 1)
    assert ours.half().weights_precision is dense.half().weights_precision is fbgemm.SparseType.FP16


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
@pytest.mark.parametrize("mode", ["NONE", "L2"])
def test_a_later_weight_decay_acts_as_it_would_have_from_the_start(optimizer, mode):
    options = {"optimizer": optimizer, "weight_decay_mode": mode}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        later, first = split(**options), split(**options, weight_decay=0.5)
    later.update_hyper_parameters({"weight_decay": 0.5})
    train([later, first])
    assert_same(later, first)


def test_the_helpers_of_the_enums_answer_as_fbgemms_do():
    for name in ("DEFAULT_SCALE_BIAS_SIZE_IN_BYTES", "ELEMENT_SIZE", "INT8_EMB_ROW_DIM_OFFSET"):
        assert getattr(fbgemm, name) == getattr(real, name)
    assert fbgemm.EmbeddingSpecInfo.__members__ == real.EmbeddingSpecInfo.__members__
    assert fbgemm.EmbeddingLocation.str_values() == real.EmbeddingLocation.str_values()
    for case in product((CPU, torch.device("cuda")), (0, 0.5, 1)):
        assert fbgemm.get_new_embedding_location(*case) == real.get_new_embedding_location(*case)
    for kind, key in product(("FP8", "INT8"), ("exponent_bits", "exponent_bias", "max_position")):
        ours, theirs = (each.SparseType[kind].default_config() for each in (fbgemm, real))
        assert ours.get(key) == theirs.get(key)
