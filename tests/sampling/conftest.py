import warnings
from unittest.mock import patch

import pytest
import torch

from kernelgen import UnsupportedToolchain, sampling
from kernelgen.runtime import dispatch
from kernelgen.runtime.devices import backend_for
from tests.simulation import forget_chosen_kernels


def pytest_collection_modifyitems(items):
    """The fallback would otherwise pass these tests in place of a backend that cannot be built."""
    for item in items:
        if "tests/sampling/" in item.nodeid:
            item.add_marker(pytest.mark.filterwarnings("error:kernelgen.sampling uses plain torch"))


@pytest.fixture(autouse=True)
def no_fault_is_left():
    yield
    sampling.check()


@pytest.fixture
def plain_torch():
    """The CPU, without kernels."""
    forget_chosen_kernels()
    with (
        patch.object(dispatch, "load", side_effect=UnsupportedToolchain),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield torch.device("cpu")
    forget_chosen_kernels()


@pytest.fixture
def draws(device):
    """As many as this device makes in a fraction of a second."""
    is_simulated = device.type == "cpu" and backend_for(device).name != "cpu"
    return 60 if is_simulated else 20_000
