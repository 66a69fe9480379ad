"""Output as codes, with a scale and a bias for each feature of each row."""

import copy
import pickle

import pytest
import torch

from kernelgen import EmbeddingBags, Table, VirtualTable
from kernelgen.quantized import QuantizedEmbeddingBags, ServingBags, quantize
from tests.quantized.oracle import fill, lookup, sample


def assert_encodes(output, expected, widths):
    """Each piece spans its values exactly, and each code is the nearest."""
    assert output.dtype == torch.uint8
    pieces = output.cpu().split([width + 8 for width in widths], dim=1)
    for piece, values in zip(pieces, expected.double().split(widths, dim=1), strict=True):
        scale, bias = piece[:, -8:].flatten().clone().view(torch.float32).view(-1, 2).double().T
        low, high = values.aminmax(dim=1)
        noise = 1e-6 * float(expected.abs().max())
        torch.testing.assert_close(bias, low, rtol=0, atol=noise)
        torch.testing.assert_close(bias + 255 * scale, high, rtol=0, atol=2 * noise)
        errors = scale[:, None] * piece[:, :-8] + bias[:, None] - values
        assert (errors.abs() <= scale[:, None] / 2 + 2 * noise).all()


@pytest.mark.parametrize("dims", [(16, 8), (1, 7, 300, 4)])
def test_each_feature_has_its_codes_and_then_its_range(device, dims):
    tables = [Table(30, dim) for dim in dims]
    module = fill(QuantizedEmbeddingBags(tables, "int8", "mean", device, output_dtype=torch.uint8))
    inputs = sample([30] * len(dims), 37, device, longest=3)
    assert_encodes(module(*inputs), lookup(module, *inputs), dims)
    nothing = inputs[0][:0], inputs[1][:1]
    assert module(*nothing).shape == (0, sum(dims) + 8 * len(dims))


def test_a_row_for_each_id(device):
    tables = [Table(30, 12), Table(30, 12)]
    module = fill(QuantizedEmbeddingBags(tables, "int8", "none", device, output_dtype=torch.uint8))
    inputs = sample([30, 30], 3, device)
    assert_encodes(module(*inputs), lookup(module, *inputs), [12])


def test_a_nan_shows_in_the_range_of_its_own_feature(device):
    module = fill(QuantizedEmbeddingBags([Table(1, 8)] * 2, "int8", device=device))
    module.set_output_dtype(torch.uint8)
    module.weights[0][:, :2] = 255
    output = module(torch.tensor([0, 0], device=device), torch.arange(3, device=device))
    ranges = output.cpu().view(2, 16)[:, 8:].contiguous().view(torch.float32)
    assert ranges.isnan().tolist() == [[True, True], [False, False]]


def test_it_outlasts_conversions_copies_and_tracing(hardware):
    bags = EmbeddingBags([Table(30, 5, "a"), Table(30, 8, "b")])
    module = quantize(bags, output_dtype=torch.uint8).half().to(hardware)
    inputs = sample([30, 30], 4, hardware)
    output = module(*inputs)
    assert_encodes(output, lookup(module, *inputs), [5, 8])
    named = module(*inputs, by_name=True)
    assert torch.equal(named["a"], output[:, :13]) and torch.equal(named["b"], output[:, 13:])
    for twin in (
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, backend="aot_eager", fullgraph=True),
        torch.export.export(module, inputs).module(),
    ):
        assert torch.equal(twin(*inputs), output)


def test_a_graph_replays_it(hardware):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    tables = [Table(30, 5), Table(30, 8)]
    module = fill(QuantizedEmbeddingBags(tables, "int8", device=hardware, output_dtype=torch.uint8))
    inputs, graph = sample([30, 30], 4, hardware), torch.cuda.CUDAGraph()
    module(*inputs)
    with torch.cuda.graph(graph):
        output = module(*inputs)
    fill(module)
    graph.replay()
    assert_encodes(output, lookup(module, *inputs), [5, 8])


def test_a_served_file_keeps_it(tmp_path):
    bags = EmbeddingBags([VirtualTable(8, "v"), Table(30, 4)])
    inputs = sample([1000, 30], 4, "cpu")
    served = quantize(bags, "int8", path=tmp_path / "file", output_dtype=torch.uint8)
    expected = quantize(bags, "int8")(*inputs)
    for each in served, ServingBags(tmp_path / "file"), copy.deepcopy(served):
        assert each.output_dtype == torch.uint8
        assert_encodes(each(*inputs), expected, [8, 4])


def test_rows_as_they_are_stored():
    tables, remappings = [Table(5, 7), Table(5, 7)], {0: torch.tensor([4, -1, 0])}
    module = QuantizedEmbeddingBags(
        tables, "int8", "none", output_dtype="stored", remappings=remappings
    )
    first, second = fill(module).weights
    ids, offsets = torch.tensor([0, 1, 2, 3]), torch.tensor([0, 3, 4])
    expected = torch.stack([first[4], torch.zeros_like(first[0]), first[0], second[3]])
    assert torch.equal(module(ids, offsets), expected)
    assert torch.equal(torch.export.export(module, (ids, offsets)).module()(ids, offsets), expected)
    with pytest.raises(IndexError, match="out of range"):
        module(ids + 1, offsets)
    with pytest.raises(ValueError, match="no per_sample_weights"):
        module(ids, offsets, torch.ones(4))
    with pytest.raises(ValueError, match='needs pooling="none"'):
        QuantizedEmbeddingBags(tables, output_dtype="stored")
    with pytest.raises(TypeError, match=r"torch\.uint8"):
        QuantizedEmbeddingBags(tables, output_dtype=torch.int8)
