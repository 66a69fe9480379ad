"""Batches whose work is spread unevenly over their bags and features."""

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table
from tests.embedding import oracle


def check_lengths(device, pooling, dims, lengths, weighted=False):
    """Small whole numbers sum exactly in any order, so one lost or repeated id shows."""
    lengths = torch.as_tensor(lengths)
    bags = EmbeddingBags([Table(1500, dim, padding_id=3) for dim in dims], pooling, device)
    for table in bags.weights:
        table.copy_(torch.rand(table.shape).argsort(0) - 1400)
    offsets = nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    indices = (torch.rand(int(offsets[-1])) ** 4 * 1500).long()
    weights = torch.randint(-2, 3, indices.shape).float() if weighted else None
    tables = [oracle.as_float64(table).requires_grad_() for table in bags.weights]
    expected, _ = oracle.lookup(bags, tables, indices, offsets, weights)
    output = bags(indices.to(device), offsets.to(device), weights.to(device) if weighted else None)
    oracle.assert_stored_as(output, expected.detach(), 1e-6 if pooling == "mean" else 0)
    gradient = torch.randint(1, 4, output.shape).float()
    output.backward(gradient.to(device))
    expected.backward(gradient.double())
    for parameter, table in zip(bags.parameters(), tables, strict=True):
        oracle.assert_stored_as(parameter.grad, table.grad, 1e-5 if pooling == "mean" else 0)


LONG = [[3, 1025, 0, 2, 1300, 1], [0, 0, 1024, 1, 2, 2100]]


@pytest.mark.parametrize(
    ("pooling", "dims", "weighted"),
    [
        ("sum", (16, 16), True),
        ("sum", (4, 260), False),
        ("mean", (3, 130), True),
        ("max", (8, 36), False),
        ("none", (12, 12), True),
    ],
    ids=str,
)
def test_long_bags_among_short_ones(device, pooling, dims, weighted):
    check_lengths(device, pooling, dims, LONG, weighted)


@pytest.mark.parametrize(
    ("pooling", "dims"), [("sum", (4, 4, 4)), ("sum", (8, 68, 4)), ("none", (131,) * 3)], ids=str
)
def test_features_with_very_different_numbers_of_ids(device, pooling, dims):
    lengths = torch.zeros(3, 700, dtype=torch.int64)
    lengths[1, :80] = 60
    lengths[2, ::50] = 1
    check_lengths(device, pooling, dims, lengths)


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("fall", [2000, 50])
def test_offsets_that_fall_are_named(device, pooling, fall):
    """The longer fall ends a feature before it begins."""
    bags = EmbeddingBags([Table(9, 64)] * 3, pooling, device)
    offsets = torch.arange(3 * 40 + 1) * 30
    offsets[70:] -= fall
    indices = torch.zeros(int(offsets[-1]) + 1000, dtype=torch.int64)
    offsets[-1] = len(indices)
    with pytest.raises(ValueError, match=rf"offsets\[70\] = {2100 - fall}"):
        bags(indices.to(device), offsets.to(device))
        bags.check()


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("starts", [(0, 2400, 100), (50, 1200, 2400)], ids=str)
def test_bad_offsets_leave_no_output_unwritten(device, pooling, starts, request):
    """On a GPU, later layers run before the error arrives."""
    if not request.node.callspec.params["device"].startswith(("gpu", "hip")):
        pytest.skip("only the GPU kernels deal out their bags by the offsets")
    bags = EmbeddingBags([Table(9, 64)] * 3, pooling, device)
    offsets = torch.cat([*(start + torch.arange(40) for start in starts), torch.tensor([3600])])
    output = torch.full((40, 192) if pooling == "sum" else (3600, 64), torch.nan, device=device)
    bags.engine.store.storage.new[torch.float32] = lambda *_: output
    with pytest.raises(ValueError, match="offsets must"), torch.no_grad():
        bags(torch.zeros(3600, dtype=torch.int64, device=device), offsets.to(device))
        bags.check()
    assert output.isfinite().all()


def test_a_feature_with_more_bags_than_an_int_counts(hardware):
    if hardware.type == "cpu" or torch.cuda.mem_get_info(hardware)[0] < 30 << 30:
        pytest.skip("no GPU with 30 GiB free")
    bags = EmbeddingBags([Table(3, 1)], device=hardware)
    bags.weights[0].fill_(7)
    offsets = torch.zeros(2**31 + 600, dtype=torch.int32, device=hardware)
    offsets[-1] = 1
    output = bags(torch.tensor([1], device=hardware), offsets)
    assert output[-2:].tolist() == [[0], [7]]
    output.backward(output.detach())
    assert bags.weight.table0.grad.tolist() == [[0], [7], [0]]
