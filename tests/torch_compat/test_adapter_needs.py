"""The private names that only the adapters rely on."""

import math

import torch
from torch import nn

from kernelgen.torch_compat.amp import overflow_so_far
from kernelgen.torch_compat.modules import holder_of, parameters_of, submodules_of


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
