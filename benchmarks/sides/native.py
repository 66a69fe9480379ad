"""A job on `EmbeddingBags`."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import copy_weights
from benchmarks.sides import CACHED_SHARE, EPS, GRADIENTS, RATE, Job, Side, stepping
from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.tables.variable_batch import VariableBatches


def side(job: Job, compiled: bool = False) -> Side:
    bags = EmbeddingBags(
        [_stored(table, job.storage) for table in job.bags.tables],
        job.bags.pooling,
        job.device,
        feature_tables=job.bags.feature_tables,
        sparse=job.optimizer == "sparse gradient",
    )
    if job.optimizer in GRADIENTS:
        optimizer = torch.optim.SGD(bags.parameters(), RATE)
    else:
        eps = {} if job.optimizer == "SGD" else {"eps": EPS}
        optimizer = getattr(optim, job.optimizer)(bags, RATE, stochastic_rounding=False, **eps)
    if job.storage == "virtual":
        for index, weights in enumerate(job.bags.weights):
            bags.virtual_table(index).write(torch.arange(len(weights)), weights)
    else:
        copy_weights(bags.weights, job.bags)
    if compiled:
        torch.compiler.reset()  # or earlier jobs would make this one's shapes dynamic
    module: Any = torch.compile(bags) if compiled else bags

    def look_up(number: int) -> Tensor:
        indices, offsets, sample_weights, sizes = job.batches[number]
        if sizes:
            forget_plans(bags)
        output: Tensor = module(indices, offsets, sample_weights, batch_sizes=sizes)
        return output

    return stepping(Side("torch.compile" if compiled else "module", job, look_up), optimizer)


def forget_plans(bags: EmbeddingBags) -> None:
    """Real batch sizes seldom repeat, so a timing must not reuse their layout."""
    if (plans := bags.engine.store.storage.layout.cache.get(VariableBatches)) is not None:
        plans._plans.clear()


def _stored(table: Table, storage: str) -> Table | VirtualTable:
    if storage == "virtual":
        return VirtualTable(table.dim, dtype=table.dtype, cache_rows=table.rows)
    if storage == "host":
        cache_rows = round(table.rows * CACHED_SHARE)
        return HostTable(table.rows, table.dim, dtype=table.dtype, cache_rows=cache_rows)
    return table
