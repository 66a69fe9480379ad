"""Through each library's own way of saving, a run resumes to the bits of one that never stopped."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from kernelgen import optim
from tests.contracts.comparing import assert_same_bits, assert_same_state, differences, snapshot
from tests.contracts.subjects import (
    DIMS,
    DenseGradients,
    FbgemmDense,
    FbgemmInference,
    FbgemmTraining,
    Fused,
    Host,
    Serving,
    Virtual,
    generator_for,
    subjects,
)

STATEFUL = subjects(lambda kind: kind.has_state)
FUSED = subjects(among=[Fused, Host, Virtual])


def stopped_and_new(kind, device):
    stopped, new = kind(device).train(range(2)), kind(device, seed=1)
    assert differences(new.state(), stopped.state())
    return stopped, new


def assert_resumes(resumed, stopped):
    assert_same_state(resumed.state(), stopped.state())
    assert_same_state(resumed.train(range(2, 4)).state(), stopped.train(range(2, 4)).state())


def pass_on_the_optimizer(stopped, resumed, folder):
    if stopped.optimizer is not None:
        torch.save(stopped.optimizer.state_dict(), folder / "optimizer.pt")
        resumed.optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))


@pytest.mark.libraries
@pytest.mark.parametrize("whole", ["file", "model"])
@STATEFUL
def test_safetensors(kind, hardware, whole, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (stopped, resumed), file = stopped_and_new(kind, hardware), tmp_path / "model.safetensors"
    if whole == "file":
        safetensors.save_file(stopped.module.state_dict(), file)
        resumed.module.load_state_dict(safetensors.load_file(file))
    else:
        safetensors.save_model(stopped.module, file)
        safetensors.load_model(resumed.module, file)
    pass_on_the_optimizer(stopped, resumed, tmp_path)
    assert_resumes(resumed, stopped)


@pytest.fixture
def new_accelerator(hardware):
    """accelerate keeps its device in a state that the whole process shares."""
    accelerate = pytest.importorskip("accelerate")
    yield lambda: accelerate.Accelerator(cpu=hardware.type == "cpu")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def prepared(subject, accelerator):
    subject.module, subject.optimizer = accelerator.prepare(subject.module, subject.optimizer)
    return accelerator


@pytest.mark.libraries
@STATEFUL
def test_accelerates_state(kind, hardware, new_accelerator, tmp_path):
    stopped, resumed = kind(hardware), kind(hardware, seed=1)
    accelerator = prepared(stopped, new_accelerator())
    stopped.train(range(2))
    accelerator.save_state(tmp_path)
    prepared(resumed, new_accelerator()).load_state(tmp_path)
    assert_resumes(resumed, kind(hardware).train(range(2)))


@pytest.mark.libraries
@STATEFUL
def test_accelerates_model_file_holds_every_table(kind, hardware, new_accelerator, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    module = kind(hardware).train(range(2)).module
    new_accelerator().save_model(module, tmp_path)
    assert_same_bits(safetensors.load_file(tmp_path / "model.safetensors"), module.state_dict())


@pytest.mark.libraries
@subjects(among=[DenseGradients, Fused, Host, FbgemmDense])
def test_accelerate_loads_a_model_key_by_key(kind, hardware, new_accelerator, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stopped, resumed = stopped_and_new(kind, hardware)
    new_accelerator().save_model(stopped.module, tmp_path)
    accelerate.load_checkpoint_in_model(resumed.module, tmp_path)
    pass_on_the_optimizer(stopped, resumed, tmp_path)
    assert_resumes(resumed, stopped)


class Recommender(nn.Module):
    """Tables and a dense head, under one optimizer."""

    def __init__(self, kind, device, seed):
        super().__init__()
        subject = kind(device, seed)
        self.tables, self.fused, self.inputs = subject.module, subject.optimizer, subject.inputs
        self.head = nn.Linear(sum(DIMS), 1, bias=False)
        nn.init.normal_(self.head.weight, generator=generator_for(seed))
        self.head.to(device)

    def new_optimizer(self):
        return optim.Combined(self.fused, torch.optim.Adam(self.head.parameters()))

    def forward(self, seed):
        return self.head(self.tables(*self.inputs(int(seed)).values())).sin().sum()


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on loggers and workers
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@FUSED
def test_lightning(kind, hardware, precision, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.model = Recommender(kind, hardware, seed)

        def training_step(self, batch):
            return self.model(self.global_step)

        def configure_optimizers(self):
            optimizer = self.model.new_optimizer()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    def fit(task, epochs, **options):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(
            accelerator=hardware.type,
            devices=1,
            precision=precision,
            max_epochs=epochs,
            gradient_clip_val=1.0,
            default_root_dir=tmp_path,
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(task, torch.utils.data.DataLoader(range(2)), **options)
        return trainer, snapshot([task.state_dict(), trainer.optimizers[0].state_dict()])

    stopped, halfway = fit(Task(seed=0), 1)
    stopped.save_checkpoint(tmp_path / "saved.ckpt")
    _, expected = fit(Task(seed=0), 2)
    assert "/0/model.tables.weight.c" in differences(expected, halfway)
    assert_same_state(fit(Task(seed=1), 2, ckpt_path=tmp_path / "saved.ckpt")[1], expected)


def through_transformers(kind, module, folder):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "recommender"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.head = nn.Linear(2, 2)
            self.tables = kind.new_module(None)
            self.post_init()

    model = Model(Config())
    model.tables = module
    model.save_pretrained(folder)
    return Model.from_pretrained(folder).train().tables


@pytest.mark.libraries
@STATEFUL
def test_transformers(kind, hardware, tmp_path):
    """It assigns to the attribute that each key names, so other keys may fail, but only aloud."""
    stopped = kind(hardware).train(range(2))
    try:
        loaded = through_transformers(kind, stopped.module, tmp_path).to(hardware)
    except (AttributeError, RuntimeError):
        assert issubclass(kind, Virtual | Serving | FbgemmTraining | FbgemmInference)
        return
    resumed = kind(hardware, seed=1, module=loaded)
    pass_on_the_optimizer(stopped, resumed, tmp_path)
    assert_resumes(resumed, stopped)


def through_distributed_checkpoint(stopped, resumed, folder, options=None):
    """Each is a module and its optimizers. The loader fills the tensors of the one that resumes."""
    parts = ("model_state_dict", "optim_state_dict")
    saved = dict(zip(parts, get_state_dict(*stopped, options=options), strict=True))
    dcp.save(saved, checkpoint_id=folder, no_dist=True)
    loaded = dict(zip(parts, get_state_dict(*resumed, options=options), strict=True))
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    set_state_dict(*resumed, **loaded, options=options)


ONE_PROCESS = pytest.mark.filterwarnings("ignore:torch.distributed is")


@ONE_PROCESS
@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@subjects(among=[DenseGradients, Fused, Host])
def test_distributed_checkpoint(kind, hardware, flat, tmp_path):
    """A virtual table is left out, since this loader needs tensors of a known size."""
    stopped, resumed = stopped_and_new(kind, hardware)
    pairs = [(nn.ModuleDict({"tables": x.module}), x.optimizer) for x in (stopped, resumed)]
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    through_distributed_checkpoint(*pairs, tmp_path, options)
    assert_resumes(resumed, stopped)


@FUSED
@pytest.mark.parametrize("steps", [0, 2])
def test_get_state_dict_changes_nothing_and_set_state_dict_resumes(kind, hardware, steps, tmp_path):
    """torch steps an optimizer that seems to have no state, on gradients of zero."""
    stopped, resumed = kind(hardware).train(range(steps)), kind(hardware, seed=1)
    before = stopped.state()
    torch.save(get_state_dict(stopped.module, stopped.optimizer), tmp_path / "saved.pt")
    assert_same_state(stopped.state(), before)
    model, states = torch.load(tmp_path / "saved.pt")
    set_state_dict(
        resumed.module, resumed.optimizer, model_state_dict=model, optim_state_dict=states
    )
    assert_resumes(resumed, stopped)


@ONE_PROCESS
@pytest.mark.parametrize("combined", [False, True], ids=["two_optimizers", "combined"])
def test_distributed_checkpoint_of_tables_and_a_head(hardware, combined, tmp_path):
    def new(seed):
        model = Recommender(Fused, hardware, seed)
        if combined:
            return model, [model.new_optimizer()]
        return model, [model.fused, torch.optim.Adam(model.head.parameters())]

    def train(model, optimizers, seeds):
        for seed in seeds:
            model(seed).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        return model.state_dict()

    stopped, resumed = new(seed=0), new(seed=1)
    train(*stopped, range(2))
    through_distributed_checkpoint(stopped, resumed, tmp_path)
    assert_same_bits(train(*resumed, range(2, 4)), train(*stopped, range(2, 4)))


@ONE_PROCESS
def test_distributed_checkpoint_of_the_objects_themselves(hardware, tmp_path):
    """It loads tensors in place, and puts any other value under a key of its own making."""
    stopped, resumed = Fused(hardware).train(range(3)), Fused(hardware, seed=1)
    dcp.save({"m": stopped.module, "o": stopped.optimizer}, checkpoint_id=tmp_path)
    dcp.load({"m": resumed.module, "o": resumed.optimizer}, checkpoint_id=tmp_path)
    assert resumed.optimizer.step_count == 3
    assert_resumes(resumed, stopped)
