"""A row-wise sharding can leave a rank none of a table's rows."""

import copy

import pytest
import torch

from kernelgen import fbgemm
from kernelgen.fbgemm import EmbeddingLocation, SparseType
from tests.fbgemm.small_modules import split

ROWS = [(0, 3), (3, 0), (0, 0)]


def batch(rows, device):
    """A table that has rows is asked for row 1, and one that has none for row 0."""
    return torch.tensor([min(count, 1) for count in rows]).to(device), torch.arange(3).to(device)


@pytest.mark.parametrize("rows", ROWS)
def test_dense_tables(device, rows):
    shapes = [(count, 4 if count else 16 if 0 in rows[1:] else 8) for count in rows]
    module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=True)
    module = copy.deepcopy(module).to(device)
    tables = module.split_embedding_weights()
    assert [tuple(each.shape) for each in tables] == shapes
    output = module(*batch(rows, device))
    assert torch.equal(output[0], torch.cat([each[1:2].sum(0) for each in tables]))
    output.sum().backward()
    assert module.weights.grad.nonzero().flatten().tolist() == ([4, 5, 6, 7] if any(rows) else [])


def test_dense_tables_load_fbgemms_checkpoint():
    real = pytest.importorskip("tests.fbgemm.peer").real
    ours, theirs = (
        library.DenseTableBatchedEmbeddingBagsCodegen([(3, 4), (0, 8), (2, 4)], use_cpu=True)
        for library in (fbgemm, real)
    )
    theirs.load_state_dict(ours.state_dict())
    theirs.init_embedding_weights_uniform(1, 2)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.split_embedding_weights(), theirs.split_embedding_weights())


@pytest.mark.parametrize("rows", ROWS)
def test_fused_tables_and_their_quantized_form(hardware, rows):
    module = split(hardware, shapes=[(count, 4) for count in rows], optimizer="ADAM")
    module(*batch(rows, hardware)).sum().backward()
    expected = torch.cat([each[1:2].sum(0) for each in module.split_embedding_weights()])
    assert torch.equal(module(*batch(rows, hardware))[0], expected)
    served = fbgemm.SplitEmbInferenceConverter(SparseType.FP16, 0.1).convert_model(module)
    assert torch.equal(served(*batch(rows, hardware))[0], expected.half())


def test_quantized_tables_take_weights_of_no_rows():
    specs = [("", rows, 4, SparseType.INT8, EmbeddingLocation.HOST) for rows in (0, 3)]
    weights = [(torch.ones(rows, 4, dtype=torch.uint8),) * 2 for rows in (0, 3)]
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", weight_lists=weights
    )
    torch.testing.assert_close(module.split_embedding_weights(), weights)
    with pytest.raises(IndexError, match="table 0 has 0 rows"):
        module.embedding_inplace_update([0], [[0]], [torch.zeros(1, 8)])


@pytest.mark.parametrize("rows", ROWS)
def test_tables_without_an_optimizer_have_no_spare_rows(hardware, rows):
    shapes = [(count, 4) for count in rows]
    module, resumed = (split(hardware, shapes=shapes, optimizer="NONE") for _ in range(2))
    module(*batch(rows, hardware)).sum().backward()
    gradient = module.weights_dev.grad.to_dense()
    assert gradient.sum(1).tolist() == ([0, 4, 0] if any(rows) else [0])
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert module.state_dict()["weights_dev"].shape == (sum(rows), 4)
    resumed.load_state_dict(module.state_dict())
    assert torch.equal(resumed.weights_dev, module.weights_dev)
