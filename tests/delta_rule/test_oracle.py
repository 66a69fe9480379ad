"""The bounds that the other tests rely on refuse wrong answers."""

import pytest
import torch

from tests.delta_rule.oracle import LIMITS, assert_close, make_inputs, relative_error, token_loop


@pytest.fixture(scope="module")
def exact():
    torch.manual_seed(0)
    inputs = make_inputs("cpu", [5, 4000, 0, 700, 2500], torch.bfloat16, (16, 16), heads=(1, 2))
    return token_loop(**inputs | {"g": inputs["g"] / 100, "beta": inputs["beta"] / 20})[0]


def test_rounding_passes(exact):
    assert_close([exact.bfloat16()], [exact], torch.bfloat16)


@pytest.mark.parametrize("token", [4004, 4704, 7204])
@pytest.mark.parametrize("factor", [1.5, 1.3])
def test_a_sequences_last_token_cannot_be_wrong_in_one_head(exact, token, factor):
    found = exact.bfloat16()
    found[0, token, 1] *= factor
    assert relative_error(found, exact) < LIMITS[torch.bfloat16], "one norm would have seen it"
    with pytest.raises(AssertionError, match=rf"rows \[\[0, {token}, 1\]\]"):
        assert_close([found], [exact], torch.bfloat16)
