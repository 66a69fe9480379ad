"""What each backend needs from torch: its devices, their instruction sets and their streams."""

import ctypes
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import torch

from kernelgen.genscript.backends import (
    ASCEND,
    CPU,
    CUDA,
    HIP,
    Backend,
    Target,
    cuda_targets_for,
    hip_target,
)
from kernelgen.torch_compat.cuda import device_index_getter, stream_handle_getter

Launcher = Callable[..., None]


class Runtime:
    backend: Backend

    def serves(self, device: torch.device) -> bool:
        return device.type == self.backend.device_type

    def targets(self, device: torch.device) -> list[Target]:
        """What the device can run, best first."""
        return []

    def stream_getter(self, device: torch.device) -> Callable[[], int]:
        """Gives the handle of the device's current stream."""
        return lambda: 0

    def bind(self, launch: Launcher, device: torch.device) -> Launcher:
        """`launch`, made to run while `device` is the current one."""
        return launch

    def selecting(self, device: torch.device) -> AbstractContextManager[object]:
        """A context in which `device` is the current one."""
        return nullcontext()

    def mapped_address(self, address: int) -> int:
        """Where kernels find the pinned host memory that starts at `address`."""
        return address


class CpuRuntime(Runtime):
    backend = CPU

    def targets(self, device: torch.device) -> list[Target]:
        return [each for each in CPU.targets.values() if each.cpu_features <= _cpu_features()]


@cache
def _cpu_features() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())


class GpuRuntime(Runtime):
    is_rocm: bool  # torch calls both vendors' devices "cuda"

    def serves(self, device: torch.device) -> bool:
        return super().serves(device) and self.is_rocm == bool(torch.version.hip)

    def stream_getter(self, device: torch.device) -> Callable[[], int]:
        return stream_handle_getter(device)

    def bind(self, launch: Launcher, device: torch.device) -> Launcher:
        if torch.cuda.device_count() == 1:
            return launch
        index, current_device = device.index, device_index_getter()

        def launch_there(*fields: float) -> None:
            if current_device() == index:
                return launch(*fields)
            with self.selecting(device):
                launch(*fields)

        return launch_there

    def selecting(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device)


class CudaRuntime(GpuRuntime):
    backend, is_rocm = CUDA, False

    def targets(self, device: torch.device) -> list[Target]:
        major, minor = torch.cuda.get_device_capability(device)
        return cuda_targets_for(10 * major + minor)


class HipRuntime(GpuRuntime):
    backend, is_rocm = HIP, True

    def __init__(self) -> None:
        # PyTorch brings its own copy of the runtime, and its streams mean nothing to any other.
        # Made global, that copy wins over the one that a kernel's library was linked with.
        if torch.version.hip:
            mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
            copies = set(re.findall(r"/.*/libamdhip64[^/\s]*$", mapped, re.MULTILINE))
            bundled = {path for path in copies if Path(path).parent.parent.name == "torch"}
            for path in sorted(bundled or copies)[:1]:
                ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def targets(self, device: torch.device) -> list[Target]:
        arch = torch.cuda.get_device_properties(device).gcnArchName  # such as gfx90a:xnack-
        return [hip_target(arch.partition(":")[0])]

    def mapped_address(self, address: int) -> int:
        """Unlike CUDA, HIP may map memory that was pinned in place at another address."""
        mapped, runtime = ctypes.c_void_p(), ctypes.CDLL(None)
        status = runtime.hipHostGetDevicePointer(ctypes.byref(mapped), ctypes.c_void_p(address), 0)
        torch.cuda.check_error(status)
        return mapped.value or 0


class AscendRuntime(Runtime):
    backend = ASCEND

    def selecting(self, device: torch.device) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.get_device_module(device).device(device)
        return context


RUNTIMES: dict[str, Runtime] = {
    runtime.backend.name: runtime
    for runtime in (CpuRuntime(), CudaRuntime(), HipRuntime(), AscendRuntime())
}


def backend_for(device: torch.device) -> Backend:
    for runtime in RUNTIMES.values():
        if runtime.serves(device):
            return runtime.backend
    raise ValueError(f"kernelgen has no backend for {device.type} tensors")


def runtime_for(backend: str, device: torch.device) -> Runtime:
    if not RUNTIMES[backend].serves(device):
        raise ValueError(f"the {backend} backend cannot take tensors on {device}")
    return RUNTIMES[backend]


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).synchronize(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the current stream is being recorded in a graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
