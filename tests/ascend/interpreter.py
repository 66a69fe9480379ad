"""Triton-Ascend's interpreter, in this process, where only a kernel launch can see it.

It is changed in these ways:
- bf16 is computed as bf16. As shipped, the interpreter does arithmetic on its bits.
- A comparison gives a bool. As shipped, it turns into its operands' type when it is broadcast.
- Loop counters and annotated scalars have the types that the compiler gives them.
- A load or store outside the launch's tensors raises, as does a grid larger than the chip.
- Programs run last to first, so that none can rely on an earlier one.
"""

import builtins
import inspect
import os
import sys
from bisect import bisect_right
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.ascend import lowering, toolkit

CORES = 3

launches = []  # each `lowering.Launch` since the list was last emptied
_modules = {}
_extents = []  # the first and last address of each storage that the running launch was given


def _take_triton_modules():
    names = [name for name in sys.modules if name == "triton" or name.startswith("triton.")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def visible():
    """Inside, `triton` is the interpreter. Outside, torch and others must not find it."""
    if str(toolkit.TRITON) in sys.path:
        yield
        return
    others = _take_triton_modules()
    sys.modules.update(_modules)
    try:
        with (
            patch.object(sys, "path", [*sys.path[:1], str(toolkit.TRITON), *sys.path[1:]]),
            patch.dict(os.environ, TRITON_INTERPRET="1"),
        ):
            _prepare()
            yield
    finally:
        _modules.update(_take_triton_modules())
        sys.modules.update(others)


@cache
def _prepare():
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its asserts are off
    _compute_in_bf16(interpreter, builder)
    _type_comparisons(interpreter, builder)
    _check_addresses(builder)
    _remember_types(tl)
    # As shipped, every launch and every call of a helper patches the language anew, which is slow.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # for NumPy 2.4
    tl.range = _typed_range
    interpreter.InterpretedFunction.run = _launch
    interpreter.InterpretedFunction.__call__ = _call


def _compute_in_bf16(interpreter, builder):
    import ml_dtypes
    import numpy as np
    import triton.language as tl
    from triton.backends.ascend import ascend_interpreter

    shipped = interpreter._get_np_dtype

    def numpy_type(dtype):
        return scalar_type(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)

    @cache
    def scalar_type(dtype):
        return np.dtype(ml_dtypes.bfloat16) if dtype.is_bf16() else shipped(dtype)

    def cast(source, dtype, rounding=None):
        assert rounding is None or rounding.name == "RTNE", "only rounding to nearest is modelled"
        return interpreter.TensorHandle(source.data.astype(numpy_type(dtype)), dtype.scalar)

    interpreter._get_np_dtype = ascend_interpreter._get_np_dtype = numpy_type
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.get_bf16 = lambda value: cast(builder.get_fp32(value), tl.bfloat16)


def _type_comparisons(interpreter, builder):
    import triton.language as tl

    def binary_op(left, right, function):
        result = function(left.data, right.data)
        if result.dtype == bool:
            return interpreter.TensorHandle(result, tl.int1)
        return interpreter.TensorHandle(
            result.astype(left.data.dtype, copy=False), left.dtype.scalar
        )

    builder.binary_op = binary_op


def _check_addresses(builder):
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers, mask):
        used = pointers.data[mask.data.astype(bool, copy=False)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            first, last = _extents[bisect_right(_extents, (low, 2**64)) - 1]
            if low < first or high > last:
                raise IndexError("a kernel reached outside the tensors that it was given")

    def checked_load(pointers, mask, *rest):
        check(pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store


def _remember_types(tl):
    """Describing each result's type from scratch takes half of the interpreter's time."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks, tensors = {}, {}

    def block(self, element, shape):
        key = (element.name, *map(int, shape))
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, dtype):
        if dtype.name not in tensors:
            make_tensor(self, None, dtype)
            tensors[dtype.name] = dict(vars(self))
        vars(self).update(tensors[dtype.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _typed_range(*bounds, **hints):
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_semantic

    types = [each.dtype for each in bounds if isinstance(each, tl.tensor)]
    if not types:
        return builtins.range(*bounds)
    dtype = tl.int64 if any(each.primitive_bitwidth == 64 for each in types) else tl.int32
    return (interpreter_semantic.scalar_constant(at, dtype) for at in builtins.range(*bounds))


def _call(function, *args, **kwargs):
    function.fn.__globals__["range"] = _typed_range
    return function.rewrite()(*args, **kwargs)


def _launch(kernel, *args, grid, warmup, **kwargs):
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    signature = inspect.signature(kernel.fn)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in signature.parameters}
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    grid = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    assert grid[0] <= CORES and grid[1:] == (1, 1), f"{grid} is not one program for each core"
    launch = lowering.Launch.of(kernel.fn, arguments, options)
    launches.append(launch)
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    _extents[:] = sorted(
        (each.data_ptr(), each.data_ptr() + each.nbytes() - 1) for each in storages
    )

    for name, kind in launch.signature:
        value = arguments[name]
        if kind.startswith("*"):
            arguments[name] = interpreter._implicit_cvt(value)
        elif kind != "constexpr":
            dtype = tl.str_to_ty(kind, None)
            arguments[name] = interpreter.interpreter_semantic.scalar_constant(value, dtype)
    interpreter.interpreter_builder.set_grid_dim(*grid)
    for program in reversed(range(grid[0])):
        interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
        with np.errstate(all="ignore"):  # masked lanes may overflow or divide by zero
            kernel(**arguments)
