import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "kernelgen",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("kernelgen")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def real_device(name):
    if name == "gpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda:0" if name == "gpu" else "cpu")


@pytest.fixture(params=["cpu", "gpu"])
def hardware(request):
    """Each real device here, for tests that are too large to emulate."""
    return real_device(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """A device whose tensors reach each backend that can run here, one backend per test."""
    return real_device(request.param)
