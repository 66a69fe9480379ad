"""Each key of a checkpoint is a buffer, which libraries and tracers may replace."""

import copy
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from kernelgen import HostTable, Table
from kernelgen.quantized import Minifloat, QuantizedEmbeddingBags, Scaled, holder
from tests.processes import ROOT, run_python
from tests.quantized.oracle import assert_matches, fill, sample

# The first has padded rows. All three are named like attributes of a module.
TABLES = [Table(20, 13, "type"), Table(20, 8, "training"), HostTable(20, 8, "cpu")]


def new(device, tables=TABLES, formats="int8", **options):
    remappings = {0: torch.randint(-1, 20, (30,))}
    module = QuantizedEmbeddingBags(
        tables, formats, "sum", device, remappings=remappings, **options
    )
    return fill(module).eval()


@pytest.fixture
def inputs(hardware):
    return sample([30, 20, 20], 4, hardware)


def test_saved_tensors_are_contiguous_and_stand_alone(hardware):
    module = new(hardware)
    saved = module.state_dict()
    assert list(saved) == [name for name, _ in module.named_buffers() if "ends" not in name]
    for each in saved.values():
        assert each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes


@pytest.mark.parametrize("compiles", [False, True])
def test_replaced_buffers_are_used_and_not_written_to(hardware, inputs, compiles):
    def call(buffers):
        return torch.func.functional_call(module, buffers, inputs)

    tables = [Table(20, 13), Table(20, 8), Table(20, 8)]
    module, other = new(hardware, tables), new(hardware, tables)
    before, expected = module(*inputs), other(*inputs)
    call = torch.compile(call, backend="aot_eager") if compiles else call
    assert torch.equal(call(other.state_dict()), expected)
    assert torch.equal(module(*inputs), before) and torch.equal(other(*inputs), expected)


def test_a_buffer_of_the_wrong_shape_is_refused(hardware, inputs):
    module = new(hardware, [Table(20, 8)] * 3)
    module.weight.table1.int8 = module.weights[1][:-1]
    with pytest.raises(RuntimeError, match=r"weight\.table1\.int8 must be \[20, 12\] bytes"):
        module(*inputs)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(hardware, inputs, tmp_path):
    tables = [Table(20, 13), Table(20, 8), HostTable(20, 8)]
    saved, loaded = (nn.Sequential(new(hardware, tables)) for _ in range(2))
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path, no_dist=True)
    state = get_model_state_dict(loaded)
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    set_model_state_dict(loaded, state)
    assert torch.equal(loaded[0](*inputs), saved[0](*inputs))


