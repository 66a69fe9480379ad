import pytest
import torch

from kernelgen import delta_rule
from kernelgen.genscript.backends import HIP
from kernelgen.runtime.devices import backend_for
from tests.delta_rule.simulation import interpreted_hip


@pytest.fixture(autouse=True)
def simulated_triton(request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    simulated = device and device.type == "cpu" and backend_for(device)
    if simulated is HIP:
        with interpreted_hip():
            yield
    else:
        yield
    delta_rule.check()


@pytest.fixture
def results_start_as_nan():
    """Fresh memory is often zero already."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
