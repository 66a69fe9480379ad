"""Runs a test on every backend that can run here.

`device` is each real and each simulated device in turn, `hardware` only the real ones, and
`backend` is the record of the backend that the test's device reaches. `--device NAME`, which may be
repeated, keeps the devices whose names start with NAME, and drops the tests that take no device.

A module `tests/<folder>/simulated.py` adds devices by defining `DEVICES`. It maps a name to a
function of no arguments that gives a context manager. Entering it yields the `torch.device` to use,
normally through `tests.simulation.standing_in`, or skips the test.

A test that raises `UnsupportedToolchain` is skipped. With CI=true, a test fails if it skips for a
reason that is not in `ALLOWED_SKIPS`, so that a missing toolchain or library cannot pass unseen.
"""

import gc
import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.runtime.devices import backend_for
from kernelgen.virtual import exits
from tests.ascend import lowering_stage

settings.register_profile(
    "kernelgen",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("kernelgen")

# Whole reasons. Each says that the hardware lacks something, or that a case does not apply.
ALLOWED_SKIPS = {
    "no GPU",
    "no GPU with 30 GiB free",
    "needs CUDA graphs",
    "graphs need a GPU",
    "this CPU cannot flush them",
    "this CPU lacks avx2",
    "this torch has a real runtime, which the tests on a GPU use",
    "cannot mount a private file system",
    "Inductor cannot link against a torch whose path has a space",
    "it has one kernel for every size",
    "its stripes have one width",
    "its tiles have one size",
    "only the GPU kernels deal out their bags by the offsets",
    "FBGEMM has this optimizer on a GPU only",
    "FBGEMM has these locations on a GPU only",
    "on the CPU, FBGEMM's dense tables pool anyway",
}

REAL = ["cpu", "gpu"]
SIMULATORS = sorted(path.parent for path in Path(__file__).parent.glob("*/simulated.py"))
SIMULATED = {
    name: enter
    for folder in SIMULATORS
    for name, enter in import_module(f"tests.{folder.name}.simulated").DEVICES.items()
}


def pytest_sessionfinish():
    """Modules that tests dropped must not commit at exit: their servers' ports are free by then."""
    gc.collect()
    exits.finish_dropped()
    exits._prepared.clear()


def pytest_configure(config):
    config.pluginmanager.register(lowering_stage)
    config.addinivalue_line("markers", "libraries: needs more than .ci/other-torch installs")


def pytest_addoption(parser):
    names = ", ".join([*REAL, *SIMULATED])
    parser.addoption("--device", action="append", help=f"run only the tests on one of {names}")


def device_name(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("device", parameters.get("hardware", "")))


def pytest_collection_modifyitems(config, items):
    wanted = tuple(name.strip().lower() for name in config.getoption("device") or ())
    for name in wanted:
        if not any(known.startswith(name) for known in [*REAL, *SIMULATED]):
            raise pytest.UsageError(f"no device {name!r} among {', '.join([*REAL, *SIMULATED])}")
    if wanted:
        dropped = [item for item in items if not device_name(item).startswith(wanted)]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if device_name(item).startswith(wanted)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    try:
        return (yield)
    except UnsupportedToolchain as error:
        pytest.skip(str(error))
    except RuntimeError as error:
        if " " in torch.__file__ and "cannot find -ltorch" in str(error):
            pytest.skip("Inductor cannot link against a torch whose path has a space")
        raise


pytest_runtest_call = pytest_runtest_setup


def refusing_skips(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIPS:
            report.outcome = "failed"
            report.longrepr = f"CI must run this test, but it skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refusing_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refusing_skips((yield))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def real_device(name):
    if name == "gpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda:0" if name == "gpu" else "cpu")


@pytest.fixture(params=REAL)
def hardware(request):
    """Each real device here, for tests that are too large to emulate."""
    return real_device(request.param)


@pytest.fixture(params=[*REAL, *SIMULATED])
def device(request):
    """A device whose tensors reach each backend that can run here, one backend per test."""
    if request.param in REAL:
        yield real_device(request.param)
    else:
        with SIMULATED[request.param]() as simulated:
            yield simulated


@pytest.fixture
def backend(request):
    """The `Backend` that this test's `device` or `hardware` reaches."""
    fixture = "hardware" if "hardware" in request.fixturenames else "device"
    return backend_for(request.getfixturevalue(fixture))
