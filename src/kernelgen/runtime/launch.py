"""Connects a binding to its kernels, which are found or compiled when it is first called."""

import ctypes
import importlib.util
import struct
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import ModuleType

import torch

from kernelgen.build.cache import cached_library
from kernelgen.build.compile import Unit, digest
from kernelgen.build.verify import open_library
from kernelgen.runtime.devices import runtime_for

_POINTER = struct.Struct("P")


def import_file(path: Path) -> ModuleType:
    """Import a rendered module, once, from wherever it was written."""
    name = f"kernelgen_{path.stem}_{digest(path.resolve())}"
    if name not in sys.modules:
        found = importlib.util.spec_from_file_location(name, path)
        assert found is not None and found.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class Library:
    """The compiled form of the source that lies beside a binding."""

    def __init__(self, backend: str, binding_file: str, source_name: str, spec_hash: str) -> None:
        self.backend = backend
        self.source = Path(binding_file).with_name(source_name)
        self.spec_hash = spec_hash
        self.struct_sizes: dict[str, int] = {}
        # For each entry and device, a function of the packed struct.
        self.launchers: dict[str, dict[torch.device, Callable[..., None]]] = {}

    def path(self, device: torch.device) -> Path:
        """The best prebuilt library that the device can run, or else one from the cache."""
        runtime = runtime_for(self.backend, device)
        units = [Unit(runtime.backend, self.source, each) for each in runtime.targets(device)]
        prebuilt = (unit.prebuilt for unit in units if unit.prebuilt.exists())
        return next(prebuilt, None) or cached_library(units[0])

    def entry(self, name: str, layout: str, workspace: bool) -> Callable[..., None]:
        packer = struct.Struct(layout)
        self.struct_sizes[name] = packer.size + workspace * _POINTER.size
        launchers = self.launchers[name] = {}

        def launch(device: torch.device, *fields: float) -> None:
            if device not in launchers:
                launchers[device] = self._launcher(name, workspace, device)
            launchers[device](packer.pack(*fields))

        return launch

    def _launcher(self, name: str, workspace: bool, device: torch.device) -> Callable[..., None]:
        library = open_library(self.path(device), self.spec_hash, self.struct_sizes)
        export = library[name]
        export.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
        call = runtime_for(self.backend, device).bind(export, device)

        def launch(arguments: bytes) -> None:
            if status := call(arguments):
                reason = library.describe_status(status).decode()
                raise RuntimeError(f"{name} of {self.source.name} failed on {device}: {reason}")

        if not workspace:
            return launch
        measure = library[f"{name}_workspace"]
        measure.argtypes, measure.restype = (ctypes.c_char_p,), ctypes.c_int64
        no_workspace = _POINTER.pack(0)

        def launch_with_workspace(arguments: bytes) -> None:
            size = measure(arguments + no_workspace)
            if size == 0:
                return launch(arguments + no_workspace)
            memory = torch.empty(size, dtype=torch.uint8, device=device)
            launch(arguments + _POINTER.pack(memory.data_ptr()))

        return launch_with_workspace


class TritonKernels:
    """Rendered Triton source. It has a host function for each entry, which takes every argument."""

    def __init__(self, backend: str, binding_file: str, source_name: str) -> None:
        self.backend = backend
        self.source = Path(binding_file).with_name(source_name)

    @cached_property
    def module(self) -> ModuleType:
        return import_file(self.source)

    def entry(self, name: str) -> Callable[..., None]:
        def launch(device: torch.device, /, **arguments: object) -> None:
            with runtime_for(self.backend, device).selecting(device):
                getattr(self.module, name)(**arguments)

        return launch
