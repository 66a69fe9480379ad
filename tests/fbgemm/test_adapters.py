"""What needs no FBGEMM, and where the adapters are meant to differ from it."""

import copy
import pickle

import pytest
import torch

from kernelgen import HostTable, fbgemm, optim, spec
from kernelgen.fbgemm import (
    BoundsCheckMode,
    EmbeddingLocation,
    OptimType,
    SparseType,
)
from tests.fbgemm.small_modules import SHAPES, assert_same, split, train
from tests.processes import run_python
from tests.quantized.oracle import sample


def test_fbgemm_itself_is_not_needed():
    run_python("-c", "import sys; sys.modules['fbgemm_gpu'] = None; import kernelgen.fbgemm")


def test_a_bad_id_is_skipped_and_counted(hardware):
    module = split(hardware, learning_rate=1)
    before = module.split_embedding_weights()[0].clone()
    indices = torch.tensor([9, 2, -1], device=hardware)
    with pytest.warns(RuntimeWarning, match="skipped"):
        output = module(indices, torch.tensor([0, 2, 3], device=hardware))
        output.sum().backward()
        module.state_dict()
    assert torch.equal(output[0, :4], before[2]) and not output[0, 4:].any()
    before[2] -= 1
    assert torch.equal(module.split_embedding_weights()[0], before)
    assert (indices.tolist(), module.bounds_check_warning.tolist()) == ([9, 2, -1], [1])


