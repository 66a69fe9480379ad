"""Lookups that train nothing under `torch.compile`: on a GPU, with mode="reduce-overhead"."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from kernelgen import EmbeddingBags, Table, fbgemm, optim
from kernelgen.quantized import quantize
from kernelgen.tables.forward import ForwardPass


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield


def compiled(function, device):
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, **options)


def new_bags(device, kind="plain"):
    if kind == "dense adapter":
        sizes = [(9, 8), (9, 12)]
        bags = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(sizes, use_cpu=device.type == "cpu")
        nn.init.normal_(bags.weights)
        return bags
    bags = EmbeddingBags([Table(9, 8, "user"), Table(9, 12, "item")], device=device)
    if kind == "fused":
        optim.SGD(bags)
    return quantize(bags, "int8") if kind == "quantized" else bags


def batch(device):
    return torch.randint(9, (8,), device=device), torch.arange(0, 9, 2, device=device)


def assert_follows(call, bags, device):
    """Enough calls to warm up, capture and replay. An eager call would follow any change itself."""
    batches = [batch(device) for _ in range(4)]
    found = [call(*each).clone() for each in batches]
    assert all(map(torch.equal, found, (bags(*each).relu() for each in batches)))


@pytest.mark.parametrize("kind", ["plain", "fused", "quantized", "dense adapter"])
def test_a_replay_runs_no_python_of_ours(hardware, kind, monkeypatch):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    bags = new_bags(hardware, kind)
    call = compiled(lambda *inputs: bags(*inputs).relu(), hardware)
    assert_follows(call, bags, hardware)
    inputs = batch(hardware)
    expected = bags(*inputs).relu()
    monkeypatch.setattr(ForwardPass, "run", None)
    monkeypatch.setattr(type(bags.engine), "look_up", None)
    assert torch.equal(call(*inputs), expected)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("kind", ["plain", "fused", "dense adapter"])
def test_tables_that_change_or_move_are_followed(hardware, kind):
    bags = new_bags(hardware, kind)
    call = compiled(lambda *inputs: bags(*inputs).relu(), hardware)
    assert_follows(call, bags, hardware)
    first = next(bags.parameters())
    first.add_(1)
    assert_follows(call, bags, hardware)
    first.data = torch.randn_like(first)
    assert_follows(call, bags, hardware)
    assert_follows(call, bags, hardware)
    saved = {name: x * 2 if x.is_floating_point() else x for name, x in bags.state_dict().items()}
    bags.load_state_dict(saved, assign=True)
    assert_follows(call, bags, hardware)


def test_functional_call_reads_the_tables_that_it_is_given(hardware):
    def with_table(table, *inputs):
        return torch.func.functional_call(bags, {"weight.item": table}, inputs)

    bags, call = new_bags(hardware), compiled(with_table, hardware)
    for _ in range(4):
        inputs = torch.randn(9, 12, device=hardware), *batch(hardware)
        assert torch.equal(call(*inputs).clone(), with_table(*inputs))
    with pytest.raises(ValueError, match=r"table 'item' is \[9, 12\], got \[9, 8\]"):
        call(torch.ones(9, 8, device=hardware), *batch(hardware))


@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_a_bad_id_in_a_replay_is_named_by_check(hardware, kind):
    bags = new_bags(hardware, kind)
    call = compiled(lambda *inputs: bags(*inputs).relu(), hardware)
    assert_follows(call, bags, hardware)
    indices, offsets = batch(hardware)
    indices[5] = 9
    with pytest.raises(IndexError, match=r"id 9 at position 5 .* 'item'"):
        call(indices, offsets)
        bags.check()
    assert_follows(call, bags, hardware)


def test_an_exported_program_can_be_captured(hardware):
    bags = new_bags(hardware)
    program = torch.export.export(bags, batch(hardware)).module()
    assert_follows(compiled(lambda *inputs: program(*inputs).relu(), hardware), bags, hardware)
