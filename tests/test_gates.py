"""A toolchain outside the declared range is refused by name, before any compiler starts."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from kernelgen import UnsupportedToolchain
from kernelgen.build import package
from kernelgen.build.request import Request
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.cli import main
from kernelgen.genscript.errors import KernelgenError, SpecError
from kernelgen.genscript.operators import embedding, find_operator, operator_names
from kernelgen.genscript.versions import Requirement, parse_version
from kernelgen.runtime import gate
from tests.processes import ROOT, run_python, start_python

BELOW_TEN = Requirement("ROCm", below="10", reason="it removed what the sort calls")
ONE_VARIANT = Request(operators=["embedding"], optimizers=["sgd"], weights_dtypes=["fp32"])


@pytest.fixture(autouse=True)
def compilers(tmp_path, monkeypatch):
    """ROCm 6.2 and CUDA 12.4, whose compilers can only say so. None may be asked for more."""
    folder = tmp_path / "toolkit/bin"
    folder.mkdir(parents=True)
    versions = {"hipcc": "HIP version: 6.2.41134-65d174c3e", "nvcc": "tools, release 12.4, V12.4.1"}
    for name, version in versions.items():
        script = f'[ "$1" = --version ] && echo "{version}" && exit\ntouch "$0.ran"\nexit 1'
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("ROCM_PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(folder.parent))
    for name in ("KERNELGEN_ROCM_VERSION", "KERNELGEN_CUDA_VERSION", "KERNELGEN_BACKENDS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("hip", "cuda"):
        monkeypatch.setattr(torch.version, name, None)
    yield folder
    assert not list(folder.glob("*.ran"))


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    package.render(ONE_VARIANT, folder / "gated", print)
    return folder


@pytest.fixture
def import_generated(rendered, monkeypatch):
    monkeypatch.syspath_prepend(rendered)

    def import_afresh(name):
        for loaded in [each for each in sys.modules if each.partition(".")[0] == "gated"]:
            del sys.modules[loaded]
        return importlib.import_module(f"gated.{name}")

    return import_afresh


@pytest.fixture
def bounded_above(monkeypatch):
    bounded = replace(embedding.OPERATOR, requirements=(BELOW_TEN,))
    monkeypatch.setattr(embedding, "OPERATOR", bounded)


def test_versions_compare_as_numbers():
    texts = ["5.7.1", "6", "6.4", " v6.10 ", "7.1", "7.1.25424-4179531dcd", "10.0", "10.0.1a2"]
    versions = [parse_version(text) for text in texts]
    assert versions == sorted(set(versions))
    assert parse_version("10.0.0") == parse_version("10")


def test_version_comes_from_the_override_then_torch_then_the_compiler(monkeypatch, compilers):
    for backend, variable, program, oldest in [
        ("hip", "KERNELGEN_ROCM_VERSION", "hipcc", "6.2.41134-65d174c3e"),
        ("cuda", "KERNELGEN_CUDA_VERSION", "nvcc", "12.4"),
    ]:
        assert TOOLCHAINS[backend].version() == (oldest, str(compilers / program))
        monkeypatch.setattr(torch.version, backend, "13.1")
        assert TOOLCHAINS[backend].version() == ("13.1", "torch")
        monkeypatch.setenv(variable, " 14.0 ")
        assert TOOLCHAINS[backend].version() == ("14.0", variable)


def test_torch_is_asked_without_being_imported(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch/version.py").write_text("hip = '7.2.1'")
    script = "from kernelgen.build.toolchains import *; print(*TOOLCHAINS['hip'].version())"
    assert run_python("-c", script, PYTHONPATH=f"{tmp_path}:{ROOT / 'src'}") == "7.2.1 torch\n"


@pytest.mark.parametrize("text", ["latest", "6,4", "6.", "rocm"])
def test_unreadable_override_is_an_error_and_not_a_skip(import_generated, monkeypatch, text):
    monkeypatch.setenv("KERNELGEN_ROCM_VERSION", text)
    with pytest.raises(KernelgenError, match=f"KERNELGEN_ROCM_VERSION='{text}'") as raised:
        import_generated("hip.embedding")
    assert not isinstance(raised.value, ImportError)


@pytest.mark.parametrize("bounds", [{}, {"below": "ten"}, {"at_least": "", "below": "10"}])
def test_unreadable_requirement_is_refused(bounds):
    with pytest.raises(SpecError, match="at_least or below"):
        Requirement("ROCm", "a reason", **bounds)


@pytest.mark.parametrize("name", operator_names())
def test_every_requirement_names_a_toolchain_of_its_operator(name):
    operator = find_operator(name)
    applied = {each for backend in operator.backends for each in operator.requirements_on(backend)}
    assert set(operator.requirements) <= applied


def test_rocm_below_six_is_refused_at_import(import_generated, monkeypatch):
    monkeypatch.setenv("KERNELGEN_ROCM_VERSION", "5.7.1")
    message = r"hip.embedding needs ROCm 6 or later, because .*gfx942; found ROCm 5.7.1 \(from KERN"
    for name in ("hip.embedding", "hip.embedding.sort"):
        with pytest.raises(ImportError, match=message) as raised:
            import_generated(name)
        assert raised.type is UnsupportedToolchain
    assert callable(import_generated("cpu.embedding").sort.sort)
    assert callable(import_generated("cuda.embedding").sort.sort)


@pytest.mark.parametrize("version", ["6.0", "6.4", "7.1.25424-4179531dcd", "9.12"])
def test_versions_in_range_import(import_generated, bounded_above, monkeypatch, version):
    monkeypatch.setattr(torch.version, "hip", version)
    assert callable(import_generated("hip.embedding").sort.sort)


@pytest.mark.parametrize("version", ["10", "10.0", "10.1.26-abc"])
def test_an_operators_upper_bound(import_generated, bounded_above, monkeypatch, version):
    monkeypatch.setattr(torch.version, "hip", version)
    with pytest.raises(UnsupportedToolchain) as raised:
        import_generated("hip.embedding")
    assert str(raised.value) == (
        "hip.embedding needs ROCm below 10, because it removed what the sort calls; "
        f"found ROCm {version} (from torch)"
    )
    assert callable(import_generated("cuda.embedding").sort.sort)  # 12.4 is no ROCm version


def test_one_operators_bound_leaves_the_others_on(monkeypatch, tmp_path):
    plain = embedding.OPERATOR
    operators = {"bounded": replace(plain, requirements=(BELOW_TEN,)), "plain": plain}
    monkeypatch.setattr(gate, "operator_of", operators.get)
    monkeypatch.setenv("KERNELGEN_ROCM_VERSION", "10.0")
    with pytest.raises(UnsupportedToolchain):
        gate.require("hip", "bounded", tmp_path)
    gate.require("hip", "plain", tmp_path)


def test_no_toolchain_is_refused_unless_libraries_are_prebuilt(
    import_generated, rendered, compilers
):
    (compilers / "hipcc").unlink()
    message = r"no toolchain.*6 or later, because.*ROCM_PATH is .*toolkit, which has no bin/hipcc"
    with pytest.raises(UnsupportedToolchain, match=message):
        import_generated("hip.embedding")
    prebuilt = rendered / "gated/hip/embedding/sort.gfx942.0.so"
    prebuilt.touch()
    try:
        assert callable(import_generated("hip.embedding").sort.sort)
    finally:
        prebuilt.unlink()


def test_build_skips_it_says_so_and_still_ships_bindings(bounded_above, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELGEN_ROCM_VERSION", "10.0")
    monkeypatch.setenv("KERNELGEN_BACKENDS", "hip")
    lines = []
    package.build(ONE_VARIANT, tmp_path / "out", lines.append)
    assert any(line.startswith("skipping: hip.embedding needs ROCm below 10") for line in lines)
    for backend in embedding.OPERATOR.backends:
        assert (tmp_path / "out" / backend.name / "embedding/sort.py").exists()


def test_doctor_explains_it(bounded_above, monkeypatch):
    monkeypatch.setenv("KERNELGEN_ROCM_VERSION", "10.0")
    output = CliRunner().invoke(main, ["doctor"], catch_exceptions=False).output
    assert "embedding: off: hip.embedding needs ROCm below 10, because it removed" in output
    assert "embedding: on" in output


SKIPPING_TESTS = """
import pytest
from kernelgen import UnsupportedToolchain
def test_gated(): raise UnsupportedToolchain("too old")
def test_broken(): raise ImportError("a bug")
def test_on_hardware(): pytest.skip("no GPU")
def test_like_a_listed_reason(): pytest.skip("no GPU compiler")
"""


@pytest.mark.parametrize(
    ("ci", "summary"), [("", "1 failed, 4 skipped"), ("true", "3 failed, 1 skipped, 1 error")]
)
def test_exactly_that_error_skips_a_test_and_ci_allows_only_listed_skips(tmp_path, ci, summary):
    (tmp_path / "test_skipping.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_unimportable.py").write_text("import pytest; pytest.importorskip('absent')")
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    command = ("-m", "pytest", "-q", "--continue-on-collection-errors", tmp_path)
    with start_python(*command, CI=ci, PYTHONPATH=f"{ROOT}:{ROOT / 'src'}") as process:
        assert summary in process.communicate()[0]
