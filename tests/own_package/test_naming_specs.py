"""`--spec` and the build hook's table, with every kind of spec."""

import json
import shutil
import sys

import pytest
from click.testing import CliRunner

from kernelgen.build.project import requests_of
from kernelgen.cli import main
from kernelgen.genscript.errors import KernelgenError
from tests.processes import ROOT


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The example, under a name that no other test imports."""
    root = tmp_path_factory.mktemp("specs") / "a project"
    shutil.copytree(ROOT / "examples/own_package/tiny_ops", root / "mixed")
    (root / "mixed/__init__.py").write_text("from . import norms, rules, shift\n")
    (root / "loose.py").write_text((root / "mixed/rules.py").read_text())
    return root


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("KERNELGEN_BACKENDS", raising=False)


def kernelgen(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("spelling", ["mixed", " mixed ", "mixed/", "./mixed/__init__.py"])
def test_a_package_gives_every_kind_of_spec(spelling):
    listed = json.loads(kernelgen("list", "--json", "--spec", spelling))
    assert list(listed["optimizers"]) == ["Signum"]
    assert list(listed["specs"]) == ["mixed.norms.unit_norm", "mixed.shift.shift_tokens"]


def test_all_render_for_every_backend_and_a_module_renders_only_its_own(tmp_path):
    def rendered(*specs):
        out = tmp_path / str(len(specs))
        kernelgen("render", "--weights-dtype=bf16", "--out", out, *specs)
        variants = (each for each in out.glob("*/*/*.py") if each.stem != "__init__")
        return {(each.parent.parent.name, each.parent.name) for each in variants}

    backends = ("cpu", "cuda", "hip", "ascend")
    own = {(backend, each) for backend in backends for each in ("rowwise", "shift_tokens")}
    trained = {(backend, each) for backend in backends for each in ("dense", "embedding")}
    assert rendered("--spec=mixed") == own | trained
    assert rendered("--spec=mixed.norms", "--spec=mixed/shift.py") == own


def test_the_table_chooses_variants_and_targets(project, monkeypatch):
    table = {"specs": "mixed.shift", "targets": ["AVX2", "sm_90", "ascend"], "dtypes": ["bfloat16"]}
    table["variants"] = ["shift_tokens.shift_tokens_fp16"]
    ((package, request),) = requests_of(table, project).items()
    assert package == project / "mixed"
    assert [each.name for each in request.exactly] == ["shift_tokens_bf16", "shift_tokens_fp16"]
    assert request.archs == ["AVX2", "sm_90"]
    monkeypatch.setenv("KERNELGEN_BACKENDS", "cpu")
    assert requests_of(table, project)[package].archs == ["AVX2"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"specs": []}, "must name its modules"),
        ({"target": ["cpu"]}, "has no key 'target'; it has specs, targets"),
        ({"targets": [90]}, "targets must be a list of strings"),
        ({"targets": ["h100"]}, "there is no arch 'h100'"),
        ({"targets": ["cuda", "sm_90"]}, "both 'cuda' and one of its targets"),
        ({"dtypes": ["int8"]}, "dtypes may be fp32, fp16 and bf16"),
        ({"specs": ["mixd"]}, "mixd: there is no such file or module"),
        ({"specs": ["loose.py"]}, "Its folder needs an __init__.py"),
        ({"variants": ["embedding.sort"]}, "is kernelgen's own"),
    ],
)
def test_a_mistake_in_the_table_is_named(project, table, message):
    with pytest.raises(KernelgenError, match=message):
        requests_of({"specs": ["mixed"]} | table, project)
