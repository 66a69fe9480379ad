"""A checkpoint names its pooling, and its tables are read where the loader leaves them."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from kernelgen import Table
from kernelgen.quantized import QuantizedEmbeddingBags
from tests.processes import ROOT, run_python
from tests.quantized.oracle import assert_matches, fill, sample

TABLES, FORMATS = [Table(20, 13), Table(20, 8), Table(20, 5)], ["int8", "int4", "int8"]


def new(pooling="sum", device="cpu", **options):
    remappings = {0: torch.randint(-1, 20, (30,)), 2: torch.randint(-1, 20, (25,))}
    return QuantizedEmbeddingBags(
        TABLES, FORMATS, pooling, device, remappings=remappings, **options
    )


@pytest.fixture
def inputs():
    return sample([30, 20, 25], 9, "cpu")


def mapped_from(file):
    """The addresses at which this process has that file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ends = [line.split()[0].split("-") for line in lines if line.endswith(str(file))]
    return [range(int(first, 16), int(stop, 16)) for first, stop in ends]


def lies_in(module, file):
    tensors = [*module.weights, *module.remappings.values()]
    return all(any(x.data_ptr() in part for part in mapped_from(file)) for x in tensors)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("was", "wanted", "stored_as"), [("mean", "sum", dict), ("sum", "mean", copy.deepcopy)]
)
def test_another_pooling_is_refused_before_anything_loads(inputs, strict, was, wanted, stored_as):
    saved = stored_as(nn.Sequential(fill(new(was))).state_dict())
    model = nn.Sequential(fill(new(wanted)))
    before = model[0](*inputs)
    with pytest.raises(RuntimeError, match=f"pooling='{was}', but the module has '{wanted}'"):
        model.load_state_dict(saved, strict)
    assert torch.equal(model[0](*inputs), before)
    model.load_state_dict({k: v for k, v in saved.items() if "pooled_by." not in k}, strict)
    assert torch.equal(model[0].weights[1], saved["0.weight.table1.int4"])


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_a_mapped_checkpoint_is_read_in_place(inputs, built_on, tmp_path):
    source, module, file = fill(new()), new(device=built_on), tmp_path / "saved.pt"
    torch.save(source.state_dict(), file)
    module.load_state_dict(torch.load(file, mmap=True), assign=True)
    assert torch.equal(module.eval().half().float()(*inputs), source(*inputs))
    assert lies_in(module, file)

    twin = copy.deepcopy(module)
    assert torch.equal(twin(*inputs), source(*inputs))
    assert twin.padded_weights[0].shape == source.padded_weights[0].shape
    module.set_remappings({0: torch.arange(30) % 20, 2: torch.arange(25) % 7})
    assert any(module.weights[0].data_ptr() in part for part in mapped_from(file))
    assert_matches(module, *inputs)
    module.load_state_dict(fill(twin).state_dict())
    assert torch.equal(module(*inputs), twin(*inputs))
    assert torch.equal(torch.load(file)["weight.table0.int8"], source.weights[0])


@pytest.mark.libraries
def test_safetensors_are_read_in_place(inputs, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, module, file = fill(new()), new(device="meta"), tmp_path / "saved.safetensors"
    safetensors.save_file(source.state_dict(), file)
    module.load_state_dict(safetensors.load_file(file), assign=True)
    assert torch.equal(module(*inputs), source(*inputs)) and lies_in(module, file)


def test_assigned_tables_move_with_their_padding(hardware, inputs):
    source, module = fill(new()), new(device="meta")
    module.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    assert_matches(module.to(hardware), *(each.to(hardware) for each in inputs))
    padded = new(device="meta", row_alignment=16)
    padded.load_state_dict(source.state_dict(), assign=True)
    assert [each.shape[1] for each in padded.padded_weights] == [32, 16, 16]


def test_an_assigned_table_outlives_the_sharing_of_its_source(inputs):
    saved, module = copy.deepcopy(fill(new()).state_dict()), new(device="meta")
    module.load_state_dict(saved, assign=True)
    module(*inputs)
    saved["weight.table2.int8"].share_memory_()[:, 4:] = 7
    assert (module.weights[2][:, 4:] == 7).all()
    assert_matches(module, *inputs)


def test_a_table_may_end_where_memory_does():
    """The page after each table cannot be read, so a wider load would end the process."""
    program = """
import ctypes, mmap, torch
from kernelgen import Table
from kernelgen.quantized import QuantizedEmbeddingBags
from tests.quantized.oracle import fill

def at_an_end(tensor):
    memory = torch.frombuffer(mmap.mmap(-1, 5 * mmap.PAGESIZE), dtype=torch.uint8)
    end = 4 * mmap.PAGESIZE
    last_page = ctypes.c_void_p(memory.data_ptr() + end)
    assert not ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0)
    return memory[end - tensor.numel() : end].view(tensor.shape).copy_(tensor)

for row_format in "int8", "int4", "fp32":
    tables = [Table(9, dim) for dim in (1, 3, 17, 129, 300)]
    source = fill(QuantizedEmbeddingBags(tables, row_format))
    module = QuantizedEmbeddingBags(tables, row_format, device="meta")
    saved = {key: at_an_end(each) for key, each in source.state_dict().items()}
    module.load_state_dict(saved, assign=True)
    assert module.weights[0].data_ptr() == next(iter(saved.values())).data_ptr()
    inputs = torch.arange(45) % 9, torch.arange(46)
    assert torch.equal(module(*inputs), source(*inputs))
"""
    run_python("-c", program, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")
