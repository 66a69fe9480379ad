"""What changes under a ROCm build of PyTorch, shown with doubles of its runtime and its GPUs."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.backends import CUDA, HIP, hip_target
from kernelgen.runtime.devices import RUNTIMES, backend_for, runtime_for
from tests.hip.code_objects import ASSEMBLED, amd_compiler
from tests.processes import run_python

GPU = torch.device("cuda:0")


@pytest.mark.parametrize(("hip", "chosen", "other"), [("7.1.0", HIP, CUDA), (None, CUDA, HIP)])
def test_the_build_of_torch_chooses_the_backend(monkeypatch, hip, chosen, other):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert backend_for(GPU) is chosen
    with pytest.raises(ValueError, match=f"the {other.name} backend cannot take"):
        runtime_for(other.name, GPU)


@pytest.mark.parametrize(
    ("reported", "arch", "lanes"),
    [("gfx90a:sramecc+:xnack-", "gfx90a", 64), ("gfx1201", "gfx1201", 32)],
)
def test_the_device_chooses_the_target(monkeypatch, reported, arch, lanes):
    properties = SimpleNamespace(gcnArchName=reported)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    [target] = RUNTIMES["hip"].targets(GPU)
    assert target.flags == (f"--offload-arch={arch}", f"-DKERNELGEN_WAVE_LANES={lanes}")


RECORDING_RUNTIME = """
typedef struct { unsigned x, y, z; } dim3;
void *configured_stream, *last_stream;
int __hipPushCallConfiguration(dim3 blocks, dim3 threads, long shared_bytes, void* stream) {
  configured_stream = stream;
  return 0;
}
int __hipPopCallConfiguration(dim3* blocks, dim3* threads, long* shared_bytes, void** stream) {
  *stream = configured_stream;
  return 0;
}
int hipLaunchKernel(void* kernel, dim3 blocks, dim3 threads, void** arguments, long shared_bytes,
                    void* stream) {
  last_stream = stream;
  return 0;
}
int hipGetLastError(void) { return 0; }
"""

SORT_UNDER_ROCM_TORCH = """
import ctypes, sys, types, torch
bundled = ctypes.CDLL(sys.argv[1])  # privately, as torch loads its own
torch.version.hip = "7.1.0"
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(gcnArchName="gfx942")
torch._C._cuda_getDevice = lambda: None  # the index of a CPU tensor's device
torch._C._cuda_getCurrentRawStream = lambda index: 0x5EED0

from kernelgen.genscript.operators.embedding import Sort
from kernelgen.runtime.devices import RUNTIMES
from kernelgen.runtime.loader import load
from tests.simulation import standing_in
with standing_in(RUNTIMES["hip"]) as device:
    load(Sort(), device).sort(torch.arange(5), 3)
print(hex(ctypes.c_void_p.in_dll(bundled, "last_stream").value))
"""


def test_kernels_launch_on_the_runtime_and_stream_of_torch(tmp_path):
    bundled = tmp_path / "site packages/torch/lib/libamdhip64.so"
    bundled.parent.mkdir(parents=True)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", bundled]
    subprocess.run(command, input=RECORDING_RUNTIME, text=True, check=True)
    if torch.version.hip:
        pytest.skip("this torch has a real runtime, which the tests on a GPU use")
    # The assembled runtime needs a newer C++ library than the one that torch would load.
    newer = ":".join(map(str, ASSEMBLED.glob("lib/libstdc++.so.6")))
    with amd_compiler():
        output = run_python("-c", SORT_UNDER_ROCM_TORCH, bundled, LD_PRELOAD=newer)
    assert output.split()[-1] == "0x5eed0"


@pytest.mark.parametrize(
    ("agents", "variable", "expected"),
    [
        ("gfx000 gfx942 gfx942 gfx90a", "gfx1030", ["gfx942", "gfx90a"]),
        ("gfx000", "GFX1201; gfx90a:xnack-", ["gfx1201", "gfx90a"]),
        ("gfx000", "", ["gfx90a", "gfx942", "gfx950", "gfx1100"]),
    ],
)
def test_what_an_install_compiles_for(tmp_path, monkeypatch, agents, variable, expected):
    (tmp_path / "bin").mkdir()
    for name in ("hipcc", "rocm_agent_enumerator"):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {agents}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", variable)
    assert [target.name for target in TOOLCHAINS["hip"].install_targets(print)] == expected


def test_an_install_leaves_out_chips_that_are_too_old_or_too_new(monkeypatch):
    chips = [[hip_target(arch)] for arch in ("gfx803", "gfx942", "gfx1990")]
    monkeypatch.setattr(TOOLCHAINS["hip"], "install_chips", lambda: chips)
    warnings = []
    with amd_compiler():
        assert TOOLCHAINS["hip"].install_targets(warnings.append) == chips[1]
    old, new = warnings
    assert "gfx803: the kernels need gfx900" in old
    assert "gfx1990" in new and "hipcc does not know it" in new
