import pytest
import torch

from kernelgen.genscript.operators.embedding import Sort
from kernelgen.runtime.loader import load


def check_sort(device, count, bits):
    keys = (torch.rand(count, dtype=torch.float64) ** 4 * 2**bits).long()
    entries = keys << 32 | torch.randint(2**32, (count,))
    ordered = load(Sort(), device).sort(entries.to(device), bits)
    assert torch.equal(ordered.cpu(), entries[keys.argsort(stable=True)])


@pytest.mark.parametrize("bits", [1, 11, 32])
@pytest.mark.parametrize("count", [0, 1, 23, 5000, 20_001])
def test_sort_is_stable(device, count, bits):
    check_sort(device, count, bits)


@pytest.mark.parametrize("count", [600_000, 2_500_001])
def test_sort_of_a_large_batch(hardware, count):
    check_sort(hardware, count, 26)
