"""`set_state_dict` still walks a model as `torch_compat.walks` expects."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from kernelgen.torch_compat.modules import StoringModule
from kernelgen.torch_compat.walks import KEY_LISTER, walker


class Counter(StoringModule):
    def __init__(self, count):
        super().__init__()
        self.count, self.walkers = count, set()

    def named_children(self):
        self.walkers.add(walker())
        return super().named_children()

    def further_keys(self):
        return ["count"]

    def save_tensors(self, saved, prefix, keep_vars):
        saved[f"{prefix}count"] = torch.tensor([self.count])

    def load_tensors(self, loading):
        if (key := f"{loading.prefix}count") in loading.saved:
            self.count = int(loading.saved.pop(key))
        else:
            loading.missing.append(key)


def wrapped(counter):
    return torch.compile(nn.Sequential(counter, nn.Linear(1, 1)), backend="eager")


def test_a_walk_names_who_began_it():
    model = nn.Sequential(counter := Counter(1))
    next(counter.children(), None)
    assert counter.walkers == {(__name__, "test_a_walk_names_who_began_it")}
    set_model_state_dict(model, model.state_dict())
    assert KEY_LISTER in counter.walkers


@pytest.mark.parametrize("is_full", [False, True])
def test_a_further_key_passes_through_a_wrapper_and_is_no_buffer(is_full):
    model, options = wrapped(counter := Counter(1)), StateDictOptions(full_state_dict=is_full)
    set_model_state_dict(model, get_model_state_dict(wrapped(Counter(7))), options=options)
    assert counter.count == 7 and not [*model.buffers(), *counter.named_buffers()]


@pytest.mark.parametrize("is_full", [False, True])
def test_a_further_key_that_the_checkpoint_lacks_is_missing(is_full):
    model = wrapped(counter := Counter(7))
    options = StateDictOptions(full_state_dict=is_full, strict=False)
    found = set_model_state_dict(model, {"1.bias": torch.ones(1)}, options=options)
    assert counter.count == 7 and "_orig_mod.0.count" in found.missing_keys
