"""Connects a binding to its kernels, which are found or compiled when it is first called."""

import ctypes
import importlib.util
import struct
import sys
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType

import torch

from kernelgen.build.cache import any_cached_library, cached_library
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit, digest
from kernelgen.build.verify import open_library
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.operators import operator_of
from kernelgen.genscript.variant import Variant, symbol_prefix
from kernelgen.runtime.devices import Launcher, runtime_for
from kernelgen.runtime.gate import not_built
from kernelgen.runtime.kernel_cache import KernelCache
from kernelgen.runtime.memory import allocator

Launchers = KernelCache[torch.device, Launcher]

_POINTER = struct.Struct("P")
_importing = threading.RLock()  # so that no thread is given a module that another is still running


class _Scratch(threading.local):
    """A small workspace for host kernels. They end before they return, so it can serve them all."""

    BYTES = 64 << 10

    def __init__(self) -> None:
        self.memory = bytearray(self.BYTES + 64)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.pointer = _POINTER.pack(address + -address % 64)


_scratch = _Scratch()


def import_file(path: Path) -> ModuleType:
    """Import a rendered module, once, from wherever it was written."""
    name = f"kernelgen_{path.stem}_{digest(path.resolve())}"
    with _importing:
        if name not in sys.modules:
            found = importlib.util.spec_from_file_location(name, path)
            assert found is not None
            module = sys.modules[name] = importlib.util.module_from_spec(found)
            try:  # From its source, since nothing would mend bytecode that was damaged.
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


class Library:
    """The compiled form of the source that lies beside a binding."""

    def __init__(self, backend: str, binding_file: str, source_name: str, spec_hash: str) -> None:
        self.backend = backend
        self.source = Path(binding_file).with_name(source_name)
        self.prefix = symbol_prefix(backend, self.source.parent.name, self.source.stem)
        self.spec_hash = spec_hash
        self.struct_sizes: dict[str, int] = {}
        self.variant: Variant | None = None  # known if the binding came through the loader

    def path(self, device: torch.device) -> Path:
        """The best prebuilt library that the device can run, or else one from the cache."""
        runtime, toolchain = runtime_for(self.backend, device), TOOLCHAINS[self.backend]
        targets, operator = runtime.targets(device), self.source.parent.name
        units = {target: Unit(runtime.backend, self.source, target) for target in targets}
        for unit in units.values():
            if unit.prebuilt.exists():
                return unit.prebuilt
        try:
            requirements = operator_of(self.variant or operator).requirements_on(runtime.backend)
            toolchain.check_compiler(requirements, f"{self.backend}.{operator}")
            toolchain.check_driver()
            target = toolchain.best_target(targets)
        except UnsupportedToolchain as error:
            if found := any_cached_library(units.values()):
                return found
            variant = self.variant or f"{operator}.{self.source.stem}"
            raise not_built(variant, f"--arch={targets[0].name}", error) from None
        return cached_library(units[target])

    def entry(self, name: str, layout: str, workspace: bool) -> Launchers:
        """Its launchers take the struct's fields."""
        packer = struct.Struct(layout)
        self.struct_sizes[name] = packer.size + workspace * _POINTER.size
        return KernelCache(partial(self._launcher, name, packer.pack, workspace))

    def _launcher(
        self, name: str, pack: Callable[..., bytes], workspace: bool, device: torch.device
    ) -> Launcher:
        library = open_library(self.path(device), self.prefix, self.spec_hash, self.struct_sizes)
        export = library[f"{self.prefix}_{name}"]
        export.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
        runtime = runtime_for(self.backend, device)
        stream = runtime.stream_getter(device)

        def failure(status: int) -> Exception:
            describe = library[f"{self.prefix}_describe_status"]
            describe.restype = ctypes.c_char_p
            reason = describe(status).decode()
            return RuntimeError(f"{name} of {self.source.name} failed on {device}: {reason}")

        def launch(*fields: float) -> None:
            if status := export(pack(*fields), stream()):
                raise failure(status)

        if not workspace:
            return runtime.bind(launch, device)
        measure = library[f"{self.prefix}_{name}_workspace"]
        measure.argtypes, measure.restype = (ctypes.c_char_p,), ctypes.c_int64
        no_workspace, new_bytes = _POINTER.pack(0), allocator(torch.uint8, device)
        scratch_bytes = _Scratch.BYTES if runtime.backend.device_type == "cpu" else 0

        def launch_with_workspace(*fields: float) -> None:
            packed = pack(*fields)
            arguments = packed + no_workspace
            if (size := measure(arguments)) > scratch_bytes:
                memory = new_bytes(size)
                arguments = packed + _POINTER.pack(memory.data_ptr())
            elif size:
                arguments = packed + _scratch.pointer
            if status := export(arguments, stream()):
                raise failure(status)

        return runtime.bind(launch_with_workspace, device)


class TritonKernels:
    """Rendered Triton source. It has a host function for each entry, which takes every argument."""

    def __init__(self, backend: str, binding_file: str, source_name: str) -> None:
        self.backend = backend
        self.source = Path(binding_file).with_name(source_name)

    @cached_property
    def module(self) -> ModuleType:
        return import_file(self.source)

    def entry(self, name: str) -> Launchers:
        return KernelCache(lambda device: partial(self._launch, name, device))

    def _launch(self, name: str, device: torch.device, /, **arguments: object) -> None:
        with runtime_for(self.backend, device).selecting(device):
            getattr(self.module, name)(**arguments)
