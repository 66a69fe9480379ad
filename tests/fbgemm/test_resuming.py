"""A run that resumes from a checkpoint gives the bits of one that was never interrupted."""

import copy
from functools import partial

import pytest
import torch

from kernelgen import fbgemm
from kernelgen.fbgemm import OptimType, SparseType
from tests.fbgemm.small_modules import RESUMED_OPTIONS, split
from tests.quantized.oracle import sample

PROGRESS = ("iter", "rounding_seed", "last_sweep", "largest_counter")


def batch(step, device):
    torch.manual_seed(step)
    return sample([9, 30], 4, device)


def run(module, steps):
    for step in steps:
        module(*batch(step, module.current_device)).sin().sum().backward()


def held_by(module):
    return module.split_embedding_weights(), module.split_optimizer_states()


def through_the_adapter(module, resumed):
    resumed.load_state_dict(copy.deepcopy(module.state_dict()))


def natively(module, resumed):
    resumed.bags.load_state_dict(module.bags.state_dict())
    resumed.fused.load_state_dict(module.fused.state_dict())


@pytest.mark.parametrize("load", [through_the_adapter, natively])
@pytest.mark.parametrize("options", RESUMED_OPTIONS)
@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING"])
def test_a_resumed_run_has_the_same_bits(hardware, location, options, load):
    make = partial(split, hardware, ("DEVICE", location), **RESUMED_OPTIONS[options])
    torch.manual_seed(1)
    module = make()
    run(module, range(5))
    module(*batch(5, hardware))  # it sweeps, and then its update never comes
    torch.manual_seed(2)
    resumed = make()
    load(module, resumed)
    for each in (module, resumed):
        run(each, range(5, 9))
    torch.testing.assert_close(held_by(resumed), held_by(module), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "ADAM"])
def test_only_what_an_update_needs_is_added_to_fbgemms_keys(optimizer):
    full, half = (
        split(optimizer=OptimType[optimizer], weights_precision=each)
        for each in (SparseType.FP32, SparseType.FP16)
    )
    assert full.state_dict().keys() & PROGRESS == ({"iter"} if optimizer == "ADAM" else set())
    assert half.state_dict().keys() & PROGRESS == {"iter", "rounding_seed"}
    assert full.load_state_dict(half.state_dict()) == half.load_state_dict(full.state_dict())


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_checkpoint_with_no_progress_loads(is_partial):
    """A partial load in place leaves a new module's own values under the keys that it lacks."""
    module, resumed = (split(**RESUMED_OPTIONS["counter"]) for _ in range(2))
    run(module, range(4))
    saved = {key: value for key, value in module.state_dict().items() if key not in PROGRESS}
    resumed.load_state_dict((resumed.state_dict() if is_partial else {}) | saved)
    assert resumed.iter == 4
    assert resumed.state_dict()["max_counter"] == saved["max_counter"] > 1


def test_progress_of_another_shape_is_refused_before_anything_is_loaded():
    module = split(optimizer=fbgemm.OptimType.EMAINPLACE_ROWWISE_ADAGRAD)
    saved = copy.deepcopy(module.state_dict()) | {"last_sweep": torch.zeros(3)}
    saved["weights_dev"].zero_()
    with pytest.raises(RuntimeError, match="last_sweep"):
        module.load_state_dict(saved)
    assert module.weights_dev.any()
