"""Puts every operator's exercise through hostile orders, sanitizers and barrier mutants."""

import shutil

import pytest

from kernelgen.genscript.operators import operator_names
from kernelgen.genscript.render import TEMPLATES
from tests.hip.barriers import barriers_by_users, barriers_of
from tests.hip.emulation import ORDERS, WIDTHS, HostToolchain, sanitizer_environment
from tests.hip.exercises import EXERCISED, run_exercise
from tests.processes import run_python


@pytest.mark.parametrize("operator", operator_names())
def test_an_operator_with_barriers_has_an_exercise(operator):
    advice = f"add tests/hip/exercises/{operator}.py, as that package's docstring describes"
    assert operator in EXERCISED or not barriers_of(operator), advice


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("operator", EXERCISED)
def test_any_order_of_threads(operator, lanes, order):
    run_exercise(operator, lanes, order)


@pytest.mark.parametrize("operator", EXERCISED)
def test_no_stray_or_misaligned_access(operator):
    program = (
        "from tests.hip.exercises import run_exercise\n"
        f"for lanes in {WIDTHS}: run_exercise({operator!r}, lanes, 'seeded')"
    )
    run_python("-c", program, **sanitizer_environment())


@pytest.mark.parametrize("operators", barriers_by_users(), ids="+".join)
def test_deleting_any_barrier_is_noticed(operators):
    HostToolchain().required_compiler()
    output = run_python("-m", "tests.hip.mutation", *operators)
    assert output.count(": noticed by") == len(barriers_by_users()[operators])


PLANTED_BARRIER = """
import sys
from pathlib import Path
from kernelgen.genscript import render
render.TEMPLATES = Path(sys.argv[1])
from tests.hip import barriers, mutation
planted = [each for each in barriers.barriers_of("embedding") if "sort" in each.template][-1]
mutation.SCHEDULES[2:] = []
assert mutation.count_survivors(["embedding"], [planted], Path(sys.argv[2])) == 1
"""


def test_an_unneeded_barrier_is_reported(tmp_path):
    HostToolchain().required_compiler()
    templates = shutil.copytree(TEMPLATES, tmp_path / "templates")
    with (templates / "simt/embedding/sort.cu.j2").open("a") as template:
        template.write("__global__ void idle_kernel() { __syncthreads(); }\n")
    assert "NOT NOTICED" in run_python("-c", PLANTED_BARRIER, templates, tmp_path / "scratch")
