"""examples/own_package, from its pyproject.toml to a wheel that runs with no compiler."""

import re
import runpy
import shutil
import zipfile

import pytest

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.testing import check
from tests.ascend import toolkit
from tests.processes import ROOT, run_python

EXAMPLE = ROOT / "examples/own_package"
HAS_NVCC = TOOLCHAINS["cuda"].is_present()
BUILD_WHEEL = "-m", "build", "--no-isolation", "--wheel", "--skip-dependency-check"
RUN = """
import runpy, sys
runpy.run_path(sys.argv.pop(1))
print(open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from the sdist, which must therefore hold the templates."""
    project = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("own") / "a project")
    backends = "cpu,cuda" if HAS_NVCC else "cpu"
    run_python("-m", "build", "--no-isolation", project, KERNELGEN_BACKENDS=backends)
    assert not list(project.rglob("generated"))
    return next(project.glob("dist/tiny_ops-0.1.0-py3-none-linux_*.whl"))


def test_the_wheel_has_each_kind_of_spec_for_each_target(wheel):
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    built = re.findall(r"^tiny_ops/generated/\w+/(\w+)/\w+\.(\w+)\.\w+\.so$", names, re.M)
    targets = [chip[0].name for chip in TOOLCHAINS["cpu"].install_chips()] + ["sm_90"] * HAS_NVCC
    operators = ("dense", "embedding", "rowwise", "shift_tokens")
    assert sorted(built) == sorted((each, target) for each in operators for target in targets)


def test_it_trains_with_no_compiler_and_no_cache(wheel, tmp_path):
    site, cache = tmp_path / "site packages", tmp_path / "cache"
    run_python("-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site, wheel)
    places = {"PYTHONPATH": f"{site}:{ROOT / 'src'}", "KERNELGEN_CACHE_DIR": cache}
    output = run_python("-c", RUN, EXAMPLE / "train.py", CXX="no-compiler", **places)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 2 and last < 0.05
    loaded = re.findall(rf"{re.escape(str(site))}/tiny_ops/generated/cpu/(\w+)/", output)
    assert set(loaded) == {"dense", "rowwise", "shift_tokens"}
    assert not cache.exists()


@pytest.fixture
def project_in_src(tmp_path):
    """One small operator, so that it builds quickly."""
    shutil.copytree(EXAMPLE / "tiny_ops", package := tmp_path / "src/tiny_ops")
    (package / "__init__.py").write_text("")
    table = (EXAMPLE / "pyproject.toml").read_text().replace('["tiny_ops"]', '["tiny_ops.shift"]')
    (tmp_path / "pyproject.toml").write_text(table)
    return package


def test_a_wheel_has_nothing_of_an_earlier_build(project_in_src, tmp_path):
    """As an editable install leaves one."""
    earlier = project_in_src / "generated"
    run_python("-m", "kernelgen", "render", "--spec", project_in_src / "rules.py", "--out", earlier)
    (earlier / "cpu/stale.so").write_bytes(b"old")
    run_python(*BUILD_WHEEL, tmp_path, KERNELGEN_BACKENDS="cpu")
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    libraries = {name.rpartition("/")[0] for name in names if name.endswith(".so")}
    assert libraries == {"tiny_ops/generated/cpu/shift_tokens"}
    assert not any("signum" in name.lower() for name in names)


def test_a_projects_own_folder_named_generated_is_not_replaced(project_in_src, tmp_path):
    (project_in_src / "generated").mkdir()
    (project_in_src / "generated/api_pb2.py").write_text("VERSION = 1")
    with pytest.raises(AssertionError, match=r"the project's own api_pb2\.py"):
        run_python(*BUILD_WHEEL, tmp_path, KERNELGEN_BACKENDS="cpu")


@pytest.mark.parametrize(
    ("name", "reference", "backends"),
    [
        ("shift_tokens", "plain_shift", None),
        ("unit_norm", "plain_unit_norm", "ascend"),
        ("Signum", "plain_signum", "ascend"),
    ],
)
def test_its_own_tests_pass(name, reference, backends, monkeypatch):
    """The kernels that kernelgen writes are slow to compile, and have tests of their own."""
    toolkit.require(toolkit.TRITON)
    monkeypatch.syspath_prepend(EXAMPLE)
    tests = runpy.run_path(str(EXAMPLE / "tests/test_kernels.py"))
    report = check(tests[name], tests[reference], backends=backends, dtypes="fp32")
    assert report.backends["ascend"].calls
