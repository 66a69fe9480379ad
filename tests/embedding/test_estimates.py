"""Estimates of memory, beside the tables that they describe."""

import pytest
import torch

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.embedding.estimates import Estimate, Traffic

ROWS, IDS, CPU = 200_000, 2_000, torch.device("cpu")


@pytest.mark.parametrize("rule", [optim.RowwiseAdagrad, optim.Adam])
@pytest.mark.parametrize(
    "table",
    [
        HostTable(ROWS, 32, cache_rows=50_000),
        VirtualTable(32, cache_rows=50_000),
        VirtualTable(32, cache_rows=ROWS),
    ],
)
def test_a_full_table_takes_about_what_was_estimated(table, rule):
    bags = EmbeddingBags([table])
    optimizer = rule(bags)
    for ids in torch.arange(ROWS).split(IDS):
        bags(ids, torch.tensor([0, IDS])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    memory = Estimate(table, ROWS, optimizer.rule, Traffic(IDS, 1), CPU).memory()
    (slab,) = bags.engine.cache._cache().slabs.all
    if isinstance(table, HostTable):
        whole = [bags.weights[0], *optimizer.table_state(0).values()]
        assert memory.host == sum(each.nbytes for each in whole)
        assert memory.device == pytest.approx(slab.bytes, rel=0.05)
    else:
        assert memory.device + memory.host == pytest.approx(slab.bytes, rel=0.2)


def test_the_time_is_near_that_measured_on_an_h100():
    """A table of the wide-uniform workload in docs/performance.md, which has 16."""
    bags = EmbeddingBags([Table(1, 128)])
    table, rule = Table(10**6, 128), optim.RowwiseAdagrad(bags).rule
    estimate = Estimate(table, 10**6, rule, Traffic(8192 * 32, 8192), torch.device("cuda"))
    lookup, update, misses = (16e6 * each for each in estimate.seconds(3e12, 25e9))
    assert (lookup, update, misses) == pytest.approx((764, 120 + 1504, 0), rel=0.15)
