"""Runs a host function with real torch and Triton, and notes its launches in place of making them.

A launcher comes from the same function, run on symbols. This says what it must do.
"""

import ctypes
import random
import runpy
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from kernelgen.genscript.pipeline import launched_type
from kernelgen.runtime import ascend

CORES, CUBE_CORES = 40, 20
SIZES = (0, 1, 1, 1, 2, 2, 2, 3, 4, 33, 64, 300, 384, 512, 1024, 70000)


class Buffer(NamedTuple):
    """A tensor that the host function made."""

    number: int
    size: int
    is_zeroed: bool


class Started(NamedTuple):
    kernel: str
    programs: int
    constants: dict
    values: dict  # numbers, the addresses of arguments, and buffers
    pointer_types: dict


def random_arguments(launcher, seed):
    """The fields of a launcher's `Args`, within its entry's limits. A tensor is an address."""
    entry, chooser = launcher.entry, random.Random(seed)
    values = dict.fromkeys(each.name for each in entry.tensors) | dict.fromkeys(entry.sizes, 0)
    values |= {each.name: (101 + at) << 36 for at, each in enumerate(launcher.tensors)}
    while True:
        values |= {name: chooser.choice(SIZES[seed == 0 :]) for name in launcher.sizes}
        for scalar in entry.scalars:
            values[scalar.name] = chooser.randrange(2 if scalar.python_type == "bool" else 3)
        values |= {name: eval(text, {}, values) for name, text in entry.derived.items()}
        if all(eval(limit.condition, {}, values) for limit in entry.limits):
            break
    for tensor in (each for each in launcher.tensors if each.strided):
        stride, gap = 1, chooser.choice((0, 8))
        for axis, size in reversed([*enumerate(_shape(tensor, values))]):
            values[f"{tensor.name}_stride{axis}"], stride = stride, stride * size + gap
    return values | {"cube_cores": CUBE_CORES}


def _shape(tensor, values):
    return [eval(str(size), {}, values) for size in tensor.shape]


def launches_of(source, entry, cases):
    """For each case, what is started, or None if the function copies a tensor."""
    function = runpy.run_path(str(source))[entry.name]
    return [_launches(function, entry, values) for values in cases]


class _Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.zeroed, self.has_copied = [], False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if "zeros" in name:
            self.zeroed.append(result.untyped_storage())
        self.has_copied |= name == "contiguous"
        return result


def _launches(function, entry, values):
    import triton

    arguments = {name: values[name] for name in entry.sizes}
    arguments |= {x.name: eval(x.python_type)(values[x.name]) for x in entry.scalars}
    host_words = (ctypes.c_int64 * max(SIZES))()
    arguments |= {x.name: ctypes.addressof(host_words) for x in entry.scalars if "address" in x.doc}
    arguments |= {each.name: _meta_tensor(each, values) for each in entry.tensors}
    places = {
        arguments[each.name].untyped_storage(): values[each.name]
        for each in entry.tensors
        if values[each.name]
    }
    started, watching = [], _Watching()

    def place_of(tensor):
        storage = tensor.untyped_storage()
        is_zeroed = any(storage is each for each in watching.zeroed)
        return places.setdefault(storage, Buffer(len(places), storage.nbytes(), is_zeroed))

    def note(kernel, *given, grid, warmup, **named):
        bound = dict(zip(kernel.arg_names, given, strict=False)) | named
        fixed = {each.name for each in kernel.params if each.is_constexpr}
        constants = {name: x for name, x in bound.items() if x is None or name in fixed}
        passed = {name: bound[name] for name in kernel.arg_names if name not in constants}
        tensors = {name: x for name, x in passed.items() if isinstance(x, torch.Tensor)}
        types = {name: triton.runtime.jit.mangle_type(x) for name, x in tensors.items()}
        passed |= {name: place_of(x) for name, x in tensors.items()}
        constants = {name: getattr(x, "value", x) for name, x in constants.items()}
        started.append(Started(kernel.__name__, *grid, constants, passed, types))

    def cores(device, cube=False):
        return CUBE_CORES if cube else CORES

    noting = patch.object(triton.JITFunction, "run", note)
    with noting, patch.object(ascend, "core_count", cores), watching:
        function(**arguments)
    return None if watching.has_copied else started


def _meta_tensor(tensor, values):
    if values[tensor.name] is None:
        return None
    shape, dtype = _shape(tensor, values), getattr(torch, launched_type(tensor).torch_name)
    if not tensor.strided:
        return torch.empty(shape, dtype=dtype, device="meta")
    strides = [values[f"{tensor.name}_stride{axis}"] for axis in range(len(shape))]
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
