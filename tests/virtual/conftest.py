import pytest

from kernelgen import BackendType
from tests.virtual.rig import Places, Server


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """A server of the test's own, which it may stop."""
    with Server(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def places(request, tmp_path):
    return Places(tmp_path, lambda: request.getfixturevalue("shared_server"))


@pytest.fixture(params=BackendType, ids=lambda member: member.name.lower())
def tier(request):
    return request.param
