"""Triton-Ascend's interpreter, in this process, where only a kernel launch can see it.

It is changed in these ways:
- bf16 is computed as bf16. As shipped, the interpreter does arithmetic on its bits.
- A comparison gives a bool. As shipped, it turns into its operands' type when it is broadcast.
- Loop counters and annotated scalars have the types that the compiler gives them.
- A load or store outside the launch's tensors raises, as does a grid larger than the chip. A number
  that a kernel turns into a pointer adds the live tensor that it points into.
- Programs run last to first, so that none can rely on an earlier one.
"""

# ruff: noqa: SLF001

import builtins
import gc
import inspect
import os
import shlex
import sys
import weakref
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import torch

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.runtime import ascend
from kernelgen.runtime.devices import AscendRuntime
from kernelgen.testing.simulation import standing_in

CORES = 3
RELEASE = "3.6.0.post4"  # the changes below reach into it, so no other will do
_NEEDS = ("attrs", "decorator", "psutil", "pybind11", "pyelftools", "pyyaml")


class Launch(NamedTuple):
    """All that decides what a launch would compile."""

    source: Path
    kernel: str
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, object], ...] = ()
    options: tuple[tuple[str, object], ...] = ()

    @classmethod
    def of(cls, function: Any, arguments: dict[str, Any], options: dict[str, Any]) -> Self:
        tl, jit = import_module("triton.language"), import_module("triton.runtime.jit")
        signature, constants = {}, {}
        for name, value in arguments.items():
            declared = function.__annotations__.get(name)
            signature[name] = jit._normalize_ty(declared) if declared else jit.mangle_type(value)
            if signature[name] == "constexpr":
                value = getattr(value, "value", value)
                constants[name] = TypeName(value.name) if isinstance(value, tl.dtype) else value
        parts = (tuple(each.items()) for each in (signature, constants, options))
        return cls(Path(inspect.getfile(function)), function.__name__, *parts)


class TypeName(str):
    """A `tl.dtype`, in a form that another process can be sent."""


launches: list[Launch] = []  # since the interpreter was last entered
_modules: dict[str, ModuleType] = {}
# The first and last address of each storage that the running launch was given.
_extents: list[tuple[int, int]] = []
_storages: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # at the last search


class _InterpretedRuntime(AscendRuntime):
    def selecting(self, device: torch.device) -> AbstractContextManager[object]:
        return visible()


@contextmanager
def interpreted() -> Iterator[torch.device]:
    """Yields a device whose tensors reach the Ascend backend."""
    _require_installed()
    launches.clear()
    with chip_of(CORES), standing_in(_InterpretedRuntime()) as device:
        yield device


@contextmanager
def chip_of(cores: int) -> Iterator[None]:
    with (
        patch.object(TOOLCHAINS["ascend"], "is_present", lambda: True),
        patch.object(ascend, "core_count", lambda device, cube=False: cores),
    ):
        yield


def triton_folder() -> Path:
    """Triton-Ascend takes the name `triton`, so it is kept where torch does not find it."""
    if chosen := os.environ.get("KERNELGEN_TRITON_ASCEND", "").strip():
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, f"kernelgen-triton-ascend-{RELEASE}")


def _require_installed() -> None:
    folder, commands = triton_folder(), []
    if not (folder / f"triton_ascend-{RELEASE}.dist-info").is_dir():
        target = ["--no-deps", "--target", str(folder)]
        commands.append(["pip", "install", *target, f"triton-ascend=={RELEASE}", *_NEEDS])
    if not find_spec("ml_dtypes"):
        commands.append(["pip", "install", "ml_dtypes"])
    if commands:
        raise UnsupportedToolchain(
            f"the interpreter needs: {' && '.join(map(shlex.join, commands))}"
        )


def _take_triton_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name == "triton" or name.startswith("triton.")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def visible() -> Iterator[None]:
    """Inside, `triton` is the interpreter. Outside, torch and others must not find it."""
    if "triton" in _modules and sys.modules.get("triton") is _modules["triton"]:
        yield
        return
    others = _take_triton_modules()
    sys.modules.update(_modules)
    try:
        with (
            patch.object(sys, "path", [str(triton_folder()), *sys.path]),
            patch.dict(os.environ, TRITON_INTERPRET="1"),
        ):
            _prepare()
            _modules["triton"] = sys.modules["triton"]
            yield
    finally:
        _modules.update(_take_triton_modules())
        sys.modules.update(others)


