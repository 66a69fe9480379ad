"""Finds each backend's compiler, its version, and the targets to build for on this machine."""

import ctypes
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import dropwhile, takewhile
from pathlib import Path

from kernelgen.build.arch_list import parse_arch_list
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
from kernelgen.genscript.errors import KernelgenError, MissingToolchain, UnsupportedToolchain
from kernelgen.genscript.versions import Requirement, parse_version


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    english = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=english)


@cache
def _complaints_of(*command: str) -> str:
    return _run(*command).stderr


@cache
def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    result = _run(*command)
    return "" if result.returncode else result.stdout


def first_program(*candidates: str) -> list[str] | None:
    return next(([path] for path in map(shutil.which, candidates) if path), None)


def _is_program(word: str) -> bool:
    return not word.startswith("-")


def _describe(compiler: Sequence[str]) -> str:
    """Its release and options, and nothing of the name or the path that it was called by."""
    release = re.sub(r"\A\S+ (?=\()|\nInstalledDir:.*", "", output_of(*compiler, "--version"))
    return release + shlex.join(dropwhile(_is_program, compiler))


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

    def gpus(self) -> list[list[Target]]:
        """For each kind of GPU in this machine, the targets that it can run, best first."""
        return []

    def check_gpus(self) -> None:
        """Whether any of this machine's GPUs can be compiled for, if it has some."""
        self._check_any(self.gpus())

    def _check_any(self, chips: list[list[Target]]) -> None:
        if chips:
            self.best_target([target for chip in chips for target in chip])

    def install_chips(self) -> list[list[Target]]:
        """The same for each chip that an install should serve."""
        return [[target] for target in self.backend.targets.values()]

    def refusal(self, target: Target) -> str | None:
        """Why kernels cannot be compiled for `target` here, if they cannot."""
        return None

    def best_target(self, targets: Sequence[Target]) -> Target:
        """The first that can be compiled for."""
        for target in targets:
            if self.refusal(target) is None:
                return target
        first = targets[0]
        raise UnsupportedToolchain(f"cannot compile for {first.name}: {self.refusal(first)}")

    def install_targets(self, warn: Callable[[str], None]) -> list[Target]:
        """A chip that cannot be served is left out, so that the others still are."""
        chips, targets = self.install_chips(), []
        self._check_any(chips)
        for chip in chips:
            try:
                targets.append(self.best_target(chip))
            except UnsupportedToolchain as error:
                warn(f"skipping: {error}")
        return list(dict.fromkeys(targets))

    def is_present(self) -> bool:
        return self.compiler() is not None

    def required_compiler(self) -> list[str]:
        if (compiler := self.compiler()) is None:
            raise self.missing()
        return compiler

    def missing(self) -> MissingToolchain:
        sentences = [f"no toolchain was found for the {self.backend.name} backend: {self.remedy}"]
        if needed := self.backend.requirement:
            sentences.append(f"It needs {needed}, because {needed.reason}")
        if chosen := self.chosen_place():
            sentences.append(self.misplaced.format(chosen))
        return MissingToolchain(". ".join(sentences))

    def chosen_place(self) -> str:
        """Where the user says that the compiler is. Then PATH is not searched."""
        return os.environ.get(self.place_variable, "").strip()

    def identity(self) -> str:
        """Changes whenever the compiler does."""
        return _describe(self.required_compiler())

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
        """Whether kernels may run. Prebuilt ones need no compiler."""
        _check(self.version(), requirements, subject)

    def check_compiler(self, requirements: Iterable[Requirement], subject: str) -> None:
        """Whether kernels can be compiled. The compiler need not be the one that built torch."""
        if not self.is_present():
            raise self.missing()
        if not os.environ.get(self.version_variable, "").strip():
            _check(self.compiler_version(), requirements, subject)

    def driver_version(self) -> str | None:
        """The newest toolkit whose code this machine's driver is made for."""
        return None

    def check_driver(self) -> None:
        """Whether what is compiled here can also run here."""
        driver, compiler = self.driver_version(), self.compiler_version()
        if driver and compiler and _major(driver) < _major(compiler[0]):
            raise UnsupportedToolchain(
                f"{compiler[1]} is version {compiler[0]}, but the driver runs only code from "
                f"versions up to {_major(driver)}.x. Upgrade the driver, or set "
                f"{self.place_variable} to an older toolkit"
            )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _check(found: tuple[str, str] | None, needs: Iterable[Requirement], subject: str) -> None:
    version = parse_version(found[0]) if found else None
    for requirement in needs:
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

    def install_chips(self) -> list[list[Target]]:
        is_x86 = platform.machine() == "x86_64"
        return [[each] for each in CPU.targets.values() if bool(each.cpu_features) == is_x86]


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

    def host_compiler(self) -> str | None:
        """The one that the user chose. nvcc takes a bare program, with no launcher or options."""
        for variable in ("NVCC_CCBIN", "CUDAHOSTCXX"):
            if chosen := os.environ.get(variable, "").strip():
                return chosen
        host = CpuToolchain()
        words = host.compiler() if host.chosen_place() else None
        return [*takewhile(_is_program, words)][-1] if words else None

    def identity(self) -> str:
        return super().identity() + _describe([self.host_compiler() or "gcc"])

    def command(self, target: Target, source: str, include: str, output: str) -> list[str]:
        host = self.host_compiler()
        return super().command(target, source, include, output) + (["-ccbin", host] if host else [])

    def gpus(self) -> list[list[Target]]:
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        found = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listing)}
        return list(map(cuda_targets_for, sorted(found)))

    def install_chips(self) -> list[list[Target]]:
        """As for torch's extensions, TORCH_CUDA_ARCH_LIST comes before this machine's GPUs."""
        if listed := parse_arch_list(os.environ.get("TORCH_CUDA_ARCH_LIST", "")):
            return listed
        if not (gpus := self.gpus()):
            return super().install_chips()
        self.check_driver()
        return gpus

    def refusal(self, target: Target) -> str | None:
        compiler = self.required_compiler()
        known = output_of(*compiler, "--list-gpu-code").split()
        for each in target.includes or (target,):
            if int(each.name.removeprefix("sm_")) < 70:
                return "the kernels' atomics need sm_70 or later"
            if known and each.name not in known:
                return f"{compiler[0]} knows only {', '.join(known)}"
        return None

    def driver_version(self) -> str | None:
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return None
        number = ctypes.c_int()
        failed = driver.cuDriverGetVersion(ctypes.byref(number))
        return None if failed else f"{number.value // 1000}.{number.value % 1000 // 10}"


