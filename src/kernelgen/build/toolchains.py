"""Finds each backend's compiler, its version, and the targets to build for on this machine."""

import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kernelgen.genscript.backends import (
    ASCEND,
    CPU,
    CUDA,
    HIP,
    Backend,
    Target,
    cuda_target,
    hip_target,
)
from kernelgen.genscript.errors import KernelgenError, UnsupportedToolchain
from kernelgen.genscript.versions import Requirement, parse_version


@cache
def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if result.returncode else result.stdout


def first_program(*candidates: str) -> list[str] | None:
    return next(([path] for path in map(shutil.which, candidates) if path), None)


def _torch_versions() -> dict[str, object]:
    """The contents of `torch.version`, without the seconds that importing torch takes."""
    if loaded := sys.modules.get("torch.version"):
        return vars(loaded)
    torch = importlib.util.find_spec("torch")  # an isolated build has none
    path = Path(torch.origin).with_name("version.py") if torch and torch.origin else None
    return runpy.run_path(str(path)) if path and path.exists() else {}


class Toolchain:
    backend: Backend
    remedy: str  # what to do when it is missing
    place_variable = ""
    misplaced = ""  # what to say when that variable leads to no compiler
    version_variable = ""
    torch_attribute = ""  # of torch.version
    version_pattern = ""  # in the compiler's --version

    def compiler(self) -> list[str] | None:
        """The command that starts the compiler, if there is one."""
        raise NotImplementedError

    def install_targets(self) -> list[Target]:
        """What an install compiles for."""
        return list(self.backend.targets.values())

    def is_present(self) -> bool:
        return self.compiler() is not None

    def required_compiler(self) -> list[str]:
        if (compiler := self.compiler()) is None:
            raise self.missing()
        return compiler

    def missing(self) -> UnsupportedToolchain:
        sentences = [
            f"the {self.backend.name} backend has no prebuilt library for this, and no toolchain "
            f"was found to compile one: {self.remedy}"
        ]
        if needed := self.backend.requirement:
            sentences.append(f"It needs {needed}, because {needed.reason}")
        if chosen := self.chosen_place():
            sentences.append(self.misplaced.format(chosen))
        return UnsupportedToolchain(". ".join(sentences))

    def chosen_place(self) -> str:
        """Where the user says that the compiler is. Then PATH is not searched."""
        return os.environ.get(self.place_variable, "").strip()

    def identity(self) -> str:
        """Changes whenever the compiler does."""
        compiler = self.required_compiler()
        return shlex.join(compiler) + output_of(*compiler, "--version")

    def command(self, target: Target, source: str, include: str, output: str) -> list[str]:
        flags = [*self.backend.flags, *target.flags]
        return [*self.required_compiler(), *flags, f"-I{include}", source, "-o", output]

    def version(self) -> tuple[str, str] | None:
        """The version, and where it came from: the override, torch, or else the compiler."""
        if override := os.environ.get(self.version_variable, "").strip():
            if parse_version(override) is None:
                raise KernelgenError(
                    f"{self.version_variable}={override!r} is not a version such as 6.4"
                )
            return override, self.version_variable
        if self.torch_attribute and (found := _torch_versions().get(self.torch_attribute)):
            return str(found), "torch"
        return self.compiler_version()

    def compiler_version(self) -> tuple[str, str] | None:
        if self.version_pattern and (compiler := self.compiler()):
            match = re.search(self.version_pattern, output_of(*compiler, "--version"))
            return (match[1], compiler[0]) if match else None
        return None

    def check_version(self, requirements: Iterable[Requirement], subject: str) -> None:
        found = self.version()
        version = parse_version(found[0]) if found else None
        for requirement in requirements:
            if found and version and not requirement.admits(version):
                raise UnsupportedToolchain(
                    f"{subject} needs {requirement}, because {requirement.reason}; found "
                    f"{requirement.toolchain} {found[0]} (from {found[1]})"
                )


class CpuToolchain(Toolchain):
    backend = CPU
    remedy = "install g++ or clang++ with OpenMP, or set CXX"
    place_variable, misplaced = "CXX", "CXX is {!r}, not found"

    def compiler(self) -> list[str] | None:
        if chosen := self.chosen_place():
            try:
                words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
            except ValueError as error:
                raise KernelgenError(f"CXX={chosen!r} is not a command: {error}") from None
            program = first_program(words[0])
            return program and [*program, *words[1:]]
        return first_program("g++", "c++", "clang++")

    def install_targets(self) -> list[Target]:
        is_x86 = platform.machine() == "x86_64"
        return [each for each in CPU.targets.values() if bool(each.cpu_features) == is_x86]


class GpuToolchain(Toolchain):
    program: str
    usual_home: str

    def compiler(self) -> list[str] | None:
        if home := self.chosen_place():
            return first_program(f"{home}/bin/{self.program}")
        return first_program(self.program, f"{self.usual_home}/bin/{self.program}")


class CudaToolchain(GpuToolchain):
    backend = CUDA
    remedy = "install the CUDA toolkit and put nvcc on PATH, or set CUDA_HOME"
    program, usual_home = "nvcc", "/usr/local/cuda"
    place_variable, misplaced = "CUDA_HOME", "CUDA_HOME is {}, which has no bin/nvcc"
    version_variable = "KERNELGEN_CUDA_VERSION"
    torch_attribute = "cuda"
    version_pattern = r"release (\d+\.\d+)"

    def install_targets(self) -> list[Target]:
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        found = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listing)}
        return [cuda_target(each) for each in sorted(found)] or super().install_targets()


class HipToolchain(GpuToolchain):
    backend = HIP
    remedy = "install ROCm and put hipcc on PATH, or set ROCM_PATH"
    program, usual_home = "hipcc", "/opt/rocm"
    place_variable, misplaced = "ROCM_PATH", "ROCM_PATH is {}, which has no bin/hipcc"
    version_variable = "KERNELGEN_ROCM_VERSION"
    torch_attribute = "hip"
    version_pattern = r"HIP version: (\S+)"

    def install_targets(self) -> list[Target]:
        """This machine's GPUs come first: ROCm's images list every chip in PYTORCH_ROCM_ARCH."""
        lister = Path(self.required_compiler()[0]).with_name("rocm_agent_enumerator")
        for listing in (output_of(str(lister)), os.environ.get("PYTORCH_ROCM_ARCH", "").lower()):
            # The lister calls a CPU gfx000.
            if found := re.findall(r"\bgfx[1-9][0-9a-f]{2,3}\b", listing):
                return [hip_target(arch) for arch in dict.fromkeys(found)]
        # ROCm 6 may refuse gfx950 as an invalid target, and that would fail the whole install.
        reported = self.compiler_version()
        is_older = reported and (parse_version(reported[0]) or ()) < (7,)
        return [each for each in HIP.targets.values() if not (is_older and each.name == "gfx950")]


class AscendToolchain(Toolchain):
    """Triton compiles these kernels itself, when they are first launched."""

    backend = ASCEND
    remedy = "install triton-ascend and torch_npu"

    def compiler(self) -> None:
        return None

    def is_present(self) -> bool:
        triton = importlib.util.find_spec("triton")
        folders = (triton and triton.submodule_search_locations) or []
        return any(Path(folder, "backends", "ascend").is_dir() for folder in folders)


TOOLCHAINS: dict[str, Toolchain] = {
    toolchain.backend.name: toolchain
    for toolchain in (CpuToolchain(), CudaToolchain(), HipToolchain(), AscendToolchain())
}
