"""The kernels that sum each row's gradients, called through their bindings."""

from itertools import accumulate

import pytest
import torch

from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import FP32, DType
from kernelgen.genscript.faults import FAULT
from kernelgen.genscript.operators.embedding import TABLE, Accumulate, SquaredNorm, Update
from kernelgen.runtime.loader import load

BAGS = 7
UNTOUCHED = -3.0


class Recorded:
    """Sorted entries as a lookup would leave them, and each table's gradient in float64.

    A table is (rows, width, ids looked up). Indices run against the order of keys.
    """

    def __init__(self, shapes, routing="plain", dtype=torch.float32):
        self.shapes, self.is_max = shapes, routing == "max"
        widths = [width for _, width, _ in shapes]
        self.gradient = torch.randn(BAGS * sum(widths)).to(dtype)
        self.winners = torch.full(self.gradient.shape, -1, dtype=torch.int32)
        self.records, self.dense, entries, routes = [], [], [], []
        first_key = first_weight = position = 0
        for at, column in zip(range(len(shapes)), accumulate(widths, initial=0), strict=False):
            rows, width, count = shapes[at]
            ids = (torch.rand(count) ** 2 * (rows + 1)).long()  # the id `rows` is absent
            starts = torch.randint(BAGS, (count,)) * sum(widths) + column
            positions = position + torch.arange(count)
            places = starts[:, None] + torch.arange(width)
            scales = torch.randn(count) if routing == "scaled" else torch.ones(count)
            terms = self.gradient.double()[places] * scales.double()[:, None]
            details = scales.view(torch.int32).long() & 0xFFFFFFFF
            if self.is_max and count:
                for start in starts.unique().tolist():
                    own = positions[starts == start]
                    self.winners[start : start + width] = own[torch.randint(len(own), (width,))]
                terms, details = terms * (self.winners[places] == positions[:, None]), positions
            dense = torch.zeros(rows + 1, width, dtype=torch.float64).index_add_(0, ids, terms)
            self.dense.append(dense[:rows])
            entries.append((first_key + ids) << 32 | (starts if routing == "plain" else positions))
            routes.append(starts << 32 | details)
            place = {"first_key": first_key, "first_weight": first_weight, "first_row": 0}
            self.records.append(TABLE.row(index=self.index(at), rows=rows, width=width, **place))
            first_key, first_weight = first_key + rows + 1, first_weight + rows * width
            position += count
        self.entries = torch.cat(entries)
        self.entries = self.entries[(self.entries >> 32).argsort(stable=True)]
        self.routes = None if routing == "plain" else torch.cat(routes)
        self.alignment = min(width & -width for width in widths)

    def index(self, at):
        return len(self.shapes) - 1 - at

    def arguments(self, device, listed=None):
        listed = range(len(self.shapes)) if listed is None else listed
        tables = torch.tensor([self.records[at] for at in listed], dtype=torch.int64)
        return {
            "tables": tables.view(-1, len(TABLE.fields)).to(device),
            "entries": self.entries.to(device),
            "routes": None if self.routes is None else self.routes.to(device),
            "gradient": self.gradient.to(device),
            **({"winners": self.winners.to(device)} if self.is_max else {}),
            "widest": max((self.shapes[at][1] for at in listed), default=1),
            "alignment": self.alignment,
        }

    def squares(self, device, listed=None, **more):
        """In the order of the keys."""
        squares = torch.full((len(self.shapes),), UNTOUCHED, device=device)
        binding = load(SquaredNorm(DType.parse(self.gradient.dtype), self.is_max), device)
        binding.squared_norm(**self.arguments(device, listed), squares=squares, **more)
        return squares.cpu().flip(0)

    def check_squares(self, device):
        expected = torch.stack([dense.square().sum() for dense in self.dense])
        torch.testing.assert_close(self.squares(device).double(), expected, rtol=1e-5, atol=0)


def fault_record(device, code=0):
    return torch.tensor([code * (name == "code") for name in FAULT.fields], device=device)


MIXED = [(40, 8, 150), (5, 4, 0), (2, 36, 200), (300, 16, 90)]