def test_fatal_mode_raises_and_the_variable_overrides_it(monkeypatch):
    inputs = torch.tensor([9]), torch.tensor([0, 1, 1])
    with pytest.raises(IndexError, match=r"id 9 at position 0.*'user'"):
        split(bounds_check_mode=BoundsCheckMode.V2_FATAL, table_names=["user", "item"])(*inputs)
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "2")
    assert not split(bounds_check_mode=BoundsCheckMode.FATAL)(*inputs).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights_precision": SparseType.INT8}, "weights_precision"),
        ({"output_dtype": SparseType.INT8}, "output_dtype"),
        ({"optimizer": OptimType.SHAMPOO}, "SHAMPOO"),
        ({"optimizer": "adamw"}, "one of"),
        ({"lerning_rate": 1}, "lerning_rate"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming"),
        ({"weight_decay_mode": fbgemm.WeightDecayMode.COUNTER}, "counter_based_regularization"),
        ({"cowclip_regularization": fbgemm.CowClipDefinition()}, "cowclip_regularization"),
        ({"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(False, True)}, "writeback"),
        ({"locations": ["MANAGED_CACHING"] * 2, "cache_precision": "fp16"}, "cache_precision"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(options, message):
    with pytest.raises((NotImplementedError, ValueError, TypeError), match=message):
        split(**options)


def test_a_number_that_fbgemm_ignores_is_pointed_out():
    with pytest.warns(UserWarning, match="ignores weight_decay"):
        split(weight_decay=0.1)


@pytest.mark.parametrize("optimizer", [each for each in OptimType if "ADAM" in each.name])
def test_a_checkpoint_resumes_under_another_placement(hardware, optimizer):
    resident = split(hardware, optimizer=optimizer)
    cached = split(
        hardware, ("MANAGED", "MANAGED_CACHING"), optimizer=optimizer, cache_load_factor=0.5
    )
    assert [(type(t), t.cache_rows) for t in cached.bags.tables] == [
        (HostTable, 0),
        (HostTable, 15),
    ]
    train([resident, cached])
    assert cached.get_uvm_cache_stats()[1] > cached.get_table_wise_cache_miss()[1] > 0
    resumed = split(hardware, ("MANAGED_CACHING", "DEVICE"), optimizer=optimizer)
    torch.nn.Sequential(resumed).load_state_dict(torch.nn.Sequential(cached).state_dict())
    train([resident, resumed])
    assert_same(resident, resumed)


def test_rows_in_an_unflushed_cache_are_loaded():
    module = split(locations=("DEVICE", "MANAGED_CACHING"))
    saved = copy.deepcopy(module.state_dict()) | {
        "cache_hash_size_cumsum": torch.tensor([-1, 0, 30]),
        "lxu_cache_state": torch.tensor([[-1, 7]]),
        "lxu_cache_weights": torch.full((2, 12), 5.0),
    }
    module.load_state_dict(saved)
    assert (module.split_embedding_weights()[1] == 5).nonzero()[:, 0].tolist() == [7] * 12


def test_a_checkpoint_that_does_not_fit_is_refused():
    module = split(optimizer=OptimType.ADAM)
    with pytest.raises(RuntimeError, match="momentum1_dev is missing"):
        module.load_state_dict(split().state_dict())
    with pytest.raises(RuntimeError, match=r"rows_per_table is \[12, 29\]"):
        module.load_state_dict(split(shapes=[(12, 4), (29, 12)]).state_dict(), strict=False)


def test_copies_train_alike():
    module = split(optimizer=OptimType.ADAM)
    train([module])
    with torch.device("meta"):
        assigned = split("meta", optimizer=OptimType.ADAM)
    assigned.load_state_dict(module.state_dict(), assign=True)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), assigned]
    train([module, *copies])
    for each in copies:
        assert_same(module, each)


def test_a_converted_module_keeps_its_values_and_its_flat_buffer():
    module, plain = split(optimizer=OptimType.ADAM), split(optimizer=OptimType.ADAM)
    module.bfloat16().float()
    for own, other in zip(*(m.split_embedding_weights() for m in (module, plain)), strict=True):
        assert torch.equal(own, other.copy_(other.bfloat16()))
    train([module, plain])
    assert_same(module, plain)
    assert module.weights_dev.data_ptr() == module.split_embedding_weights()[0].data_ptr()


def test_flat_buffers_are_views():
    module = split(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    assert module.weights_physical_offsets == [0, 36]
    module.weights_dev[36] = module.momentum1_dev[9] = 7
    assert (
        module.split_embedding_weights()[1][0, 0] == module.get_optimizer_state()[1]["sum"][0] == 7
    )
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([0], [0, 1], [1], [0])))
    assert module.weights_dev[36] == module.momentum1_dev[9] == 0
    assert not hasattr(module, "momentum2_dev")


@spec.optimizer
class SignSGD:
    lr: float = 0.5
    boost: float = 1.0

    def update(self, w, g):
        return w - self.lr * self.boost * spec.sign(g)


@pytest.mark.parametrize("optimizer", [SignSGD, optim.from_spec(SignSGD)])
def test_a_users_own_optimizer_keeps_its_defaults(optimizer):
    module = split(optimizer=optimizer, boost=4)
    before = module.split_embedding_weights()[0][3].clone()
    module(torch.tensor([3]), torch.tensor([0, 1, 1])).sum().backward()
    assert torch.equal(module.split_embedding_weights()[0][3], before - 2)


def test_the_largest_counter_is_that_of_all_tables():
    module = split(
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay_mode=fbgemm.WeightDecayMode.COUNTER,
        counter_based_regularization=fbgemm.CounterBasedRegularizationDefinition(
            max_counter_update_freq=3
        ),
    )
    for _ in range(3):
        module(torch.tensor([3]), torch.tensor([0, 1, 1])).sum().backward()
    assert module.fused.table_state(1)["largest_counter"] == 2
    assert module.state_dict()["max_counter"].tolist() == [3]


def test_no_optimizer_gives_a_sparse_gradient(hardware):
    module = split(hardware, shapes=[(9, 4), (30, 4)], optimizer=OptimType.NONE)
    inputs = (torch.tensor(each, device=hardware) for each in ([3, 3, 5], [0, 2, 3]))
    module(*inputs, total_unique_indices=2).sum().backward()
    gradient = module.weights_dev.grad.coalesce()
    assert (gradient.shape, gradient.indices().tolist()) == ((39, 4), [[3, 14]])
    assert gradient.values().tolist() == [[2] * 4, [1] * 4]
    module.load_state_dict(module.state_dict())


def test_variable_batches_fill_the_callers_buffer(hardware):
    ours, plain = split(hardware), split(hardware)
    buffer, sizes = torch.zeros(50, device=hardware), [[1, 2], [1, 0]]
    inputs = torch.tensor([1, 2, 3, 4], device=hardware), torch.arange(5, device=hardware)
    for _ in range(2):
        blocks = plain(*inputs, batch_size_per_feature_per_rank=sizes)
        output = ours(
            *inputs,
            batch_size_per_feature_per_rank=sizes,
            vbe_output=buffer,
            vbe_output_offsets=torch.tensor([[40, 0], [20, 30]]),
        )
        assert torch.equal(torch.cat([buffer[40:44], buffer[:12], buffer[20:28]]), blocks)
        output.square().sum().backward()
        blocks.square().sum().backward()
    assert_same(ours, plain)


def test_dense_tables_refuse_too_many_rows_before_allocating():
    with pytest.raises(ValueError, match="a module holds at most"):
        fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(2**31, 64)] * 2, use_cpu=True)


