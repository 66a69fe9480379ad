"""Copies and checkpoints go on to the same bits as the original."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, HostTable, Table, optim
from tests.contracts.comparing import assert_same_bits, assert_same_state, differences
from tests.contracts.subjects import subjects

STATEFUL = subjects(lambda kind: kind.has_state)


def through_torch_save(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


COPIERS = pytest.mark.parametrize("copier", [copy.deepcopy, through_pickle, through_torch_save])


@COPIERS
@STATEFUL
def test_a_copy_goes_on_alike_and_apart(kind, hardware, copier):
    original = kind(hardware).train(range(2))
    before, copied = original.state(), copier(original)  # its module and optimizer, together
    assert_same_state(copied.state(), before)
    after = copied.train(range(2, 4)).state()
    copied.fill(seed=1)
    assert_same_state(original.state(), before)
    assert_same_state(original.train(range(2, 4)).state(), after)


@COPIERS
@subjects(lambda kind: kind.trains)
def test_a_module_can_be_copied_between_backward_and_the_step(kind, hardware, copier):
    subject = kind(hardware)
    subject.loss(subject.inputs(0)).backward()
    assert_same_bits(subject.serve(1, copier(subject.module)), subject.serve(1))
    subject.step()
    assert_same_state(subject.state(), kind(hardware).train([0]).state())


@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
@STATEFUL
def test_a_checkpoint_resumes_over_other_state(kind, hardware, assign):
    original, resumed = kind(hardware).train(range(2)), kind(hardware, seed=1).train([7])
    assert differences(resumed.state(), original.state())
    saved = through_torch_save(original.checkpoint(), weights_only=True)
    resumed.module.load_state_dict(saved.pop("module"), assign=assign)
    if assign:  # as with any module of torch's, an optimizer holds the parameters of before
        resumed.optimizer = resumed.new_optimizer(seed=1)
    resumed.load(saved)
    assert_same_state(resumed.train(range(2, 4)).state(), original.train(range(2, 4)).state())


@STATEFUL
def test_taking_a_checkpoint_changes_nothing(kind, hardware):
    subject = kind(hardware)
    for seed in range(3):
        subject.train([seed]).checkpoint()
    assert_same_state(subject.state(), kind(hardware).train(range(3)).state())


@STATEFUL
def test_a_checkpoint_with_any_table_cut_short_loads_nothing(kind, hardware):
    subject, saved = kind(hardware), kind(hardware, seed=1).train([7]).module.state_dict()
    before = subject.state()
    tables = [key for key, values in saved.items() if "weight" in key and values.numel() > 100]
    assert tables
    for key in tables:
        with pytest.raises((RuntimeError, ValueError), match="weight"):
            subject.module.load_state_dict(saved | {key: saved[key][:-1]})
        assert_same_state(subject.state(), before)


@pytest.fixture
def swapping_parameters():
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(before)


@STATEFUL
def test_loading_and_moving_when_torch_swaps_parameters(kind, hardware, request):
    original = kind(hardware).train(range(2))
    saved = through_torch_save(original.checkpoint())
    expected = original.train(range(2, 4)).state()
    request.getfixturevalue("swapping_parameters")
    resumed = kind(hardware, seed=1)
    resumed.load(saved)
    resumed.module.to(hardware)
    assert_same_state(resumed.train(range(2, 4)).state(), expected)


@COPIERS
@STATEFUL
def test_a_copy_of_a_module_that_was_compiled_in_place_reads_its_own_state(kind, hardware, copier):
    subject = kind(hardware)
    expected = subject.serve(0)
    subject.module.compile(backend="eager")
    copied = copier(subject.module)
    subject.fill(seed=1)
    assert_same_bits(subject.serve(0, copied), expected)


def test_a_state_dict_outlives_the_sharing_of_a_host_table():
    bags = EmbeddingBags([HostTable(4096, 64, "a")])
    saved, expected = bags.state_dict(), bags.weights[0].clone()
    bags.weight.a.share_memory_()
    assert torch.equal(saved["weight.a"], expected)


def test_an_assigned_table_outlives_the_sharing_of_its_source():
    source, bags = nn.Embedding(4096, 64), EmbeddingBags([Table(4096, 64, "a")], device="meta")
    bags.load_state_dict({"weight.a": source.weight.detach()}, assign=True)
    saved = bags.state_dict()
    source.share_memory()
    assert bags.weights[0].data_ptr() == saved["weight.a"].data_ptr() == source.weight.data_ptr()
    assert torch.equal(bags(torch.tensor([7]), torch.arange(2))[0], source.weight[7])


def test_fused_tables_that_are_sent_to_another_process_stay_shared():
    bags = EmbeddingBags([Table(8, 4), Table(8, 4)]).share_memory()
    sent = ForkingPickler.dumps((bags, optim.SGD(bags, lr=1.0)))
    received, optimizer = pickle.loads(sent)
    expected = torch.stack(bags.weights)
    received(torch.tensor([1, 1]), torch.arange(3)).sum().backward()
    optimizer.step()
    expected[:, 1] -= 1
    assert torch.equal(torch.stack(bags.weights), expected)


def test_what_is_added_to_a_module_moves_with_its_tables(hardware):
    bags = EmbeddingBags([Table(8, 4)])
    bags.head, bags.scale = nn.Linear(4, 1), nn.Buffer(torch.ones(4))
    saved = bags.to(hardware, torch.float16).state_dict()
    assert {(each.dtype, each.device) for each in saved.values()} == {(torch.float16, bags.device)}