@pytest.mark.parametrize(
    "shapes",
    [
        MIXED,
        [(50, 64, 120), (3, 64, 100)],
        [(9, 1, 70), (20, 3, 70)],
        [(4, 1028, 90), (6, 4, 20)],
        [(3, 301, 90)],
        [(1, 8, 6000), (30, 8, 40)],
        [(3, 4, 2)] * 140,
        [(3, 4, 0), (3, 8, 0)],
    ],
    ids=["mixed", "one width", "narrow", "wide", "wide and odd", "long run", "many", "no ids"],
)
@pytest.mark.parametrize("routing", ["plain", "scaled"])
def test_squared_norm(device, shapes, routing):
    Recorded(shapes, routing).check_squares(device)


@pytest.mark.parametrize(
    ("routing", "dtype"),
    [("max", torch.float32), ("scaled", torch.float16), ("max", torch.bfloat16)],
    ids=str,
)
def test_squared_norm_of_other_variants(device, routing, dtype):
    Recorded([*MIXED, (3, 301, 90)], routing, dtype).check_squares(device)


def test_squared_norm_of_a_large_batch(hardware):
    Recorded([(10**5, 8, 300_000), (2, 8, 200_000), (50, 4, 9)], "scaled").check_squares(hardware)


def test_squared_norm_leaves_unlisted_tables_alone(device):
    recorded = Recorded(MIXED)
    expected = recorded.squares(device)
    expected[[0, 3]] = UNTOUCHED
    assert torch.equal(recorded.squares(device, [1, 2]), expected)
    assert recorded.squares(device, []).tolist() == [UNTOUCHED] * 4


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_reaches_only_its_own_table(device, value):
    recorded = Recorded(MIXED)
    expected = recorded.squares(device)
    recorded.gradient[recorded.entries[0] & 0xFFFFFFFF] = value
    expected[0] = abs(value)
    torch.testing.assert_close(recorded.squares(device), expected, rtol=0, atol=0, equal_nan=True)


def test_squared_norm_follows_no_entry_after_a_fault(device):
    recorded = Recorded(MIXED)
    sound = recorded.squares(device, fault=fault_record(device))
    assert torch.equal(sound, recorded.squares(device))
    recorded.entries |= 0xFFFFFFF0
    assert recorded.squares(device, fault=fault_record(device, 2)).tolist() == [0] * 4


def test_squared_norm_has_the_same_bits_on_any_number_of_threads():
    recorded, before = Recorded([(5000, 24, 60_000), (3, 8, 9000)]), torch.get_num_threads()
    try:
        results = set()
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.add(tuple(recorded.squares(torch.device("cpu")).tolist()))
    finally:
        torch.set_num_threads(before)
    assert len(results) == 1


def accumulate_into_zeros(recorded, device, factors=None, code=0):
    """Each table's gradient as the update kernel sees it, and the receipt."""
    sizes = [dense.numel() for dense in recorded.dense]
    weights = torch.zeros(sum(sizes), device=device)
    receipt = torch.zeros(1, dtype=torch.int64, device=device)
    load(Update(spec.parsed(Accumulate), FP32), device).update(
        **recorded.arguments(device),
        weights=weights,
        settings=torch.empty(len(sizes), 0, dtype=torch.float64, device=device),
        clock=torch.zeros(2, dtype=torch.int64, device=device),
        receipt=receipt,
        factors=factors,
        row_ids=None,
        fault=fault_record(device, code),
        row_count=0,
        advance=1,
        stochastic=False,
        ticket=2**40 + 1,
    )
    return weights.cpu().double().split(sizes), receipt.item()


def test_each_table_has_its_own_factor(device):
    recorded, factors = Recorded(MIXED, "scaled"), [0.5, -3.0, 7.0, 0.125]
    found, _ = accumulate_into_zeros(recorded, device, torch.tensor(factors, device=device))
    for at, dense in enumerate(recorded.dense):
        expected = dense.flatten() * factors[recorded.index(at)]
        torch.testing.assert_close(found[at], expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("ids", "code"), [(9, 0), (0, 0), (9, 1)], ids=["ids", "none", "blocked"])
def test_every_update_leaves_its_ticket(device, ids, code):
    (found,), receipt = accumulate_into_zeros(Recorded([(4, 8, ids)]), device, code=code)
    assert receipt == 2**40 + 1
    assert found.any() == (ids > 0 and code == 0)
