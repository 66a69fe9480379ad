"""Changes, the file, and what is left after any failure."""

import copy
import errno
import os
import pickle
import struct
import threading
import zlib
from contextlib import suppress

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, StoreError, Table, VirtualTable
from kernelgen.quantized import ServingBags, quantize
from kernelgen.quantized.serving import changes as spooling
from kernelgen.quantized.serving import image
from tests.processes import run_python
from tests.serving.rig import Model, changes, one_each, random_ids


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a folder" / "the rows"


@pytest.mark.parametrize("in_file", [False, True])
def test_churn_and_growth_agree_with_a_dict(path, in_file):
    model, editions = Model(0, dim=256, path=path if in_file else None), set()
    for step in range(40):
        model.step(new=step % 7 * 5, updated=4 * step, deleted=step % 11)
        assert model.is_served_by(model.served)
        editions.add(model.served.engine.image.header.edition)
    assert 3 < len(editions) < 20
    ids = sorted(model.seen)
    assert model.served.has_rows("user", ids).tolist() == [each in model.rows for each in ids]
    assert not in_file or model.is_served_by(ServingBags(path))


@pytest.mark.parametrize("stride", [1, 2**20, 2**32, 2**45])
def test_ids_in_a_pattern(stride):
    bags, ids = EmbeddingBags([VirtualTable(1)]), (torch.arange(200_000) - 999) * stride
    bags.virtual_table(0).write(ids, torch.arange(200_000.0)[:, None])
    assert torch.equal(quantize(bags, "fp32")(*one_each(ids))[:, 0], torch.arange(200_000.0))


def test_the_last_change_to_an_id_counts(path, monkeypatch):
    monkeypatch.setattr(spooling, "CHUNK_BYTES", 64)  # so that they wait in a file
    model = Model(path=path)
    for since, count in (("0", 40), ("1", 400)):
        ids = random_ids(count)
        stream = [changes(ids), changes(ids[:9], deleted=ids[9:30]), changes(ids[[20, 20, 3]])]
        model.served.apply({0: iter(stream)}, since=since, until="1")
        for each in stream:
            model.record(each)
        assert model.is_served_by(model.served)


def broken_stream():
    yield changes([1, 2])
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "given, since, error, message",
    [
        ({"user": []}, "other", ValueError, "follow commit 'other', but the tables are at '0'"),
        ({"user": []}, 0, TypeError, "needs since="),
        ({}, "0", ValueError, "leave out table 'user'"),
        ({"item": []}, "0", ValueError, "no table 'item'"),
        ([], "0", TypeError, "must map tables"),
        ({"user": [3]}, "0", TypeError, "takes Changes"),
        ({"user": changes([1], torch.zeros(1, 9))}, "0", ValueError, r"must be \[1, 8\]"),
        ({"user": broken_stream()}, "0", KeyboardInterrupt, None),
    ],
)
def test_bad_changes_leave_no_trace(path, given, since, error, message):
    model = Model(path=path)
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        model.served.apply(given, since=since, until="1")
    assert path.read_bytes() == before and model.is_served_by(model.served)


def test_a_value_that_does_not_fit_names_its_table():
    served = quantize(EmbeddingBags([VirtualTable(2, "user")]))
    with pytest.raises(ValueError, match="table 'user': int8 cannot hold"):
        served.apply({0: changes([1], torch.tensor([[0, torch.nan]]))}, since=None, until="1")