def test_dense_tables_run_under_the_compiler():
    dense = fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(3, 5), (2, 3)], use_cpu=True)
    torch.compile(dense, backend="eager")(torch.tensor([2, 0]), torch.arange(3)).sum().backward()
    assert dense.weights.grad.tolist() == [0] * 10 + [1] * 8 + [0] * 3


def test_dense_tables_follow_their_parameter():
    module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(SHAPES, use_cpu=True)
    inputs = sample([9, 30], 4, "cpu")
    expected = module(*inputs)
    torch.testing.assert_close(copy.deepcopy(module).half()(*inputs), expected, atol=0.01, rtol=0)
    module.weights.data = module.weights.data * 2
    assert torch.equal(module(*inputs), 2 * expected)


def test_dense_tables_take_sequences_and_variable_batches():
    dense = fbgemm.DenseTableBatchedEmbeddingBagsCodegen
    indices, offsets = torch.tensor([1, 2, 2]), torch.tensor([0, 1, 2, 3])
    for pooling, sizes in (("none", None), ("sum", [[1, 1], [0, 1], [0, 0]])):
        module = dense([(3, 4), (5, 4)], [0, 1, 1], pooling_mode=pooling, use_cpu=True)
        rows = [1, 5, 5] if sizes is None else [1, 2, 5]
        output = module(indices, offsets, batch_size_per_feature_per_rank=sizes)
        expected = module.weights.view(-1, 4)[rows].view(output.shape)
        gradients = (
            torch.autograd.grad(y.square().sum(), module.weights) for y in (output, expected)
        )
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(*gradients)


def quantized(**options):
    specs = [("a", 5, 8, SparseType.INT8, EmbeddingLocation.HOST)]
    return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)


def test_quantized_rows_are_updated_in_place_and_saved():
    module = quantized(index_remapping=[torch.tensor([-1, 4, 0])], output_dtype=SparseType.FP32)
    header = torch.tensor([0.5, 1]).half().view(torch.uint8)
    row = torch.cat([header, torch.arange(8, dtype=torch.uint8)])
    module.embedding_inplace_update_internal([0, 0], [0, 1], torch.cat([row + 1, row]))
    module.embedding_inplace_update([0], [[0]], [row[None]])
    _, scale, bias = module.split_embedding_weights_with_scale_bias(2)[0]
    assert (scale[:, 0].tolist(), bias[4].item()) == ([0.5, 0, 0, 0, 0.5], 1)
    loaded = quantized(output_dtype=SparseType.FP32)
    loaded.load_state_dict(module.state_dict())
    assert loaded(torch.arange(3), torch.tensor([0, 3])).tolist() == [list(range(2, 10))]


@pytest.mark.parametrize("option", [{"reverse_qparam": True}, {"scale_bias_size_in_bytes": 8}])
def test_other_quantized_headers_are_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        quantized(**option)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_is_refused():
    table = ("", 9, 4, SparseType.INT8, EmbeddingLocation.HOST)
    served = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen([table] * 2, device="cpu")
    dense = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(SHAPES, use_cpu=True)
    for module in (split(), split().bags, served, served.bags, dense):
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot"):
            torch.jit.trace(module, (torch.arange(2), torch.arange(3)))
