"""A managed table lives in host memory, and its views are tensors on the module's device."""

import copy
import gc

import pytest
import torch

from kernelgen.fbgemm import (
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    OptimType,
    RecordCacheMetrics,
    SparseType,
)
from tests.fbgemm.small_modules import assert_same, split, train

MANAGED = ["MANAGED", "MANAGED_CACHING"]


def rows_read(module, ids):
    """Of the first table."""
    offsets = torch.arange(2 * len(ids) + 1, device=ids.device).clamp(max=len(ids))
    return module(ids, offsets)[:, : module.dims[0]]


@pytest.mark.parametrize("location", MANAGED)
def test_views_are_read_and_written_with_the_devices_ids(hardware, location):
    options = {"optimizer": OptimType.PARTIAL_ROWWISE_ADAM, "cache_load_factor": 0.5}
    modules = [split(hardware, (where, where), **options) for where in (location, "DEVICE")]
    ids = torch.tensor([1, 8, 3], device=hardware)
    for _ in range(2):
        train(modules)
        for module in modules:
            states = module.get_optimizer_state()[1].values()
            for view in (*module.split_embedding_weights(), *states):
                assert view.device == hardware
                view[ids] = view[ids].flip(0) * 2
    train(modules)
    assert_same(*modules)
    flat = modules[0].get_states("weights")
    for buffer in (flat.uvm, modules[0].weights_uvm):
        assert torch.equal(buffer, modules[1].weights_dev)
    assert modules[0].get_optimizer_buffer("momentum1_uvm").device == flat.dev.device == hardware


def test_a_view_of_an_uncached_table_stays_current(hardware):
    module, twin = (split(hardware, (where, where)) for where in ("MANAGED", "DEVICE"))
    held, ids = module.split_embedding_weights()[0], torch.tensor([2, 5], device=hardware)
    offsets = torch.tensor([0, 1, 2, 2, 2], device=hardware)
    for each in (module, twin):
        output = each(ids, offsets)
        each.prefetch(ids, offsets)
        output.sum().backward()
    assert torch.equal(held, twin.split_embedding_weights()[0])
    for value in (7, 8, 9):  # none of these lookups gets its backward
        held[ids] = value
        assert (rows_read(module, ids) == value).all()


@pytest.mark.parametrize("location", MANAGED)
def test_a_checkpoint_is_on_the_host_and_has_the_latest_writes(hardware, location):
    module = split(hardware, (location, "DEVICE"))
    held, busy = module.split_embedding_weights()[0], torch.ones(1 << 20, device=hardware)
    for value in range(3):
        busy = busy.repeat(16 if busy.is_cuda else 1).sort().values[: 1 << 20]
        held.copy_(busy[0] * value)
        assert module.bags.weights[0].eq(value).all()
    saved = module.state_dict()["weights_uvm"]
    assert saved.is_cpu and saved.eq(2).all()


def test_a_view_outlives_its_module(hardware):
    module = split(hardware, ("MANAGED", "MANAGED_CACHING"), [(9, 4), (30_000, 12)])
    view = module.split_embedding_weights()[1][5:].data
    expected = view.clone()
    del module
    gc.collect()
    split(hardware, ("MANAGED", "MANAGED"), [(9, 4), (30_000, 12)]).init_embedding_weights_uniform(
        5, 6
    )
    assert torch.equal(view.add_(1), expected + 1)


def test_views_take_none_of_the_devices_memory(hardware):
    if hardware.type != "cuda":
        pytest.skip("no GPU")
    module = split(hardware, ("MANAGED", "MANAGED"), [(9, 4), (1 << 18, 16)], optimizer="ADAM")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    views = module.split_embedding_weights(), module.get_all_states(), module.get_optimizer_state()
    assert views and torch.cuda.max_memory_allocated() - before < 1 << 20


def test_misses_are_counted_by_call_and_by_distinct_row(hardware):
    metrics = RecordCacheMetrics(True, False)
    locations = ("MANAGED_CACHING", "DEVICE")
    module = split(hardware, locations, record_cache_metrics=metrics, cache_load_factor=1.0)
    for ids in ([1, 1, 2], [2, 1], [2, 3, 3]):
        rows_read(module, torch.tensor(ids, device=hardware))
    assert module.get_cache_miss_counter().tolist() == module.cache_miss_counter.tolist() == [2, 3]
    assert module.step == 3


@pytest.mark.parametrize("location", MANAGED)
def test_fp8_tables_train_alike_wherever_they_are(hardware, location):
    options = {"weights_precision": SparseType.NFP8, "cache_precision": SparseType.FP16}
    options |= {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    module, twin = (split(hardware, (where, where), **options) for where in (location, "DEVICE"))
    module.init_embedding_weights_uniform(1, 2)
    first = module.split_embedding_weights()[1].float()
    assert first.unique().tolist() == [1 + eighth / 8 for eighth in range(9)]
    twin.load_state_dict(copy.deepcopy(module.state_dict()))
    train([module, twin])
    for each in (module, twin):
        each.reset_embedding_weight_momentum(*map(torch.tensor, ([3], [0, 1], [1], [0])))
    ours, theirs = (each.split_embedding_weights()[1].float() for each in (module, twin))
    assert torch.equal(ours, theirs) and not ours[3].any() and ours[4:].mean() < first[4:].mean()


def test_flat_buffers_are_views_of_all_the_tables(hardware):
    shapes, options = [(9, 3), (30, 12)], {"optimizer": OptimType.PARTIAL_ROWWISE_ADAM}
    modules = [split(hardware, each, shapes, **options) for each in (MANAGED, ["DEVICE"] * 2)]
    for dtype in (torch.float32, torch.float16):
        train([each.to(dtype) for each in modules])
        for module, where in zip(modules, ("uvm", "dev"), strict=True):
            for name in (f"weights_{where}", f"momentum1_{where}", "momentum2_dev"):
                getattr(module, name)[5:].mul_(2)
        train(modules)
        assert_same(*modules)
    saved = modules[0].state_dict()["weights_uvm"]
    assert saved.data_ptr() == modules[0].bags.weights[0].data_ptr()  # so it takes no memory


@pytest.mark.parametrize("location", MANAGED)
def test_quantized_views_are_on_the_device_too(hardware, location):
    specs = [("", 9, 4, SparseType.FP32, EmbeddingLocation[location])] * 2
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=hardware)
    ids, (view, _) = torch.tensor([2, 5], device=hardware), module.split_embedding_weights()[0]
    assert view.device == module.weights_uvm.device == hardware
    view.view(torch.float32)[ids] = 7
    saved = module.state_dict()["bags.weight.table0.fp32"]
    assert saved.is_cpu and saved.view(torch.float32).sum() == 7 * 8
    assert (rows_read(module, ids) == 7).all()
