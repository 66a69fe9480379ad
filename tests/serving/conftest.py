import pytest

from tests.serving.rig import host_kernels


@pytest.fixture(autouse=True)
def host():
    with host_kernels():
        yield
