"""What a call needed is freed when torch's own modules would free it."""

import gc
import weakref

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim
from tests.contracts.memory import allocating_less_than, bytes_in_use
from tests.contracts.subjects import subjects

MIB = 2**20


@subjects(lambda kind: kind.trains)
def test_a_loss_that_is_kept_does_not_keep_its_ids(kind, hardware):
    def step():
        indices = torch.arange(2**17, device=hardware) % 200  # 1 MiB
        offsets = torch.tensor([0, 0, 0, len(indices)], device=hardware)
        loss = subject.loss({"indices": indices, "offsets": offsets})
        loss.backward()
        subject.step()
        return loss

    subject = kind(hardware)
    losses = [step() for _ in range(3)]
    before = bytes_in_use(hardware)
    losses += [step() for _ in range(16)]
    assert bytes_in_use(hardware) - before < 4 * MIB


@subjects(lambda kind: kind.has_state)
def test_a_module_that_is_dropped_is_freed(kind, hardware):
    subject = kind(hardware).train([0])
    if kind.trains:
        subject.loss(subject.inputs(1)).backward()
    watched = [weakref.ref(each) for each in (subject.module, *subject.module.parameters())]
    del subject
    gc.collect()
    assert [each() for each in watched if each() is not None] == []


def test_a_dense_gradient_that_was_cleared_makes_room_for_the_next(hardware):
    bags, ids = EmbeddingBags([Table(2**18, 16)], device=hardware), torch.arange(2, device=hardware)
    before, kept = bytes_in_use(hardware), []
    for _ in range(3):
        bags.zero_grad()
        bags(ids[:1], ids).sum().backward()
    assert 16 * MIB <= bytes_in_use(hardware) - before < 24 * MIB
    for factor in (2, 3):  # one that is still held is not reused
        bags.zero_grad()
        (factor * bags(ids[:1], ids)).sum().backward()
        kept.append(bags.weight.table0.grad[0])
    assert [each.unique().tolist() for each in kept] == [[2], [3]]
    del bags, kept
    assert bytes_in_use(hardware) - before < 8 * MIB


@pytest.mark.parametrize("order", [2, 1, float("inf")])
def test_scaling_and_clipping_make_no_dense_gradient(hardware, order):
    def step():
        scaler.scale(bags(ids[:1], ids).sum()).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(bags.parameters(), 0.5, order)
        scaler.step(optimizer)
        scaler.update()
        return norm.item()

    bags = EmbeddingBags([Table(2**20, 32)], device="meta").to_empty(device=hardware)  # 128 MiB
    optimizer, ids = optim.SGD(bags), torch.arange(2, device=hardware)
    scaler = torch.amp.GradScaler(hardware.type)
    step()
    with allocating_less_than(32 * MIB, hardware):
        assert step() == pytest.approx(32 ** (1 / order))
