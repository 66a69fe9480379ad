"""The hash index against a dict, and first weights against their definition."""

import random

import pytest
import torch

from kernelgen.genscript.operators.virtual import Index
from kernelgen.runtime.loader import load
from kernelgen.stores.records import Field, RecordLayout
from kernelgen.virtual.slab import Slab

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]


@pytest.mark.parametrize("capacity", [7, 6000])
def test_index_agrees_with_a_dict_through_churn_and_growth(device, capacity):
    chance = random.Random(capacity)
    universe = EXTREMES + [chance.getrandbits(64) - 2**63 for _ in range(capacity)]
    universe += [n << 40 for n in range(1, capacity)]
    slab, model = Slab(RecordLayout(Field("weights", torch.float32, (1,)))), {}
    slab.move(capacity, device, {})
    for turn in range(8):
        if turn == 5:
            slab.move(capacity + 3, device, {})
        absent = [each for each in universe if each not in model]
        added = chance.sample(absent, slab.capacity - len(model))
        model.update(zip(added, slab.occupy(torch.tensor(added), 1).tolist(), strict=True))
        assert sorted(model.values()) == list(range(slab.capacity))
        removed = chance.sample(sorted(model), capacity * 2 // 3)
        slab.vacate(torch.tensor([model.pop(each) for each in removed], device=device))
        assert slab.find(torch.tensor(universe)).tolist() == [model.get(i, -1) for i in universe]


def split_mix(seed, value):
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_first_weights_have_the_same_bits_on_every_backend(device):
    draw = load(Index(), device).draw
    ids = torch.tensor(EXTREMES, device=device)
    bits = [[split_mix(split_mix(-5, id_), column) for column in range(19)] for id_ in EXTREMES]
    bell = [[sum(b >> s & 0xFFFF for s in (0, 16, 32, 48)) - 131070 for b in row] for row in bits]
    flat = [[(b >> 40 | 1) / 2**23 - 1 for b in row] for row in bits]
    expected = torch.tensor(bell).float() * torch.tensor(3**0.5 / 65536)
    assert torch.equal(draw(ids, 19, -5, 0.0, 1.0, False).cpu(), expected)
    expected = (torch.tensor(flat, dtype=torch.float64) * 0.75 + 2).float()
    assert torch.equal(draw(ids, 19, -5, 2.0, 0.75, True).cpu(), expected)


def test_first_weights_of_consecutive_ids_are_standard_and_unrelated(hardware):
    rows = load(Index(), hardware).draw(torch.arange(40000, device=hardware), 8, 1, 0.0, 1.0, False)
    neighbours = torch.cat([rows[1:], rows[:-1]], dim=1).cpu()
    assert rows.mean().abs() < 0.01
    torch.testing.assert_close(neighbours.T.cov(), torch.eye(16), atol=0.03, rtol=0)
