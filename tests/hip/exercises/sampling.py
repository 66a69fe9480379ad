import torch

from tests.sampling.oracle import logits_of
from tests.sampling.test_draws import check_frequencies
from tests.sampling.test_filters import (
    check_top_k,
    check_top_p,
    test_softmax_with_a_temperature_for_each_row,
)
from tests.sampling.test_processing import check_everything


def exercise(device):
    # Odd rows are misaligned, and long ones give tiles to more than one wave.
    logits = torch.stack([logits_of(shape, 40_001) for shape in ("flat", "peaked", "flat")])
    check_top_k(logits, [9, 250, 5000], device)
    check_top_p(logits[:2].softmax(1), [0.5, 0.99], device)
    for settings in ({"top_k": 5, "top_p": 0.9}, {"top_p": 0.3}):
        check_frequencies(logits[0], settings, 10, device)
    test_softmax_with_a_temperature_for_each_row(device)
    check_everything(logits[:1, :2001], device, length=400)
