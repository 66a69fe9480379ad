import enum

import numpy as np
import pytest
import torch

from kernelgen import BackendType, Eviction, HostTable, VirtualTable


def test_backends_have_fbgemms_numbers():
    numbers = {each.name: each.value for each in BackendType}
    assert numbers == {"SSD": 0, "DRAM": 1, "PS": 2, "DRAM_SSD": 3}


@pytest.mark.parametrize("member", BackendType)
def test_backends_are_parsed_as_people_type_them(member):
    for text in (member.name, member.name.lower(), f" {member.name.title()} "):
        assert BackendType.from_str(text) is member
    assert BackendType(member.value) is member


@pytest.mark.parametrize("text", ["", "disk", "dram-ssd", "1", None, 1])
def test_an_unknown_backend_lists_the_known_ones(text):
    with pytest.raises(ValueError, match="'ssd', 'dram', 'ps', 'dram_ssd'"):
        BackendType.from_str(text)


def test_another_librarys_enum_is_taken_by_number():
    foreign = enum.IntEnum("BackendType", {"DRAM_SSD": 3})
    assert VirtualTable(4, backend=foreign.DRAM_SSD, path="x").backend is BackendType.DRAM_SSD


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim must be from 1"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"backend": 7}, "a backend must be one of"),
        ({"backend": "ssd"}, "SSD backend needs a path"),
        ({"backend": "dram_ssd", "path": ""}, "path must name a folder"),
        ({"backend": "ssd", "path": "s3://bucket/rows"}, "got a URL"),
        ({"backend": "ps"}, "PS backend needs a url"),
        ({"backend": "ps", "url": "localhost:6379"}, "url must start with"),
        ({"backend": "ps", "url": "redis://localhost", "path": "x"}, "takes no path"),
        ({"url": "redis://localhost"}, "DRAM backend takes no url"),
        ({"cache_rows": -1}, "cache_rows must be from 0"),
        ({"cache_rows": 0.5}, "cache_rows must be an integer"),
        ({"padding_id": 2**63}, "padding_id must be from"),
        ({"init_range": (1, 0)}, r"init_range must be \(low, high\)"),
        ({"init_range": 0.1}, r"init_range must be \(low, high\)"),
        ({"eviction": "age"}, "eviction must be an Eviction"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        VirtualTable(**{"dim": 4} | options)


def test_bad_limits_are_named():
    with pytest.raises(ValueError, match="cache_rows must be from 0"):
        HostTable(10, 4, cache_rows=-1)
    with pytest.raises(ValueError, match="needs max_age"):
        Eviction(every=3)
    with pytest.raises(ValueError, match="max_age must be a number of at least 0"):
        Eviction(max_age=float("nan"))


def test_an_evictions_counts_may_be_numpys():
    assert type(Eviction(max_rows=np.int64(5), every=np.int32(2)).max_rows) is int


def test_a_password_is_not_shown():
    assert "secret" not in repr(VirtualTable(4, backend="ps", url="redis://:secret@localhost"))
