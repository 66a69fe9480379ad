"""From a trained module to a quantized one, and the tools of others that cannot do that."""

import copy

import pytest
import torch
from torch import nn

from kernelgen import fbgemm
from kernelgen.fbgemm import SparseType, SplitEmbInferenceConverter
from tests.fbgemm.small_modules import SHAPES, split
from tests.quantized.oracle import sample


def their_converter():
    return pytest.importorskip("fbgemm_gpu.split_embedding_inference_converter")


@pytest.mark.parametrize(("kind", "error"), [("INT8", 0.03), ("FP16", 0.004), ("FP8", 0.3)])
def test_a_converted_model_answers_as_the_trained_one(hardware, kind, error):
    options = {"feature_table_map": [1, 0, 1], "pooling_mode": "MEAN", "table_names": ["a", "b"]}
    trained = split(hardware, ("DEVICE", "MANAGED_CACHING"), **options)
    dense = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(SHAPES, [1, 0, 1], use_cpu=True)
    dense.to(hardware).init_embedding_weights_uniform(-0.3, 0.3)
    model = nn.Sequential(trained, nn.Sequential(dense, trained))
    config = fbgemm.FP8QuantizationConfig(3, 5)
    converter = SplitEmbInferenceConverter(SparseType[kind], None, quantization_config=config)
    assert converter.convert_model(model) is model
    assert model[1][1] is model[0] and model[0].feature_names == ["a", "b"]
    assert {spec[3].name for spec in model[0].embedding_specs} == {kind}
    inputs = sample([30, 9, 30], 6, hardware)
    for before, after in ((trained, model[0]), (dense, model[1][0])):
        torch.testing.assert_close(after(*inputs).float(), before(*inputs), atol=error, rtol=0)
    assert type(converter.convert_model(trained)) is type(model[0])


@pytest.mark.parametrize("ratio", [0.0, 0.4])
def test_it_prunes_and_picks_types_as_fbgemms_does(ratio):
    theirs, shapes = their_converter(), [(9, 8), (30, 12)]
    specs = [(*shape, theirs.EmbeddingLocation.HOST, theirs.ComputeDevice.CPU) for shape in shapes]
    real, ours = theirs.SplitTableBatchedEmbeddingBagsCodegen(specs), split(shapes=shapes)
    for source, target in zip(*(m.split_embedding_weights() for m in (ours, real)), strict=True):
        target.copy_(source)
    kind, inputs = theirs.SparseType.INT4, (torch.arange(18).int() % 9, torch.arange(19).int())
    models = [nn.Sequential(each) for each in (real, copy.copy(real), ours)]
    expected = theirs.SplitEmbInferenceConverter(kind, ratio).convert_model(models[0])[0]
    for model in models[1:]:
        got = SplitEmbInferenceConverter(kind, ratio).convert_model(model)[0]
        assert [s[1:4] for s in got.embedding_specs] == [s[1:4] for s in expected.embedding_specs]
        torch.testing.assert_close(got(*inputs), expected(*inputs), atol=0.14, rtol=0)


def test_a_conversion_that_fails_changes_nothing():
    model = nn.Sequential(split(), split())
    model[1].split_embedding_weights()[0][3] = torch.nan
    before, converter = list(model), SplitEmbInferenceConverter(SparseType.INT8, 0.5)
    with pytest.raises(ValueError, match="cannot hold the value nan"):
        converter.convert_model(model)
    assert list(model) == before
    with pytest.raises(ValueError, match="Linear has no training module"):
        converter.convert_model(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="pruning_ratio must be"):
        SplitEmbInferenceConverter(SparseType.INT8, 1)


def test_tools_that_would_pass_over_our_modules_are_refused():
    theirs, model = their_converter(), nn.Sequential(nn.Sequential(split()))
    with pytest.raises(NotImplementedError, match=r"Use the one in kernelgen\.fbgemm"):
        theirs.SplitEmbInferenceConverter(theirs.SparseType.INT8, None).convert_model(model)
    tools = pytest.importorskip("torchrec.inference.modules")
    SplitEmbInferenceConverter(SparseType.INT8).convert_model(model)
    with pytest.raises(NotImplementedError, match="split_embedding_weights"):
        tools.get_table_to_weights_from_tbe(model)
    with pytest.raises(NotImplementedError, match="assign_embedding_weights"):
        tools.assign_weights_to_tbe(model, {})


def test_a_flat_buffer_cannot_be_replaced():
    module = split()
    with pytest.raises(AttributeError, match="weights_dev is a view of the tables"):
        module.weights_dev = module.weights_dev.half()
