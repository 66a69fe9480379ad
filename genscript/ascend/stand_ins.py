"""Runs a Triton source's host functions without torch or Triton, and records what they do.

So a launcher cannot drift from the Python that the tests run.
"""

import builtins
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, NoReturn

from kernelgen.genscript.ascend.steps import CUBE_CORES, REFUSED, Buffer, Build, Launch, Steps
from kernelgen.genscript.ascend.symbols import NoLauncher, Number
from kernelgen.genscript.dtypes import FP32, INT32, INT64, DType
from kernelgen.genscript.pipeline import triton_type

_DTYPES = {dtype.torch_name: dtype for dtype in DType}
_STOOD_IN = ("ctypes", "kernelgen", "torch", "triton")


class _Refused(Exception):
    """The host function would copy a tensor, which a launcher leaves to its caller."""


@dataclass(frozen=True, eq=False)
class Array:
    """Stands in for a tensor. Its `address` is C++, or its number among the buffers."""

    source: "Source"
    address: str | int
    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...] | None = None  # or it is contiguous
    device = "npu"

    def stride(self, axis: int | None = None) -> Any:
        dense = tuple(math.prod(self.shape[at + 1 :]) for at in range(len(self.shape)))
        strides = self.strides or dense
        return strides if axis is None else strides[axis]

    def size(self, axis: int) -> Any:
        return self.shape[axis]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def contiguous(self) -> "Array":
        if self.strides:
            raise _Refused
        return self

    def view(self, dtype: object) -> "Array":
        if not isinstance(dtype, DType) or dtype.size != self.dtype.size:
            raise NoLauncher("it changes a tensor's shape")
        return replace(self, dtype=dtype)

    def new_empty(self, *shape: Any, dtype: DType | None = None) -> "Array":
        return self.source.allocate(False, *shape, dtype=dtype or self.dtype)

    def new_zeros(self, *shape: Any, dtype: DType | None = None) -> "Array":
        return self.source.allocate(True, *shape, dtype=dtype or self.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        raise NoLauncher(f"it uses Tensor.{name}")

    def _compute(self, other: object) -> NoReturn:
        raise NoLauncher("it computes with torch")

    __add__ = __sub__ = __mul__ = __and__ = __rshift__ = __getitem__ = _compute


@dataclass(frozen=True)
class _HostArray:
    """Stands in for `(ctypes.c_int64 * count).from_address(address)`."""

    count: Any = 1
    address: Any = None

    def __mul__(self, count: Any) -> "_HostArray":
        return _HostArray(count)

    def from_address(self, address: Any) -> "_HostArray":
        return replace(self, address=address)


class _Named:
    """A module or its member. One that is unknown may be used, but not by a host function."""

    def __init__(self, source: "Source", name: str) -> None:
        self._source, self._name = source, name

    def __getattr__(self, name: str) -> Any:
        path = f"{self._name}.{name}"
        return self._source.known.get(path) or _Named(self._source, path)

    def __call__(self, *values: object, **named: object) -> "_Named":
        if self._source.is_running:
            raise NoLauncher(f"it calls {self._name}")
        return self


class _Integer(int):
    """A constant at the top of a source, which others may be computed from."""

    value = property(int)


def constexpr(value: object) -> object:
    return _Integer(value) if isinstance(value, int) else SimpleNamespace(value=value)


class Source:
    def __init__(self, text: str, name: str) -> None:
        self.is_running = False
        self._steps: list[Buffer | Launch] = []
        self._names: dict[int, str] = {}  # of the buffers, by their place among the steps
        self.known: dict[str, Any] = {
            **{f"{m}.{n}": x for m in ("torch", "triton.language") for n, x in _DTYPES.items()},
            "torch.empty": partial(self.allocate, False),
            "torch.zeros": partial(self.allocate, True),
            "torch.empty_like": lambda like, dtype=None: like.new_empty(like.shape, dtype=dtype),
            "torch.zeros_like": lambda like, dtype=None: like.new_zeros(like.shape, dtype=dtype),
            "torch.tensor": self._upload,
            "ctypes.c_int64": _HostArray(),
            "triton.jit": self._jit,
            "triton.cdiv": lambda count, unit: (count + (unit - 1)) // unit,
            "triton.next_power_of_2": lambda count: 1 << (count - 1).bit_length(),
            "triton.language.constexpr": constexpr,
            "kernelgen.runtime.ascend.core_count": _core_count,
            "kernelgen.runtime.faults.copy_to_mailbox": lambda fault: None,
        }
        self.builtins = vars(builtins) | _SYMBOLIC | {"__import__": self._import}
        self.globals: dict[str, Any] = {"__builtins__": self.builtins, "__name__": name}
        exec(compile(text, name, "exec", dont_inherit=True), self.globals)

    def steps_of(self, function: str, arguments: Mapping[str, object]) -> Steps:
        """Along one path."""
        self.is_running, self._steps, self._names = True, [], {}
        try:
            self.globals[function](**arguments)
        except (_Refused, AssertionError, ValueError):
            return REFUSED
        return tuple(
            replace(step, name=self._names[at]) if isinstance(step, Buffer) else step
            for at, step in enumerate(self._steps)
            if at in self._names or isinstance(step, Launch)
        )

    def allocate(self, zeroed: bool, *shape: Any, dtype: DType = FP32, device: str = "") -> Array:
        shape = tuple(shape[0]) if isinstance(shape[0], tuple | list) else shape
        self._steps.append(Buffer("", Number.of(math.prod(shape) * dtype.size).text, zeroed))
        return Array(self, len(self._steps) - 1, dtype, shape)

    def _upload(self, host: object, device: str) -> Array:
        if not isinstance(host, _HostArray):
            raise NoLauncher("it makes a tensor from Python's numbers")
        size = Number.of(host.count * INT64.size).text
        self._steps.append(Buffer("", size, False, Number.of(host.address).text))
        return Array(self, len(self._steps) - 1, INT64, (host.count,))

    def _import(self, name: str, own: Any, local: Any, members: Any, level: int) -> object:
        package = name.partition(".")[0]
        if package in _STOOD_IN:
            return _Named(self, name if members else package)
        return __import__(name, own, local, members, level)

    def _jit(self, kernel: Callable[..., None] | None = None, **options: object) -> Any:
        return self._jit if kernel is None else _Kernel(kernel, self._launch)

    def _launch(self, kernel: Any, grid: Sequence[Any], /, *given: Any, **named: Any) -> None:
        signature = inspect.signature(kernel)
        options = {name: named.pop(name) for name in [*named] if name not in signature.parameters}
        bound = signature.bind(*given, **named)
        bound.apply_defaults()
        types, constants, values = {}, {}, []
        for name, value in bound.arguments.items():
            declared = signature.parameters[name].annotation
            if value is None or declared is constexpr:
                types[name], constants[name] = "constexpr", _constant(name, value)
            elif isinstance(value, Array):
                types[name] = "*" + triton_type(value.dtype)
                values.append(self._address_of(value, name))
            else:
                number = Number.of(value)
                usual = FP32 if number.kind == "float" else INT32
                types[name] = triton_type(declared if isinstance(declared, DType) else usual)
                values.append(number.text)
        if len(grid) != 1:
            raise NoLauncher(f"the grid of {kernel.__name__} has several axes")
        programs = Number.of(grid[0]).text
        parts = tuple(types.items()), tuple(constants.items()), tuple(options.items())
        build = Build(kernel.__name__, *parts, has_scratch=CUBE_CORES in programs)
        self._steps.append(Launch(build, programs, tuple(values)))

    def _address_of(self, array: Array, parameter: str) -> str:
        """A buffer is named after the first parameter that takes it."""
        if isinstance(array.address, str):
            return array.address
        name = f"{parameter}_buffer"
        name += str(array.address) * (name in self._names.values())
        return self._names.setdefault(array.address, name)


@dataclass(frozen=True)
class _Kernel:
    function: Callable[..., None]
    launch: Callable[..., None]

    def __getitem__(self, grid: Sequence[Any]) -> Callable[..., None]:
        return partial(self.launch, self.function, grid)


def _constant(name: str, value: object) -> object:
    if isinstance(value, Number) and value.kind == "bool":
        return bool(value)
    if isinstance(value, _Integer | SimpleNamespace):
        value = value.value
    if not isinstance(value, int | float | str | None):
        raise NoLauncher(f"its constant {name} is no fixed number or string")
    return value


def _core_count(device: object, cube: bool = False) -> Number:
    return Number(CUBE_CORES if cube else "cores")


def _extreme(function: Callable[..., Any], *values: Any) -> Any:
    if not any(isinstance(each, Number) for each in values):
        return function(*values)
    is_float = any(Number.of(each).kind == "float" for each in values)
    kind, c_type = ("float", "double") if is_float else ("int", "int64_t")
    return reduce(partial(Number.call, f"std::{function.__name__}<{c_type}>", kind=kind), values)


def _converted(function: Callable[[Any], Any], c_type: str, value: Any) -> Any:
    is_symbol = isinstance(value, Number)
    return Number.call(c_type, value, kind=function.__name__) if is_symbol else function(value)


_SYMBOLIC = {
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
    "int": partial(_converted, int, "int64_t"),
    "float": partial(_converted, float, "double"),
    "len": lambda sized: sized.shape[0] if isinstance(sized, Array) else len(sized),
}
