from contextlib import ExitStack
from functools import cache

import pytest

from kernelgen import BackendType
from tests.virtual.rig import Places, Server, kind_for


@pytest.fixture(scope="module")
def shared_servers(tmp_path_factory):
    """Gives the module's server of a kind, which starts when it is first asked for."""
    with ExitStack() as running:
        yield cache(
            lambda kind: running.enter_context(Server(tmp_path_factory.mktemp(kind), kind=kind))
        )


@pytest.fixture
def shared_server(request, shared_servers):
    return shared_servers(kind_for(request.node.nodeid))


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
