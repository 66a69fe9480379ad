"""The example of a sequence recommender."""

import pytest
import torch

from examples import next_film


def test_the_sequence_recommender_scores_as_its_twin(hardware):
    histories = [[1 + (user + step) % 40 for step in range(5 + user % 30)] for user in range(40)]
    results = []
    for model, optimizer in next_film.new_twins(41, hardware).values():
        torch.manual_seed(1)
        loss = next_film.train(model, optimizer, histories, 6)
        results.append((loss, *next_film.evaluate(model, histories)))
    assert results[0] == pytest.approx(results[1], rel=1e-3)
    assert results[0][1] > 0.9
