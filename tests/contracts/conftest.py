import pytest
import torch

pytest.register_assert_rewrite("tests.contracts.twins")


@pytest.fixture
def fresh_compiler():
    """Past its limit of recompiles, torch would run a test's function eagerly."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()
