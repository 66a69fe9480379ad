"""A real model and real text, with generated norms, loss and optimizer."""

import pytest

pytest.importorskip("transformers")

from examples import fine_tune


def test_distilgpt2_follows_torchs_loss_curve():
    try:
        batches = fine_tune.draw_batches(fine_tune.language_reference(), 2, 1, 16)
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    theirs, ours = ([*fine_tune.fine_tune(batches, batches[0], each)] for each in (False, True))
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[-1] < ours[0] - 0.5  # it was trained on that passage
