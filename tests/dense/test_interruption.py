"""A step or a load reaches all the tables and dense parameters, or none of them."""

import copy
from functools import partial
from itertools import count

import pytest
import torch

from kernelgen import optim
from tests.contracts.comparing import snapshot
from tests.contracts.test_interruption import assert_whole, interrupt, run_disturbed
from tests.dense.test_protocol import Model, train

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def run_of(device, has_tables, steps=1):
    """Its dense parameters have two types, and so two launches."""
    torch.manual_seed(0)
    model = Model(device)
    model.bags.requires_grad_(has_tables)
    model.head.register_parameter("gain", torch.nn.Parameter(model.head.bias.detach().bfloat16()))
    model.head.register_forward_hook(lambda head, _, output: output * head.gain)
    optimizer = optim.Adam((model if has_tables else model.head).parameters(), seed=steps)
    train(model, optimizer, steps)
    return model, optimizer


def state_of(run):
    return snapshot([part.state_dict() for part in run])


@pytest.mark.parametrize("has_tables", [False, True])
def test_a_step(hardware, has_tables):
    run, twin = run_of(hardware, has_tables), run_of(hardware, has_tables)
    model, optimizer = run
    for point in count(step=2):
        before = state_of(twin)
        train(*twin)
        model().backward()
        place = run_disturbed(optimizer.step, point, interrupt)
        assert_whole(found := state_of(run), before, state_of(twin), place)
        if place is None:
            break
        if found == before:
            optimizer.step()
        optimizer.zero_grad()


def test_a_load(hardware):
    (_, optimizer), (_, other) = run_of(hardware, False), run_of(hardware, False, steps=2)
    old, new = (copy.deepcopy(each.state_dict()) for each in (optimizer, other))
    for point in count(step=3):
        place = run_disturbed(partial(optimizer.load_state_dict, new), point, interrupt)
        assert_whole(snapshot(optimizer.state_dict()), snapshot(old), snapshot(new), place)
        if place is None:
            break
        optimizer.load_state_dict(old)