@cache
def _prepare() -> None:
    tl: Any = import_module("triton.language")
    interpreter: Any = import_module("triton.runtime.interpreter")
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its asserts are off
    _compute_in_bf16(tl, interpreter, builder)
    _type_comparisons(tl, interpreter, builder)
    _check_addresses(builder)
    _remember_types(tl)
    # As shipped, every launch and every call of a helper patches the language anew, which is slow.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # for NumPy 2.4
    tl.range = _typed_range
    interpreter.InterpretedFunction.run = _launch
    interpreter.InterpretedFunction.__call__ = _call


def _compute_in_bf16(tl: Any, interpreter: Any, builder: Any) -> None:
    ml_dtypes, np = import_module("ml_dtypes"), import_module("numpy")
    ascend_interpreter: Any = import_module("triton.backends.ascend.ascend_interpreter")
    shipped = interpreter._get_np_dtype

    def numpy_type(dtype: Any) -> Any:
        return scalar_type(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)

    @cache
    def scalar_type(dtype: Any) -> Any:
        return np.dtype(ml_dtypes.bfloat16) if dtype.is_bf16() else shipped(dtype)

    def cast(source: Any, dtype: Any, rounding: Any = None) -> Any:
        assert rounding is None or rounding.name == "RTNE", "only rounding to nearest is modelled"
        return interpreter.TensorHandle(source.data.astype(numpy_type(dtype)), dtype.scalar)

    interpreter._get_np_dtype = ascend_interpreter._get_np_dtype = numpy_type
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.get_bf16 = lambda value: cast(builder.get_fp32(value), tl.bfloat16)


def _type_comparisons(tl: Any, interpreter: Any, builder: Any) -> None:
    def binary_op(left: Any, right: Any, function: Callable[..., Any]) -> Any:
        result = function(left.data, right.data)
        if result.dtype == bool:
            return interpreter.TensorHandle(result, tl.int1)
        return interpreter.TensorHandle(
            result.astype(left.data.dtype, copy=False), left.dtype.scalar
        )

    builder.binary_op = binary_op


def _check_addresses(builder: Any) -> None:
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers: Any, mask: Any) -> None:
        used = pointers.data[mask.data.astype(bool, copy=False)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            first, last = _extents[bisect_right(_extents, (low, 2**64)) - 1]
            if low < first or high > last:
                raise IndexError("a kernel reached outside the tensors that it was given")

    def checked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    to_pointer = builder.create_int_to_ptr

    def noted_pointer(numbers: Any, dtype: Any) -> Any:
        for address in map(int, numbers.data.flat):
            if address > 0 and not any(first <= address <= last for first, last in _extents):
                _allow_storage_at(address)
        pointers = to_pointer(numbers, dtype)
        pointers.data = pointers.data.astype("uint64")
        return pointers

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_int_to_ptr = noted_pointer


def _allow_storage_at(address: int) -> None:
    for searches in (False, True):
        for each in gc.get_objects() if searches else ():
            if type(each) in (torch.Tensor, torch.nn.Parameter):
                with suppress(RuntimeError):  # a sparse tensor has no storage
                    _storages.add(each.untyped_storage())
        for storage in _storages:
            with suppress(RuntimeError):  # nor has a tracer's any address
                if 0 <= address - (first := storage.data_ptr()) < storage.nbytes():
                    return insort(_extents, (first, first + storage.nbytes() - 1))


def _remember_types(tl: Any) -> None:
    """Describing each result's type from scratch takes half of the interpreter's time."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[object, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def block(self: Any, element: Any, shape: Any) -> None:
        key = (element.name, *map(int, shape))
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, dtype: Any) -> None:
        if dtype.name not in tensors:
            make_tensor(self, None, dtype)
            tensors[dtype.name] = dict(vars(self))
        vars(self).update(tensors[dtype.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _typed_range(*bounds: Any, **hints: object) -> Iterable[Any]:
    tl = import_module("triton.language")
    semantic = import_module("triton.runtime.interpreter").interpreter_semantic
    types = [each.dtype for each in bounds if isinstance(each, tl.tensor)]
    if not types:
        return builtins.range(*bounds)
    dtype = tl.int64 if any(each.primitive_bitwidth == 64 for each in types) else tl.int32
    return (semantic.scalar_constant(at, dtype) for at in builtins.range(*bounds))


def _call(function: Any, *args: object, **kwargs: object) -> Any:
    function.fn.__globals__["range"] = _typed_range
    return function.rewrite()(*args, **kwargs)


def _launch(kernel: Any, *args: object, grid: Any, warmup: bool, **kwargs: object) -> None:
    np, tl = import_module("numpy"), import_module("triton.language")
    interpreter = import_module("triton.runtime.interpreter")
    signature = inspect.signature(kernel.fn)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in signature.parameters}
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    grid = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    assert grid[0] <= CORES and grid[1:] == (1, 1), f"{grid} is not one program for each core"
    launch = Launch.of(kernel.fn, arguments, options)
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
