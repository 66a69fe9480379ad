"""Whatever holds a table's rows holds its sightings too."""

import copy
import pickle
import zipfile
import zlib
from dataclasses import replace

import pytest
import torch

from kernelgen import StoreError, VirtualTable
from kernelgen.stores.manifest import Manifest
from kernelgen.virtual import sightings
from tests.virtual.rig import assert_same, contents, expected_after, train, trained

OPTIONS = {"admit_after": 3, "admission_bytes": 512}  # so small that its counts fade
TABLES = [VirtualTable(8, "t", **OPTIONS)]
KEY = "virtual.t.sightings"


def test_a_state_dict_resumes_with_the_same_bits(hardware):
    saved = [each.state_dict() for each in trained(TABLES, range(15), hardware)]
    bags, optimizer = trained([replace(TABLES[0], admission_bytes=64)], range(40, 45), hardware)
    bags.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(bags, optimizer, range(15, 30))
    assert_same(contents(bags), expected_after(range(30), device=hardware, **OPTIONS))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_with_the_same_bits(hardware, duplicate):
    pair = trained(TABLES, range(15), hardware)
    for bags, optimizer in duplicate(pair), pair:
        train(bags, optimizer, range(15, 30))
        assert_same(contents(bags), expected_after(range(30), device=hardware, **OPTIONS))


def test_tables_with_and_without_admission_load_each_other():
    gated, plain = (trained(each, range(5))[0] for each in (TABLES, [VirtualTable(8, "t")]))
    with_key, without = gated.state_dict(), plain.state_dict()
    assert with_key.keys() - without.keys() == {KEY} and with_key[KEY].any()
    gated.load_state_dict(without)
    assert_same(gated.state_dict(), without | {KEY: torch.zeros(512, dtype=torch.uint8)})
    torch.nn.Sequential(plain).load_state_dict({f"0.{key}": x for key, x in with_key.items()})
    plain.load_state_dict(with_key)
    assert_same(plain.state_dict(), {key: with_key[key] for key in without})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda counters: counters[:0],
        lambda counters: counters[:-1],
        lambda counters: counters.view(-1, 8),
        lambda counters: counters.to("meta"),
        torch.Tensor.float,
        torch.Tensor.tolist,
    ],
)
def test_a_state_dict_with_a_bad_sketch_changes_nothing(spoil):
    bags, saved = trained(TABLES, range(5))[0], trained(TABLES, range(9))[0].state_dict()
    before = bags.state_dict()
    with pytest.raises(ValueError, match="in table 't', the sightings"):
        bags.load_state_dict(saved | {KEY: spoil(saved[KEY])})
    assert_same(bags.state_dict(), before)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"not compressed", "do not decompress"),
        (zlib.compress(b""), "have 0 bytes"),
        (zlib.compress(bytes(63)), "have 63 bytes"),
        (zlib.compress(bytes(64))[:-2], "do not end"),
        (zlib.compress(bytes(1 << 16)), "have more than 4,096 bytes"),
    ],
    ids=["garbage", "empty", "odd", "cut", "huge"],
)
def test_a_snapshot_with_a_bad_sketch_changes_nothing(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(sightings, "MOST_SKETCH_BYTES", 4096)
    good, bad = tmp_path / "good.zip", tmp_path / "bad.zip"
    trained(TABLES, range(9))[0].snapshot(good)
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(bad, "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        manifest = replace(Manifest.decode(members["0/manifest.json"], good), sightings=data)
        members |= {"0/manifest.json": manifest.encode(), "0/sightings": data}
        for name, member in members.items():
            target.writestr(name, member)
    bags = trained(TABLES, range(5))[0]
    before = bags.state_dict()
    with pytest.raises(StoreError, match=f"is damaged: the sightings {message}"):
        bags.restore(bad)
    assert_same(bags.state_dict(), before)
