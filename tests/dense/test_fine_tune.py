"""A real model and real text, with generated norms, loss and optimizer."""

import re
import sys

import pytest

pytest.importorskip("transformers")

from examples import fine_tune


def test_distilgpt2_follows_torchs_loss_curve(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "--steps=2", "--batch=1", "--length=16"])
    try:
        fine_tune.main()
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    printed = capsys.readouterr().out
    pairs = re.findall(r": (\S+)  \(torch: (\S+)\)", printed)
    ours, theirs = ([*map(float, curve)] for curve in zip(*pairs, strict=True))
    assert len(ours) == 4 and ours == pytest.approx(theirs, abs=1e-3)
    assert abs(ours[-1] - ours[0]) > 0.02  # so they do not agree merely by standing still
    assert float(re.findall(r"more than (\S+) apart", printed)[0]) < 1e-3