@pytest.mark.libraries
def test_lightning(inputs, hardware, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.served = new("cpu")

    task = Task()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(task)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = Task.load_from_checkpoint(tmp_path / "saved.ckpt")
    assert torch.equal(loaded.served.to(hardware)(*inputs), task.served.to(hardware)(*inputs))


def test_a_lookup_never_sees_half_a_load(hardware, inputs):
    def load():
        for turn in range(200):
            module.load_state_dict(states[turn % 2])

    module, sources = new(hardware), [new(hardware), new(hardware)]
    states, expected = [x.state_dict() for x in sources], [x(*inputs) for x in sources]
    module.load_state_dict(states[0])
    (loader := threading.Thread(target=load)).start()
    outputs = [module(*inputs)]
    while loader.is_alive():
        outputs.append(module(*inputs))
    assert all(any(torch.equal(output, each) for each in expected) for output in outputs)


def test_a_load_keeps_the_memory_and_a_missing_key_loads_nothing(hardware, inputs):
    module, saved = new(hardware), new(hardware).state_dict()
    before, addresses = module(*inputs), [each.data_ptr() for each in module.buffers()]
    with pytest.raises(RuntimeError, match=r"remapping\.type is missing"):
        module.load_state_dict({key: x for key, x in saved.items() if "weight" in key})
    assert torch.equal(module(*inputs), before)
    module.load_state_dict(saved)
    assert [each.data_ptr() for each in module.buffers()] == addresses


def test_skipped_ids_survive_moves_and_new_remappings(hardware):
    module, ids = new("cpu", bad_ids="skip"), torch.tensor([99, 99, 1])
    module(ids, torch.arange(4))
    module.share_memory()
    assert all(each.is_shared() for each in module.buffers())
    module.to(hardware).half().set_remappings({})
    assert_matches(module, ids.to(hardware), torch.arange(4, device=hardware))
    assert module.skipped_ids == 4


def test_rows_are_freed_with_the_module_and_no_collection(hardware, inputs):
    module = new(hardware)
    module(*inputs)
    reference = weakref.ref(module.engine)
    del module
    assert reference() is None


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_an_exported_program_reports_bad_ids_and_runs_elsewhere(hardware, inputs, tmp_path):
    tables = [Table(20, 13), Table(20, 8), Table(20, 8)]
    module = new(hardware, tables, [Scaled(1), Minifloat(4, 2, 1), Scaled(1)])
    program = torch.export.export(module, inputs)
    with pytest.raises(IndexError, match="out of range for table"):
        program.module()(inputs[0] + 30, inputs[1])
        module.check()
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((inputs, module(*inputs)), tmp_path / "call.pt")
    serve = (
        "import sys, torch, kernelgen.quantized\n"
        "inputs, expected = torch.load(sys.argv[1] + '/call.pt')\n"
        "program = torch.export.load(sys.argv[1] + '/program.pt2').module()\n"
        "assert all(torch.equal(program(*inputs), expected) for _ in range(2))"
    )
    run_python("-c", serve, tmp_path, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")


@pytest.mark.filterwarnings("ignore:No complete tensor")
@pytest.mark.parametrize("strict", [False, True])
def test_padded_rows_are_exported_from_an_accelerator(
    hardware, inputs, strict, monkeypatch, tmp_path
):
    """On a CPU, `cpu()` is made to copy as it does from any other device."""
    monkeypatch.setattr(holder, "_SAVED_WHOLE", ("meta",))
    module = new(hardware, [Table(20, 8)] * 3, row_alignment=16)
    program = torch.export.export(module, inputs, strict=strict)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu", copy=True))
        torch.export.save(program, tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    assert torch.equal(loaded(*inputs), module(*inputs))


def test_a_program_whose_buffers_lie_apart_still_runs(hardware, inputs):
    module = new(hardware, [Table(20, 13), Table(20, 8), Table(20, 8)])
    program = torch.export.export(module, inputs).module()
    for each in program.buffers():
        each.data = each.clone()
    assert torch.equal(program(*inputs), module(*inputs))
    program.load_state_dict(fill(module).state_dict())
    assert torch.equal(program(*inputs), module(*inputs))
    with pytest.raises(IndexError, match="out of range for table"):
        program(inputs[0] + 30, inputs[1]).cpu()
        program(*inputs).cpu()


def test_an_assigned_remapping_outlives_the_sharing_of_its_source():
    source, module = new("cpu"), QuantizedEmbeddingBags(TABLES, device="meta")
    saved = {key: each.clone() for key, each in source.state_dict().items()}
    inputs = sample([30, 20, 20], 4, source.device)
    module.load_state_dict(saved, assign=True)
    module(*inputs)
    remapping = saved["remapping.type"].share_memory_()
    assert module.remappings["type"].data_ptr() == remapping.data_ptr()
    for each in remapping, source.remappings["type"]:
        each.fill_(3)
    assert torch.equal(module(*inputs), source(*inputs))


@pytest.mark.parametrize(
    "share", [ForkingPickler.dumps, lambda module: module.weights[0].share_memory_()]
)
@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_lookups_follow_rows_that_move_to_shared_memory(share, copier):
    module = copier(new("cpu"))
    inputs, saved = sample([30, 20, 20], 4, module.device), module.state_dict()
    expected = copy.deepcopy(saved)
    module(*inputs)
    share(module)
    assert_matches(fill(module), *inputs)
    assert all(torch.equal(saved[key], expected[key]) for key in saved if "cpu" not in key)


def test_tensors_of_inference_mode_can_be_assigned_and_then_loaded_over(hardware, inputs):
    first, second = new(hardware), new(hardware)
    module = QuantizedEmbeddingBags(TABLES, device="meta")
    with torch.inference_mode():
        module.load_state_dict({k: x.clone() for k, x in first.state_dict().items()}, assign=True)
    module.load_state_dict(second.state_dict())
    assert torch.equal(module(*inputs), second(*inputs))


def test_a_program_whose_rows_lie_apart_copies_them_once_for_each_write(inputs, hardware):
    module = new(hardware, [Table(20, 13), Table(20, 8), Table(20, 8)])
    program = torch.export.export(module, inputs).module()
    for each in program.buffers():
        each.data = each.clone()
    program(*inputs)
    program.load_state_dict(fill(module).state_dict())
    program(*inputs)
    with mock.patch.object(type(module.engine), "load") as load:
        assert torch.equal(program(*inputs), module(*inputs))
    load.assert_not_called()
