"""Puts every operator's exercise through hostile orders, sanitizers and barrier mutants."""

import pytest

from kernelgen.genscript.operators import operator_names
from tests.hip.barriers import barriers_by_users, barriers_of
from tests.hip.emulation import ORDERS, WIDTHS, HostToolchain
from tests.hip.exercises import EXERCISED, run_exercise
from tests.hip.processes import run_python, sanitizer_environment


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
    result = run_python("-c", program, **sanitizer_environment())
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("operators", barriers_by_users(), ids="+".join)
def test_deleting_any_barrier_is_noticed(operators):
    HostToolchain().required_compiler()
    result = run_python("-m", "tests.hip.mutation", *operators)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(": noticed by") == len(barriers_by_users()[operators])
