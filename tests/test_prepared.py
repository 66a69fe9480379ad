"""A prepared call does and says what the plain one does."""

import weakref

import pytest
import torch

from kernelgen import Table
from kernelgen.genscript.arguments import Entry, Scalar, Tensor
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators.embedding import FaultCode, Lookup
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.loader import load
from kernelgen.tables.layout import Layout, StoredTable

(ENTRY,) = Lookup(FP32).entries


class Calls:
    """One lookup of rows 1 and 2 + 3, in a table whose row i holds i."""

    def __init__(self, device):
        layout = Layout([StoredTable.of(Table(4, 2))], [0], device)
        self.binding = load(Lookup(FP32), device)
        self.arguments = dict.fromkeys((each.name for each in ENTRY.tensors), None)
        self.arguments |= dict.fromkeys((each.name for each in ENTRY.scalars), 0)
        self.arguments |= {
            "weights": torch.arange(4.0, device=device).repeat_interleave(2).clone(),
            "segments": layout.segments[0],
            "indices": torch.tensor([1, 2, 3], device=device),
            "offsets": torch.tensor([0, 1, 3], device=device, dtype=torch.int32),
            "output": torch.zeros(2, 2, device=device),
            "fault": FaultMonitor(FaultCode).record(device).tensor,
        }
        self.arguments |= {"batch": 2, "most_bags": 2, "widest": 2, "alignment": 2}
        self.call = self.binding.prepare_lookup(**{x: self.arguments[x] for x in ENTRY.fixed})

    def plain(self, **changes):
        self.binding.lookup(**self.arguments | changes)

    def prepared(self, **changes):
        arguments = self.arguments | changes
        self.call(**{each.name: arguments[each.name] for each in ENTRY.varying_parameters})
        return arguments["output"][:, 0].tolist()


def test_it_needs_no_help_from_the_plain_function(device, monkeypatch):
    calls = Calls(device)
    monkeypatch.delattr(calls.binding, "lookup")
    assert calls.prepared() == [1, 5]
    assert calls.prepared(sample_weights=torch.tensor([2.0, 1, -1], device=device)) == [2, -1]


@pytest.mark.parametrize(
    "change",
    [
        {"indices": torch.zeros(3)},
        {"indices": torch.tensor(1)},
        {"indices": torch.ones(3, 1, dtype=torch.int64)},
        {"indices": torch.ones(6, dtype=torch.int64)[::2]},
        {"offsets": torch.zeros(3, dtype=torch.int64, device="meta")},
        {"sample_weights": torch.ones(2)},
        {"sample_weights": torch.ones(3).double()},
        {"output": torch.zeros(2, 2).t()},
        {"winners": torch.zeros(2, 3, dtype=torch.int32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_argument_gets_the_same_error(change):
    calls = Calls(torch.device("cpu"))
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} must") as plain:
        calls.plain(**change)
    with pytest.raises(plain.type) as prepared:
        calls.prepared(**change)
    assert str(prepared.value) == str(plain.value)


def test_it_follows_a_fixed_tensor_whose_memory_is_replaced(hardware):
    calls = Calls(hardware)
    weights = calls.arguments["weights"]
    weights.data = weights * 10
    assert calls.prepared() == [10, 50]
    weights.data = weights.half()
    with pytest.raises(TypeError, match="weights must be"):
        calls.prepared()


def test_no_other_tensor_can_take_the_address_of_a_fixed_one():
    calls = Calls(torch.device("cpu"))
    memory = weakref.ref(calls.arguments["weights"].untyped_storage())
    calls.arguments["weights"].data = torch.zeros(8)
    assert memory() is not None
    del calls.call
    assert memory() is None


def test_it_can_be_compiled():
    calls = Calls(torch.device("cpu"))
    varying = [calls.arguments[each.name] for each in ENTRY.varying_parameters]
    torch.compile(calls.call, fullgraph=True, backend="aot_eager")(*varying)
    assert calls.arguments["output"][:, 0].tolist() == [1, 5]


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        (("x", "z"), "'z' is fixed, but is not a parameter"),
        (("extra",), "a tensor must be fixed"),
        (("y", "extra"), "'y' is fixed, but 'count' varies"),
        (("x", "y"), "'y' is fixed, but 'extra' varies"),
    ],
)
def test_what_cannot_be_fixed_is_refused(fixed, message):
    arguments = (Tensor("x", FP32, ("count",)), Tensor("y", FP32, ("count + extra",)))
    with pytest.raises(SpecError, match=message):
        Entry("add", "", (*arguments, Scalar("extra")), fixed=fixed)
