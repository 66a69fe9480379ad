"""The private names that only the adapters rely on."""

import io
import math
import pickle
import weakref

import torch
from torch import nn

from kernelgen.torch_compat.amp import overflow_so_far
from kernelgen.torch_compat.modules import holder_of, parameters_of, submodules_of
from kernelgen.torch_compat.storage import picklable, seen_from


def test_a_holder_sees_a_parameter_that_is_replaced_later():
    module = nn.Linear(2, 2)
    holder = holder_of(parameters_of(module))
    module.weight = nn.Parameter(torch.ones(2, 2))
    assert holder.weight is module.weight


def test_submodules_are_found_by_name():
    module = nn.ModuleDict({"head": nn.Linear(2, 2)})
    assert submodules_of(module) == {"head": module.head}


def test_an_overflow_is_seen_until_the_scaler_updates():
    scaler, weight, cpu = torch.amp.GradScaler("cpu"), torch.ones(1).requires_grad_(), "cpu"
    scaler.scale(math.inf * weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    assert overflow_so_far(scaler, torch.device(cpu)) > 0
    scaler.update()
    assert overflow_so_far(scaler, torch.device(cpu)) == 0


def test_a_tensor_seen_from_a_device_keeps_its_memory():
    host = torch.arange(12.0)
    memory = weakref.ref(host.untyped_storage())
    seen = seen_from(torch.device("cpu"), host.data_ptr(), host.view(3, 4)[1:, 1:]).data[0]
    seen.neg_()
    assert host[4:9].tolist() == [4, -5, -6, -7, 8]
    del host
    assert memory() is not None
    del seen
    assert memory() is None


def test_fp8_values_come_back_from_a_pickle_and_a_checkpoint():
    values, file = torch.arange(12.0).to(torch.float8_e4m3fn).view(3, 4)[1:], io.BytesIO()
    torch.save(picklable(values), file)
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(picklable(values))), torch.load(file)):
        torch.testing.assert_close(loaded, values, rtol=0, atol=0)
