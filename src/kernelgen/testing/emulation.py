"""Runs rendered GPU source on the host, through the real bindings, with CPU tensors."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from pathlib import Path
from unittest.mock import patch

import torch

from kernelgen.build.cache import EMULATED, cached_library, cached_sources
from kernelgen.build.toolchains import TOOLCHAINS, Toolchain, first_program, output_of
from kernelgen.build.unit import Unit, digest
from kernelgen.genscript.backends import HIP, Backend, Target
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.render import TEMPLATES, render_template
from kernelgen.runtime.devices import Runtime
from kernelgen.testing.simulation import standing_in

EMULATOR = Path(__file__).with_name("emulator")
WIDTHS = (32, 64)
ORDERS = ("forward", "reversed", "seeded")
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
SANITIZERS = ("-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")


class HostToolchain(Toolchain):
    """g++, with the emulator's headers in place of the vendor's."""

    remedy = "the emulator needs g++ 12 or later on x86-64"

    def __init__(self, backend: Backend = HIP) -> None:
        self.backend = backend

    def compiler(self) -> list[str] | None:
        return first_program("g++") if platform.machine() == "x86_64" else None

    def identity(self) -> str:
        return super().identity() + emulator_digest()

    def command(self, target: Target, source: str, include: str, output: str) -> list[str]:
        folders = [EMULATOR, *([] if self.backend is HIP else [_hip_spellings()]), include]
        flags = [*FLAGS, *(f"-I{each}" for each in folders), *target.flags]
        return [*self.required_compiler(), *flags, "-xc++", source, "-o", output]


def _hip_spellings() -> Path:
    """The emulator knows only HIP's names. The few headers that spell a vendor's are rendered."""
    names = (f"simt/{path.stem}" for path in sorted(TEMPLATES.glob("simt/*.h.j2")))
    return cached_sources(
        {name: render_template(f"{name}.j2", __name__, backend=HIP) for name in names}
    )


@cache
def emulator_digest() -> str:
    return digest([path.read_text() for path in sorted(EMULATOR.rglob("*.h"))], FLAGS)


class EmulatedRuntime(Runtime):
    def __init__(self, lanes: int, flags: Sequence[str], backend: Backend = HIP) -> None:
        self.backend = backend
        flags = ("-Og", f"-DKERNELGEN_WAVE_LANES={lanes}", *flags)
        self.target = Target(f"{EMULATED}{lanes}", flags)

    def targets(self, device: torch.device) -> list[Target]:
        return [self.target]

    def selecting(self, device: torch.device) -> AbstractContextManager[object]:
        raise UnsupportedToolchain("its kernel is written in Triton, and the emulator runs C++")


class _SchedulerUnit(Unit):
    @cached_property
    def inputs(self) -> dict[str, str]:
        return {self.source.name: self.source.read_text()}


def sanitizer_flags() -> Sequence[str]:
    """Kernels are instrumented in a process that was started with AddressSanitizer's library."""
    return SANITIZERS if hasattr(ctypes.CDLL(None), "__asan_init") else ()


def sanitizer_environment() -> dict[str, str]:
    """ASan must be loaded before Python, and finds C++ exceptions only if their library is too."""
    compiler = HostToolchain().required_compiler()
    paths = [output_of(*compiler, f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")]
    return {"LD_PRELOAD": ":".join(map(str.strip, paths)), "ASAN_OPTIONS": "detect_leaks=0"}


@cache
def scheduler() -> ctypes.CDLL:
    """The library that every emulated kernel calls into."""
    toolchain, target = HostToolchain(), Target("host", ("-O2", *sanitizer_flags()))
    if not toolchain.is_present():
        raise UnsupportedToolchain(toolchain.remedy)
    with patch.dict(TOOLCHAINS, hip=toolchain):
        path = cached_library(_SchedulerUnit(HIP, EMULATOR / "scheduler.cpp", target))
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def set_order(order: str, seed: int = 0) -> None:
    """Of the blocks of a grid, and of the threads of a block."""
    scheduler().emulator_set_order(ORDERS.index(order), seed)


@contextmanager
def emulated(
    lanes: int, order: str = "forward", seed: int = 0, backend: Backend = HIP
) -> Iterator[torch.device]:
    """Yields a device whose tensors reach `backend`, which is HIP or CUDA."""
    set_order(order, seed)
    runtime = EmulatedRuntime(lanes, sanitizer_flags(), backend)
    toolchain = {backend.name: HostToolchain(backend)}
    with patch.dict(TOOLCHAINS, toolchain), standing_in(runtime) as device:
        yield device