class HipToolchain(GpuToolchain):
    backend = HIP
    remedy = "install ROCm and put hipcc on PATH, or set ROCM_PATH"
    program, usual_home = "hipcc", "/opt/rocm"
    place_variable, misplaced = "ROCM_PATH", "ROCM_PATH is {}, which has no bin/hipcc"
    version_variable = "KERNELGEN_ROCM_VERSION"
    torch_attribute = "hip"
    version_pattern = r"HIP version: (\S+)"

    def gpus(self) -> list[list[Target]]:
        lister = Path(self.required_compiler()[0]).with_name("rocm_agent_enumerator")
        return _amd_chips(output_of(str(lister)))

    def install_chips(self) -> list[list[Target]]:
        """This machine's GPUs come first: ROCm's images list every chip in PYTORCH_ROCM_ARCH."""
        listed = _amd_chips(os.environ.get("PYTORCH_ROCM_ARCH", ""))
        return self.gpus() or listed or super().install_chips()

    def refusal(self, target: Target) -> str | None:
        """hipcc lists no targets, so it is asked what it would run for this one."""
        if re.fullmatch(r"gfx[1-8]..", target.name):
            return "the kernels need gfx900 or later"
        compiler = self.required_compiler()
        complaints = _complaints_of(*compiler, *target.flags, "-###", "-c", "-xhip", os.devnull)
        if re.search("invalid target ID|unsupported HIP gpu architecture", complaints):
            return f"{compiler[0]} does not know it"
        return None


def _amd_chips(listing: str) -> list[list[Target]]:
    found = re.findall(r"\bgfx[1-9][0-9a-f]{2,3}\b", listing.lower())  # gfx000 is a CPU
    return [[hip_target(arch)] for arch in dict.fromkeys(found)]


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
