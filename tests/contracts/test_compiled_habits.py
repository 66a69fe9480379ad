"""A fused table's gradient stays right when `torch.compile` meets the code that handles it."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.contracts.twins import TABLES, Ours, Twin, assert_alike, assert_like_torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(run, function):
    return torch.compile(function, backend="aot_eager") if isinstance(run, Ours) else function


@pytest.mark.parametrize("table", TABLES)
def test_a_whole_step(hardware, table):
    def habit(run):
        def step(first, second):
            run.head(run.look_up(first)).sum().backward()
            run.model.zero_grad()
            run.head(run.look_up(second)).sin().sum().backward()
            for parameter in run.tables:
                parameter.grad.mul_(0.5)
            norm = clip_grad_norm_(run.model.parameters(), 0.5)
            run.step()
            return norm

        return [compiled(run, step)(run.ids(seed), run.ids(seed + 5)) for seed in range(2)]

    assert_like_torch(habit, hardware, table)


def test_a_whole_step_with_an_update_in_backward(hardware):
    ours, twin = Ours(hardware, in_backward=True), Twin(hardware)
    step = compiled(ours, lambda ids: ours.head(ours.look_up(ids)).sin().sum().backward())
    for seed in range(2):
        step(ours.ids(seed))
        ours.step()
    twin.train(range(2))
    assert_alike(ours, twin)


def test_a_compiled_optimizer_passes_over_the_tables(hardware):
    def habit(run):
        optimizer = run.optimizer_of_everything(torch.optim.Adam)
        step = compiled(run, lambda: optimizer.step())
        for seed in range(2):
            run.loss(seed).backward()
            step()
            optimizer.zero_grad()
            run.fused.step()
            run.fused.zero_grad()

    assert_like_torch(habit, hardware)


def test_a_tied_head_in_one_graph(hardware):
    def habit(run):
        table = run.tables[0]

        def loss(ids):
            return (run.look_up(ids)[:, : table.shape[1]] @ table.T).sin().sum() / 8

        if isinstance(run, Ours):
            loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
        for seed in range(2):
            loss(run.ids(seed)).backward()
            run.step()

    assert_like_torch(habit, hardware)


def test_a_compiled_read_of_a_host_table_is_current(hardware):
    run = Ours(hardware, table="host")
    table = run.tables[0]
    read = compiled(run, lambda: table * 1)
    for seed in range(2):
        run.train([seed])
        assert torch.equal(read(), run.rows()[0])
