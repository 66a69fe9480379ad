"""Rare ids get no row, and an id with no row can read as zeros."""

from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from kernelgen import EmbeddingBags, Table, VirtualTable, optim
from kernelgen.embedding.batch import Batch
from tests.virtual.rig import (
    IDS,
    assert_same,
    batch_for,
    contents,
    expected_after,
    gradient_for,
    ranks_for,
    spread_ids,
    train,
    trained,
)


@pytest.mark.parametrize("cache_rows", [None, 5])
@pytest.mark.parametrize("unknown_ids", ["first", "zeros"])
def test_an_id_gets_its_row_at_its_nth_sighting(device, unknown_ids, cache_rows):
    options = {"admit_after": 3, "admission_bytes": 1 << 14, "unknown_ids": unknown_ids}
    bags = EmbeddingBags([VirtualTable(4, "t", cache_rows=cache_rows, **options)], "none", device)
    optimizer, rows = optim.SGD(bags, lr=1.0), bags.virtual_table("t")
    weights = (
        EmbeddingBags([VirtualTable(4, "t")], device=device).virtual_table(0).read(IDS).weights
    )
    seen, has_row = Counter(), torch.zeros(len(IDS), dtype=torch.bool)
    for step in range(6):
        ranks, offsets = ranks_for(step, count=40)
        batch = IDS[ranks].to(device), offsets.to(device)
        with torch.no_grad():  # evaluation is no sighting
            bags(*batch)
        output = bags(*batch)
        assert_same(output, weights[ranks] * (has_row[ranks, None] | (unknown_ids == "first")))
        output.sum().backward()
        optimizer.step()
        seen.update(ranks.tolist())
        has_row[[rank for rank, count in seen.items() if count >= 3]] = True
        weights -= (ranks.bincount(minlength=len(IDS)) * has_row)[:, None]
        assert rows.export().ids.tolist() == sorted(IDS[has_row].tolist())
    assert 0 < len(rows) == has_row.sum() < len(seen)
    assert_same(rows.read(IDS).weights, weights * (has_row[:, None] | (unknown_ids == "first")))


def test_a_row_that_read_as_zeros_starts_from_its_first_weights(hardware):
    tables = [VirtualTable(8, "t", unknown_ids="zeros", cache_rows=9)]
    bags, _ = trained(tables, range(10), hardware)
    assert_same(contents(bags), expected_after(range(10), device=hardware))


def test_a_long_stream_of_rare_ids_stays_out_of_a_small_sketch(hardware):
    table = VirtualTable(4, "t", admit_after=2, admission_bytes=1 << 16)
    bags, optimizer = trained([table, Table(1, 4)], device=hardware)
    common, rare = spread_ids(200_020).to(hardware).split([20, 200_000])
    for ids in rare.split(1000):
        bags(
            torch.cat([common, ids]), torch.tensor([0, 1020, 1020], device=hardware)
        ).sum().backward()
        optimizer.step()
    rows = bags.virtual_table("t")
    assert rows.read(common).updates.tolist() == [199] * 20
    assert len(rows) < 0.015 * len(rare) and rows.statistics().resident_rows < 20_000


OPTIONS = {"admit_after": 3, "admission_bytes": 512}  # so small that its counts fade


def test_every_tier_admits_alike_and_resumes_with_its_sightings(hardware, places, tier):
    table = places.table(tier, **OPTIONS)
    trained([table], range(15), hardware)[0].close()
    bags, _ = trained([table], range(15, 30), hardware)
    assert_same(contents(bags), expected_after(range(30), device=hardware, **OPTIONS))
    bags.close()


def test_a_step_that_is_tried_again_counts_no_sighting_twice(hardware, monkeypatch):
    options = OPTIONS | {"unknown_ids": "zeros"}
    bags, optimizer = trained([VirtualTable(8, "t", **options)], device=hardware)
    for step in range(30):
        output = bags(*batch_for(bags, step))
        output.backward(gradient_for(output, step))
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(Batch, "sorted_entries", Mock(side_effect=MemoryError))
            optimizer.step()
        assert_same(bags(*batch_for(bags, step)), output)
        optimizer.step()
    assert_same(contents(bags), expected_after(range(30), device=hardware, **options))


def test_a_snapshot_holds_the_sightings(hardware, tmp_path):
    tables = [VirtualTable(8, "t", **OPTIONS)]
    trained(tables, range(15), hardware)[0].snapshot(tmp_path / "rows.zip")
    bags, optimizer = trained(tables, range(40, 45), hardware)
    bags.restore(tmp_path / "rows.zip")
    train(bags, optimizer, range(15, 30))
    assert_same(contents(bags), expected_after(range(30), device=hardware, **OPTIONS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"admit_after": 0}, "admit_after must be from 1"),
        ({"admit_after": 256}, "admit_after must be from 1 to 255"),
        ({"admission_bytes": 1}, "admission_bytes must be from 64"),
        ({"unknown_ids": "random"}, "unknown_ids must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        VirtualTable(4, **options)


def test_every_occurrence_is_a_sighting_when_gradients_are_summed_first(hardware):
    tables = [VirtualTable(8, "t", cache_rows=5, **OPTIONS), Table(len(IDS), 8)]
    found = []
    for clips in (False, True):
        bags, optimizer = trained(tables, device=hardware)
        for step in range(16):
            ranks, offsets = ranks_for(step, features=2, count=60)
            bags(ranks.to(hardware), offsets.to(hardware)).sum().backward()
            if clips and step % 4 != 3:
                torch.nn.utils.clip_grad_value_(bags.parameters(), 100.0)
            if step % 2:
                optimizer.step()
        found.append(contents(bags))
    assert_same(*found)
