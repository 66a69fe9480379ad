"""What a program does not pay for before its first call, and why that is safe."""

import shutil

import pytest

from kernelgen.build import stamps
from kernelgen.build.package import build
from kernelgen.build.request import Request
from kernelgen.build.stamps import is_stamped, write_stamp
from kernelgen.genscript import spec
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.operators.embedding import OPERATOR, Sort, Update
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_variant
from tests.processes import run_python

HEAVY = (
    *("jinja2", "ninja", "click", "torch._dynamo", "kernelgen.genscript.render"),
    *("kernelgen.build.compile", "kernelgen.stores.rocks"),
)
FIRST_CALL = """
import sys
from pathlib import Path
import torch
from kernelgen import EmbeddingBags, Table, delta_rule, optim, sampling
from kernelgen.genscript.operators.embedding import Sort
from kernelgen.runtime import loader

optim.RowwiseAdagrad(EmbeddingBags([Table(10, 4)]))
loader.GENERATED = Path(sys.argv[1])
loader.import_module = lambda name: loader.import_file(loader.GENERATED / "cpu/embedding/sort.py")
assert loader.load(Sort(), torch.device("cpu")).SPEC_HASH == Sort().spec_hash
print(*sys.modules)
"""


@pytest.fixture(autouse=True)
def fresh_digest():
    stamps.generator_digest.cache_clear()
    yield
    stamps.generator_digest.cache_clear()


def stamped(variant, folder):
    write_files(render_variant(variant, CPU), folder)
    write_stamp(variant, CPU, folder)
    return is_stamped(variant, CPU, folder)


def test_importing_and_loading_a_built_variant_leave_the_heavy_modules_out(tmp_path):
    assert stamped(Sort(), tmp_path)
    imported = set(run_python("-c", FIRST_CALL, tmp_path).split())
    assert "kernelgen.embedding.bags" in imported
    assert not imported.intersection(HEAVY)


@pytest.mark.parametrize(
    "edited",
    [
        "genscript/operators/embedding.py",
        "templates/cpu/embedding/sort.cpp.j2",
        "out/cpu/embedding/sort.py",
        "out/cpu/embedding/sort.cpp",
        "out/cpu/include/common/base.h",
    ],
)
def test_any_edit_voids_a_stamp(tmp_path, monkeypatch, edited):
    for top in ("genscript", "templates"):
        shutil.copytree(stamps._PACKAGE / top, tmp_path / top)
    monkeypatch.setattr(stamps, "_PACKAGE", tmp_path)
    assert stamped(Sort(), tmp_path / "out")
    stamps.generator_digest.cache_clear()
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\n")
    assert not is_stamped(Sort(), CPU, tmp_path / "out")


def test_an_edit_during_a_build_voids_its_stamps(tmp_path, monkeypatch):
    def edit_when_rendered(message):
        if message.startswith("rendered"):
            (tmp_path / "templates/sort.cpp.j2").write_text("edited")

    (tmp_path / "templates").mkdir()
    monkeypatch.setattr(stamps, "_PACKAGE", tmp_path)
    monkeypatch.setattr(Request, "variants", lambda _: {OPERATOR: [Sort()]})
    monkeypatch.setattr(Request, "targets", lambda *_: [])
    build(Request(backends=["cpu"]), tmp_path / "out", edit_when_rendered)
    stamps.generator_digest.cache_clear()  # as in the next process
    assert not is_stamped(Sort(), CPU, tmp_path / "out")


def test_a_users_spec_is_always_rendered_again(tmp_path):
    @spec.optimizer
    class Own:
        def update(self, w, g):
            return w - g

    assert not stamped(Update(spec.parsed(Own), FP32), tmp_path)