@pytest.mark.parametrize("new", [5, 1000], ids=["appended", "rewritten"])
def test_a_failure_of_any_write_leaves_one_commit_or_the_other(tmp_path, monkeypatch, new):
    calls, outcomes = [0], set()

    def failing(function):
        def call(*arguments):
            calls[0] -= 1
            if calls[0] == 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call

    for name in ("fdatasync", "fsync", "pwrite", "posix_fallocate", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for turn in range(1, 9):
        model = Model(path=(path := tmp_path / str(turn)))
        model.step()
        change, calls[0] = model.draw(new), turn
        with suppress(StoreError):
            model.served.apply({"user": change}, since="1", until="next")
        calls[0] = 0
        outcomes.add(commit := ServingBags(path).current_commit)
        if commit == "1":
            assert model.is_served_by(ServingBags(path)) and model.is_served_by(model.served)
            model.served.apply({"user": change}, since="1", until="next")
        model.record(change)
        assert model.is_served_by(ServingBags(path)) and model.is_served_by(model.served)
    assert outcomes == {"1", "next"}


KILLED = """
import os, signal, sys, torch
from kernelgen.quantized import ServingBags
from tests.serving.rig import changes

for turn, path in enumerate(sys.argv[2:]):
    served = ServingBags(path)
    if not (child := os.fork()):
        left, sync = iter(range(turn % 4, -1, -1)), os.fdatasync
        os.fdatasync = lambda file: sync(file) if next(left, 1) else os.kill(os.getpid(), 9)
        ids = torch.load(sys.argv[1])[: 50 if turn < 4 else None]
        served.apply({0: changes(ids, torch.ones(len(ids), 8))}, since="0", until="next")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_kill_leaves_one_commit_or_the_other(tmp_path):
    model, paths = Model(), [tmp_path / str(turn) for turn in range(6)]
    ids = torch.cat([torch.tensor(sorted(model.seen)[:40]), random_ids(1000)])
    torch.save(ids, tmp_path / "ids")
    for path in paths:
        model.served.save(path)
    codes = run_python("-c", KILLED, tmp_path / "ids", *paths, OMP_NUM_THREADS="1")
    assert codes.split()[-6:] == ["-9"] * 6
    model.seen |= set(ids.tolist())
    opened = [ServingBags(path) for path in paths]
    assert [each.current_commit for each in opened] == ["0", "0", "0", "next", "0", "0"]
    assert opened[2].engine.image.header.is_unfinished
    for served in opened:
        if served.current_commit == "0":
            assert model.is_served_by(served)
            served.apply({0: changes(ids[:50], torch.ones(50, 8))}, since="0", until="next")
        rows = model.rows | dict.fromkeys(ids[:50].tolist(), torch.ones(8))
        assert model.is_served_by(ServingBags(served.path), rows)


def test_lookups_see_whole_changes(hardware, path):
    """Every change writes its own number to all rows, and adds some."""
    model, ids, failures = Model(0, path=path, device=hardware), random_ids(2000), []
    served, done = model.served, threading.Event()
    served.apply({0: changes(ids, torch.zeros(2000, 8))}, since=None, until="0")
    other, inputs = ServingBags(path, hardware), one_each(ids.repeat(5), hardware)

    def look_up(module):
        while not done.is_set():
            low, high = module(*inputs).aminmax()
            failures.extend([(low, high)] * bool(low != high))
            if module is other:
                module.refresh()

    threads = [threading.Thread(target=look_up, args=[each]) for each in (served, other)]
    for thread in threads:
        thread.start()
    try:
        for step in range(1, 21):
            written = torch.cat([ids, random_ids(50)])
            change = changes(written, torch.full((len(written), 8), float(step)))
            served.apply({0: change}, since=str(step - 1), until=str(step))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not failures and other.refresh() == "20" and other(*inputs).eq(20).all()


def test_opening_maps_the_file(path):
    Model(path=path)
    served = ServingBags(path)
    start = f"{served.engine.image.data.data_ptr():x}-"
    with open("/proc/self/maps") as maps:
        (line,) = (line for line in maps if line.startswith(start))
    assert line.split()[1] == "r--s" and line.rstrip().endswith(str(path))


def test_any_changed_byte_is_refused(path):
    model = Model(path=path)
    model.step()
    sound, end = path.read_bytes(), model.served.engine.image.header.end
    with path.open("rb+", buffering=0) as file:
        for at in [*range(0, 256, 5), *range(256, end, 97), end - 1]:
            os.pwrite(file.fileno(), bytes([sound[at] ^ 0x80]), at)
            with pytest.raises(StoreError, match=r"the rows.* damaged"):
                ServingBags(path)
            os.pwrite(file.fileno(), sound[at : at + 1], at)
    assert model.is_served_by(ServingBags(path))


def test_other_files_are_refused_by_name(path, tmp_path):
    model, other = Model(path=path), tmp_path / "other"
    sound = path.read_bytes()
    newer = sound[:16] + struct.pack("<q", image.VERSION + 1) + sound[24:252]
    contents = {
        "not a serving file": b"",
        "cut short": sound[:100],
        "damaged: it has 5,000 of": sound[:5000],
        "damaged: it has .* bytes, not": sound + b"\n",
        "format version 2": newer + struct.pack("<I", zlib.crc32(newer)) + sound[256:],
    }
    with pytest.raises(StoreError, match=r"other.*No such file"):
        ServingBags(other)
    for message, content in contents.items():
        other.write_bytes(content)
        with pytest.raises(StoreError, match=message):
            ServingBags(other)
    other.write_text("notes")
    with pytest.raises(StoreError, match="so it is not replaced"):
        model.served.save(other)
    assert other.read_text() == "notes"


def test_a_file_that_is_replaced_is_taken_up_by_refresh(path):
    first = Model(path=path)
    second = Model(path=path)
    assert first.is_served_by(first.served)
    first.served.refresh()
    assert second.is_served_by(first.served)
    quantize(EmbeddingBags([Table(3, 8, "user")]), path=path)
    with pytest.raises(StoreError, match="now holds another module"):
        first.served.refresh()
    assert second.is_served_by(first.served)


def test_copies_have_the_rows_and_the_commit(path, tmp_path):
    model = Model(path=path)
    model.step()
    reader, rows = ServingBags(path), dict(model.rows)
    model.step()
    loaded = Model(3).served
    nn.Sequential(loaded).load_state_dict(nn.Sequential(reader).state_dict())
    reader.save(tmp_path / "saved")
    copies = copy.deepcopy(reader), pickle.loads(pickle.dumps(reader)), loaded
    for each in (*copies, ServingBags(tmp_path / "saved")):
        assert each.current_commit == "1" and model.is_served_by(each, rows)
        each.apply({0: changes([7])}, since="1", until="own")
    reader.save(path)
    assert model.served.refresh() == "2" and model.is_served_by(model.served)


def test_a_state_dict_that_does_not_fit_is_refused(path):
    model = Model()
    saved = Model().served.state_dict()
    with pytest.raises(RuntimeError, match="with a file cannot load"):
        Model(path=path).served.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="none of it was loaded: its tables are"):
        model.served.load_state_dict(Model(dim=9).served.state_dict())
    with pytest.raises(RuntimeError, match="weights is damaged"):
        model.served.load_state_dict({"weights": saved["weights"][:-300]})
    assert model.is_served_by(model.served)


def test_inference_mode_makes_no_difference(hardware):
    with torch.inference_mode():
        model = Model(device=hardware)
    for is_on in (False, True):
        with torch.inference_mode(is_on):
            model.step()
            assert model.is_served_by(model.served)


def test_a_function_is_applied_as_to_any_module():
    served, met = Model().served, []
    nn.Sequential(served).apply(met.append)
    assert met[0] is served


def test_what_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match="pooling"):
        quantize(EmbeddingBags([VirtualTable(4)], "max"))
    with pytest.raises(ValueError, match="cannot prune virtual table 'table0'"):
        quantize(EmbeddingBags([VirtualTable(4)]), keep={0: torch.ones(3, dtype=torch.bool)})
    with pytest.raises(ValueError, match="unknown_ids"):
        quantize(EmbeddingBags([VirtualTable(4)]), unknown_ids="drop")
