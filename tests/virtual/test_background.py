"""The queue in front of a store."""

import random
import threading

import pytest
import torch

from kernelgen.stores.background import Background
from kernelgen.stores.base import Store
from kernelgen.stores.manifest import StoreFull
from kernelgen.stores.records import WEIGHTS, Field, RecordLayout


class Plain(Store):
    layout = RecordLayout(Field(WEIGHTS, torch.float32, (2,)))

    def __init__(self):
        self.records, self.is_full, self.may_write = self.layout.blank(40), False, threading.Event()
        self.may_write.set()

    def get(self, ids):
        return self.records[ids]

    def put(self, ids, records):
        assert self.may_write.wait(20)
        if self.is_full:
            raise StoreFull("no room")
        self.records[ids] = records

    def erase(self, ids):
        self.put(ids, 0)

    def ids(self, first, last):
        raise NotImplementedError


def filled(ids, value):
    return Plain.layout.blank(len(ids)) + value


@pytest.mark.parametrize("seed", range(4))
def test_a_fetch_sees_every_earlier_write(seed):
    choices, background, expected = random.Random(seed), Background(Plain()), Plain()
    ids = torch.arange(3)
    for turn in range(1, 1500):
        if choices.random() < 0.7:
            ids = torch.tensor(sorted(choices.sample(range(40), choices.randint(1, 12))))
        match choices.choice(["put", "put", "erase", "fetch", "fetch"]):
            case "put":
                background.put(ids, filled(ids, turn))
                expected.put(ids, filled(ids, turn))
            case "erase":
                background.erase(ids)
                expected.erase(ids)
            case "fetch":
                found = background.fetch(ids)
                assert torch.equal(found, expected.get(ids))
                found.fill_(-1)


def test_a_full_store_keeps_its_writes_queued_in_order():
    background, ids = Background(store := Plain()), torch.arange(4)
    store.is_full = True
    for value in range(1, 30):
        background.put(ids, filled(ids, value))
    background.erase(ids[:2])
    for call in (background.wait_for_room, lambda: background.get(ids)):
        with pytest.raises(StoreFull):
            call()
    store.is_full = False
    background.wait_for_room()
    assert background.get(ids)[:, 0].tolist() == [0, 0, 29, 29]


def test_a_fetch_of_queued_rows_does_not_wait_for_their_write():
    background, ids = Background(store := Plain()), torch.arange(6)
    background.put(ids, filled(ids, 1))
    background.get(ids)
    store.may_write.clear()
    background.put(ids[3:], filled(ids[3:], 2))
    assert background.fetch(ids[4:])[:, 0].tolist() == [2, 2]
    assert store.records[5, 0] == 1
    store.may_write.set()


def test_calls_work_once_python_has_stopped_the_thread():
    background, ids = Background(store := Plain()), torch.arange(2)
    background._thread.shutdown()
    background.put(ids, filled(ids, 7))
    background.flush()
    assert store.records[:3, 0].tolist() == [7, 7, 0]
