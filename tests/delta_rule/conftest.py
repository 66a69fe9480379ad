import pytest

from kernelgen import delta_rule
from kernelgen.genscript.backends import ASCEND, HIP
from kernelgen.runtime.devices import backend_for
from tests.ascend import lowering
from tests.delta_rule.linker import use_joining_linker
from tests.delta_rule.simulation import interpreted_hip


@pytest.fixture(scope="session")
def joining_linker(tmp_path_factory):
    lowering.in_worker(use_joining_linker, tmp_path_factory.mktemp("toolkit"))


@pytest.fixture(autouse=True)
def simulated_triton(request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    simulated = device and device.type == "cpu" and backend_for(device)
    if simulated is ASCEND:
        request.getfixturevalue("joining_linker")
    if simulated is HIP:
        with interpreted_hip():
            yield
    else:
        yield
    delta_rule.check()
