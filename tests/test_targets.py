"""Which NVIDIA targets an install and a first use compile for, with stand-ins for the machine."""

import os
from itertools import pairwise

import pytest
import torch

from kernelgen import UnsupportedToolchain, reports
from kernelgen.build import package, toolchains
from kernelgen.build.request import Request
from kernelgen.genscript.backends import CUDA, PORTABLE
from kernelgen.genscript.dtypes import BF16, FP16
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.operators.embedding import Lookup
from kernelgen.runtime import launch
from kernelgen.runtime.loader import load_for

NVCC = toolchains.TOOLCHAINS["cuda"]
KNOWN = {
    "11.8": "61 70 75 80 86 89 90",
    "12.4": "61 70 75 80 86 89 90",
    "12.8": "61 70 75 80 86 89 90 100 101 120",
    "13.0": "75 80 86 87 88 89 90 100 103 110 120 121",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(nvcc, gpus="", driver=None, **variables):
        codes = " ".join(f"sm_{each}" for each in KNOWN[nvcc].split())
        scripts = {
            "nvcc": f'[ "$1" = --version ] && echo "release {nvcc}, V" || echo {codes}',
            "nvidia-smi": f"printf '%s\\n' {gpus}",
        }
        (tmp_path / "bin").mkdir()
        for name, script in scripts.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path / "cache"))
        for name in ("TORCH_CUDA_ARCH_LIST", "NVCC_CCBIN", "CUDAHOSTCXX", "CXX"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(NVCC, "driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", "12.8")
        monkeypatch.setattr(torch.version, "hip", None)

    toolchains.output_of.cache_clear()
    yield set_up
    toolchains.output_of.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the targets of an ordinary variant, those of a Hopper one, and the warnings."""
    units, warnings = [], []
    monkeypatch.setattr(package, "compile_units", lambda wanted, _: units.extend(wanted) or ())
    monkeypatch.setattr(package, "open_library", lambda *_: None)

    def run(*archs):
        selectors = ["embedding.sort", "delta_rule.chunked_bf16_k128_v128"]
        request = Request(["cuda"], selectors=selectors, archs=archs)
        package.build(request, tmp_path / "out", print, warnings.append)
        plain, tuned = (
            " ".join(unit.target.name for unit in units if unit.operator == operator)
            for operator in ("embedding", "delta_rule")
        )
        return plain, tuned, "\n".join(warnings)

    return run


@pytest.mark.parametrize(
    ("nvcc", "gpus", "plain", "tuned", "warning"),
    [
        ("13.0", "", "portable", "sm_90", ""),
        ("13.0", "7.5", "sm_75", "", ""),
        ("13.0", "9.0 12.0 9.0", "sm_90 sm_120", "sm_90", ""),
        ("13.0", "8.0 7.0", "sm_80", "", "cannot compile for sm_70"),
        ("12.4", "8.0 7.0 6.1", "sm_70 sm_80", "", "sm_61: the kernels' atomics need sm_70"),
        ("12.4", "12.0", "portable", "sm_90", ""),
        ("12.8", "10.3 12.1", "sm_100 sm_120", "", ""),
        ("11.8", "8.0", "", "", "needs CUDA 12 or later"),
    ],
)
def test_an_install_serves_the_gpus_that_it_can(
    machine, install, nvcc, gpus, plain, tuned, warning
):
    machine(nvcc, gpus)
    *targets, said = install()
    assert targets == [plain, tuned]
    assert warning in said and bool(warning) == bool(said)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("7.5;9.0a", "sm_75 sm_90"),
        (" 7.0 8.6,  12.0+PTX ", "sm_86 sm_120 portable"),
        ("Ampere;ada", "sm_80 sm_86 portable sm_89"),
        ("native", "sm_100"),
    ],
)
def test_torchs_list_comes_before_the_gpus(machine, install, listed, expected):
    machine("13.0", "10.0", TORCH_CUDA_ARCH_LIST=listed)
    assert install()[0] == expected


def test_a_bad_list_is_named(machine, install):
    machine("13.0", TORCH_CUDA_ARCH_LIST="8.0;sm90")
    with pytest.raises(KernelgenError, match="TORCH_CUDA_ARCH_LIST has 'sm90'"):
        install()


def test_named_targets_come_first_and_must_be_known(machine, install):
    machine("12.4", "8.6", driver="11.8", TORCH_CUDA_ARCH_LIST="8.9")
    assert install("sm_75", "SM90a", "sm_90") == ("sm_75 sm_90", "sm_90", "")
    with pytest.raises(UnsupportedToolchain, match=r"sm_120: .*nvcc knows only sm_61"):
        install("sm_80", "sm_120")


@pytest.mark.parametrize(
    ("gpus", "driver", "cause"),
    [
        ("9.0", "12.4", "is version 13.0, but the driver runs only code from versions up to 12.x"),
        ("7.0", "13.0", "cannot compile for sm_70"),
    ],
)
def test_a_script_learns_that_no_gpu_is_served(
    machine, install, monkeypatch, tmp_path, gpus, driver, cause
):
    machine("13.0", gpus, driver, KERNELGEN_BACKENDS="")
    warnings = []
    assert Request().targets(CUDA, warnings.append) == []
    assert len(warnings) == 1 and cause in warnings[0]
    with pytest.raises(UnsupportedToolchain, match=cause):
        install()  # which names its backend
    monkeypatch.setattr(reports, "GENERATED", tmp_path / "out")
    report = reports.machine()["backends"]["cuda"]
    assert not report["on"] and cause in report["operators"]["embedding"]["problem"]


def test_doctor_is_content_with_one_gpu_that_is_served(machine):
    machine("13.0", "7.0 9.0", "13.0")
    assert reports.machine()["backends"]["cuda"]["operators"]["embedding"]["problem"] is None


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(launch, "cached_library", lambda unit: unit.target.name)

    def run(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        library = load_for.__wrapped__(Lookup(FP16, BF16, "max"), CUDA).library  # never prebuilt
        return library.path(torch.device("cuda:0"))

    return run


@pytest.mark.parametrize(
    ("nvcc", "capability", "expected"),
    [("13.0", (8, 9), "sm_89"), ("12.8", (10, 3), "sm_100"), ("12.4", (12, 0), "portable")],
)
def test_a_first_use_takes_the_best_target_that_nvcc_knows(
    machine, first_use, nvcc, capability, expected
):
    machine(nvcc, driver="13.0")
    assert first_use(capability) == expected


@pytest.mark.parametrize(
    ("nvcc", "capability", "cause"),
    [
        ("11.8", (8, 0), r"found CUDA 11.8 \(from .*nvcc\)"),
        ("13.0", (8, 0), "Upgrade the driver"),
        ("12.4", (6, 1), "need sm_70 or later"),
    ],
)
def test_a_first_use_that_cannot_work_is_refused(machine, first_use, nvcc, capability, cause):
    machine(nvcc, driver="12.2")
    with pytest.raises(UnsupportedToolchain, match=cause):
        first_use(capability)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"CXX": "env g++ -O1"}, "g++"),
        ({"CXX": "no-such-compiler"}, None),
        ({"CXX": "g++", "CUDAHOSTCXX": "/opt/gcc 12/g++"}, "/opt/gcc 12/g++"),
    ],
)
def test_nvcc_is_given_the_chosen_host_compiler(machine, variables, expected):
    machine("13.0", **variables)
    command = NVCC.command(PORTABLE, "source.cu", "include", "library.so")
    assert dict(pairwise(command)).get("-ccbin") == expected
