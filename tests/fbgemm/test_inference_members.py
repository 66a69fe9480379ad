"""The quantized module's int8 output and attributes, beside the real FBGEMM's."""

import pytest
import torch

from kernelgen import fbgemm
from tests.fbgemm.peer import batch, real, twins

pytestmark = pytest.mark.libraries

MODULE, KIND = "IntNBitTableBatchedEmbeddingBagsCodegen", real.SparseType


def filled_twins(shapes, **options):
    specs = [(f"t{at}", *shape, real.EmbeddingLocation.HOST) for at, shape in enumerate(shapes)]
    ours, theirs = twins(MODULE, {"embedding_specs": specs, "device": "cpu", **options})
    theirs.fill_random_weights()
    for _, headers in theirs.split_embedding_weights():
        if headers is not None:
            headers.copy_((torch.randn(len(headers), 2) / 50).half().view(torch.uint8))
    ours.assign_embedding_weights(theirs.split_embedding_weights())
    return ours, theirs


def test_unpooled_int8_output_is_the_stored_rows_on_a_cpu():
    options = {"pooling_mode": real.PoolingMode.NONE, "output_dtype": KIND.INT8}
    ours, theirs = filled_twins([(50, 12, KIND.INT8), (9, 12, KIND.INT8)], **options)
    inputs = [each.int() for each in batch([50, 9], [6, 6], "cpu")]
    assert torch.equal(ours(*inputs), theirs(*inputs))
    assert ours.to("meta")(*(each.to("meta") for each in inputs)).shape[1] == 12 + 8
    assert ours.to_empty(device="cpu")(*inputs).shape[1] == 12 + 4


def test_pooled_int8_output_is_what_fbgemm_encodes_and_decodes():
    """Its CPU lookup has the shape but not the values, so those come from its other operators."""
    shapes, dims = [(50, 12, KIND.INT8), (9, 32, KIND.INT8)], [12, 32, 12]
    options = {"feature_table_map": [0, 1, 0]}
    _, floats = filled_twins(shapes, output_dtype=KIND.FP32, **options)
    ours, theirs = filled_twins(shapes, output_dtype=KIND.INT8, **options)
    ours.assign_embedding_weights(floats.split_embedding_weights())
    inputs = [each.int() for each in batch([50, 9, 50], [20] * 3, "cpu")]
    output, expected = ours(*inputs), floats(*inputs)
    nothing = torch.zeros(0, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    assert output.shape[1] == theirs(*nothing).shape[1]

    encode = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized
    decode = torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat
    pieces = output.split([dim + 8 for dim in dims], 1)
    for piece, values in zip(pieces, expected.split(dims, 1), strict=True):
        encoded = encode(values.contiguous())
        assert (
            piece[:, :-8] != encoded[:, :-8]
        ).float().mean() < 0.01  # the sums' last bits differ
        step = float((values.amax(1) - values.amin(1)).max()) / 255
        torch.testing.assert_close(decode(piece.contiguous()), values, rtol=0, atol=0.501 * step)


def test_it_describes_itself_as_fbgemm_does():
    shapes = [(50, 12, KIND.INT8), (3, 32, KIND.INT4), (7, 8, KIND.FP8)]
    remappings = [None, torch.tensor([2, -1, 0, 1], dtype=torch.int32), None]
    ours, theirs = filled_twins(shapes, index_remapping=remappings, feature_table_map=[0, 1, 1, 2])
    absent = {name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)}
    # What is left is the state of its cache's kernels.
    assert absent == {
        *("bounds_check_version", "cache_hash_size_cumsum", "cache_index_table_map", "lxu_state"),
        *("local_uvm_cache_stats", "lxu_cache_locations_list", "lxu_cache_miss_timestamp"),
        *("lxu_cache_state", "max_prefetch_depth", "timestep_counter", "timestep_prefetch_size"),
    }
    counters = {"cache_miss_counter", "uvm_cache_stats"}
    for name in fbgemm.inference_members.MEMBERS.keys() - counters:
        own, other = getattr(ours, name), getattr(theirs, name)
        assert own.tolist() == other.tolist() if torch.is_tensor(own) else own == other, name
    with pytest.raises(AttributeError, match="cannot be replaced"):
        ours.index_remappings_array = remappings[1]
