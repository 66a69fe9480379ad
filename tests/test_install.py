"""The build step, as a user meets it: from an sdist to a wheel that runs with no compiler."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.processes import ROOT, run_python

JOB = """
import json, torch, kernelgen
from kernelgen import EmbeddingBags, Table, optim
from kernelgen.generated.cpu.embedding import sort

bags = EmbeddingBags([Table(4, 8)])
bags.weights[0].fill_(3)
optimizer = optim.RowwiseAdagrad(bags, lr=0.5)
bags(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
optimizer.step()
ordered = sort.sort(torch.tensor([2, 1]) << 32, 2) >> 32
print(json.dumps([kernelgen.__file__, bags.weights[0][:, 0].tolist(), ordered.tolist()]))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is made a manylinux wheel by the manual's own command."""
    folder = tmp_path_factory.mktemp("project")
    # With neither --sdist nor --wheel, the wheel is built from the sdist.
    command = ("-m", "build", "--no-isolation", "--outdir", folder / "dist", ROOT)
    run_python(*command, KERNELGEN_BACKENDS=" CPU ", PYTHONPATH="")
    (repair,) = re.findall("^auditwheel .*", (ROOT / "docs/building.md").read_text(), re.MULTILINE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(repair, shell=True, cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return next(folder.glob("wheelhouse/*-py3-none-manylinux*.whl"))


def test_wheel_runs_outside_the_checkout_without_a_compiler_or_a_cache(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"kernelgen"}
    for backend in ("cpu", "cuda", "hip", "ascend"):
        assert f"kernelgen/generated/{backend}/embedding/sort.py" in names

    site, cache = tmp_path / "site packages", tmp_path / "cache"
    run_python("-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site, wheel)
    output = run_python("-c", JOB, PYTHONPATH=site, CXX="no-compiler", KERNELGEN_CACHE_DIR=cache)
    module, column, ordered = json.loads(output.splitlines()[-1])
    assert module.startswith(str(site))
    assert column == [3, 2.5, 3, 3]
    assert ordered == [1, 2]
    assert not cache.exists()
