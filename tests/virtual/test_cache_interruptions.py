"""A signal or an error in a lookup, a prefetch or a step costs no row, and trains no other."""

import signal
import threading
import time
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kernelgen import BackendType, EmbeddingBags, HostTable, VirtualTable, optim
from kernelgen.virtual.aside import Aside
from kernelgen.virtual.room import Room
from kernelgen.virtual.slab import Slab
from tests.contracts.test_interruption import Interruption, interrupt, run_disturbed
from tests.virtual.rig import (
    IDS,
    assert_same,
    batch_for,
    contents,
    expected_after,
    gradient_for,
    train,
    trained,
)
from tests.virtual.test_training import Twins

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def press_ctrl_c():
    previous = signal.signal(signal.SIGINT, interrupt)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def mirrored(monkeypatch):
    """The CPU then has a second copy of each slab, as an Ascend chip does."""
    monkeypatch.setattr("kernelgen.virtual.slabs.OPERATOR", SimpleNamespace(backends=()))


def test_a_prefetch_after_a_lookup_that_was_cut_short_spoils_no_step(monkeypatch):
    twins, offsets = Twins([HostTable(len(IDS), 8, cache_rows=40)], "cpu"), torch.tensor([0, 1])
    twins.backward(twins.forward(0), 0)
    with monkeypatch.context() as patch, pytest.raises(Interruption):
        patch.setattr(Room, "wait", interrupt)
        twins.cached(torch.tensor([0]), offsets)
    twins.cached.prefetch(torch.arange(360, 399), offsets * 39)
    twins.cached.statistics()  # it waits for the prefetch
    twins.step()
    twins.check()


@pytest.mark.parametrize("call", ["forward", "prefetch"])
def test_a_signal_between_backward_and_the_step(mirrored, press_ctrl_c, call):
    twins = Twins([VirtualTable(8, cache_rows=40)], "cpu")
    for point in count(step=5):
        twins.backward(twins.forward(point), point)
        other, large = twins.batch(point + 1)[::2], twins.batch(point + 2, bags=30)[::2]
        action = getattr(twins.cached, call)
        place = run_disturbed(lambda: action(*other), point, press_ctrl_c)  # noqa: B023
        twins.cached.prefetch(*large)
        twins.step()
        twins.forward(point + 1)
        if place is None:
            break
    twins.check()


@pytest.mark.parametrize("moment", ["start", "join"])
def test_a_prefetchs_thread_is_waited_for_after_a_signal(press_ctrl_c, moment):
    aside, is_joining, done = Aside(torch.device("cpu"), False), threading.Event(), []

    def work():
        if moment == "join":
            is_joining.wait()
            time.sleep(0.02)
        press_ctrl_c()
        time.sleep(0.05)
        done.append(True)

    with pytest.raises(Interruption):
        aside.start(work, needs_thread=True)
        is_joining.set()
        aside.join()
    aside.join()
    assert done


def test_rows_that_did_not_reach_a_mirror_are_sent_again(mirrored, monkeypatch):
    twins = Twins([VirtualTable(8, cache_rows=100)], "cpu")
    twins.run(range(20))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Slab, "push", Mock(side_effect=MemoryError))
        twins.forward(20)
    twins.run(range(20, 23))


def test_a_host_cache_that_fails_to_keep_a_row_does_not_hide_it(hardware, places, monkeypatch):
    table = places.table(BackendType.DRAM_SSD, cache_rows=30, device_rows=6)
    twins = Twins([table], hardware, written=len(IDS))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Slab, "write", Mock(side_effect=MemoryError))
        twins.forward(0)
    twins.run(range(2))
    twins.cached.close()


def test_an_optimizer_is_attached_after_a_prefetch_has_ended(hardware, places, monkeypatch):
    table = places.table(BackendType.DRAM_SSD, cache_rows=60, device_rows=10)
    bags = EmbeddingBags([table], device=hardware)
    rows, events = bags.virtual_table("t"), []

    def noting(name, function, seconds=0):
        return lambda *given: (time.sleep(seconds), events.append(name), function(*given))[-1]

    store = rows.cache.member.behind
    monkeypatch.setattr(store, "start_fetch", noting("fetch", store.start_fetch, 0.1))
    monkeypatch.setattr(store, "set_layout", noting("layout", store.set_layout))
    bags.prefetch(*batch_for(bags, 0))
    optim.RowwiseAdagrad(bags)
    assert events == ["fetch", "layout"]
    bags.close()


@pytest.mark.parametrize(
    "reading", [OSError("no time"), float("nan"), time.time_ns()], ids=["raises", "nan", "ns"]
)
def test_a_clock_that_fails_leaves_the_step_to_be_made(hardware, reading):
    clock = Mock(return_value=5.0)
    bags, optimizer = trained([VirtualTable(8, "t", cache_rows=9, clock=clock)], [0], hardware)
    output = bags(*batch_for(bags, 1))
    output.backward(gradient_for(output, 1))
    clock.side_effect = [reading] * 2
    with pytest.raises((OSError, ValueError), match=r"no time|clock must give seconds"):
        optimizer.step()
    clock.side_effect = None
    optimizer.step()
    train(bags, optimizer, range(2, 4))
    assert_same(contents(bags), expected_after(range(4), device=hardware))
