"""The modules whose stored forms are kept, and how each is trained and looked at.

`write.py` runs these in a release, and the tests run them again. So add recipes, and change none.
Gradients are small multiples of 1/8, whose sums are exact in any order and on any instruction set.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, fbgemm, optim
from kernelgen.quantized import QuantizedEmbeddingBags, quantize

ROWS, DIM, FEATURES, SAMPLES, BAG = 12, 8, 3, 4, 2
BEFORE_SAVING, AFTER_OPENING = range(2), range(2, 5)
FORMATS = ("int8", "int4", "fp16")


def eighths(seed, *shape):
    """Numbers from -1 to 1 that do not depend on torch's generator."""
    positions = torch.arange(torch.Size(shape).numel()).view(shape)
    return ((positions * positions + 7 * positions + 5 * seed) % 17 - 8) / 8


def batch(seed):
    positions = torch.arange(FEATURES * SAMPLES * BAG)
    return (positions * positions // 3 + 5 * seed) % ROWS, torch.arange(0, len(positions) + 1, BAG)


def train(module, optimizer, seeds):
    for seed in seeds:
        output = module(*batch(seed))
        if output.requires_grad:
            output.backward(eighths(seed, *output.shape))
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def observe(module, optimizer=None):
    """Every row and state, read through calls whose results keep their form between releases."""
    indices = torch.arange(ROWS).repeat(FEATURES)
    seen = {"rows": module(indices, torch.arange(len(indices) + 1)), "bags": module(*batch(9))}
    bags, optimizer = getattr(module, "bags", module), getattr(module, "fused", optimizer)
    is_fused = hasattr(optimizer, "table_state")
    if is_fused and bags is module:  # FBGEMM saves no step count for rowwise Adagrad
        seen["step"] = optimizer.step_count
    for table in bags.tables if isinstance(bags, EmbeddingBags) else ():
        if isinstance(table, VirtualTable):
            rows = bags.virtual_table(table.name).export()
            states = {"ids": rows.ids, "updates": rows.updates, **rows.states}
        else:
            states = optimizer.table_state(table.name) if is_fused else {}
        seen |= {f"{table.name} {name}": values.clone() for name, values in states.items()}
    return seen


class Recipe(NamedTuple):
    module: Callable
    optimizer: Callable = lambda module: None
    fill: Callable | None = None  # gives the saved module rows that a new one does not have


def plain(**options):
    tables = [
        Table(ROWS, DIM, "user", padding_id=3),
        Table(ROWS, 2 * DIM, "item", torch.float16),
        Table(ROWS, DIM),
    ]
    return EmbeddingBags(tables, **options)


def partly_frozen():
    bags = plain()
    bags.weight.user.requires_grad_(False)
    return bags


def host():
    first = HostTable(ROWS, DIM, "user", cache_rows=3)
    second = HostTable(ROWS, DIM, "item", torch.float16, cache_rows=3)
    return EmbeddingBags([first, second, Table(ROWS, DIM, "country")])


def virtual_table(name, **options):
    # float() is 0, so the rows' times are the same in every run.
    return VirtualTable(DIM, name, cache_rows=3, clock=float, **options)


def virtual():
    first = virtual_table("user", seed=5)
    second = virtual_table("item", dtype=torch.float16, init_range=(-0.5, 0.5))
    return EmbeddingBags([first, second, Table(ROWS, DIM, "country")])


def stored(backend, **place):
    """All features share one table, since a store holds no dense table."""
    table = virtual_table("user", dtype=torch.float16, backend=backend, **place)
    return EmbeddingBags([table], feature_tables=[0] * FEATURES)


def adagrad(bags, **options):
    return optim.RowwiseAdagrad(bags, lr=0.125, **options)


def adam(bags):
    options = {"max_gradient": 0.75, "per_table": {"item": {"lr": 0.25}}}
    return optim.Adam(bags, lr=0.125, state_dtypes={"momentum1": torch.bfloat16}, **options)


def ensemble(bags):
    return optim.EnsembleRowwiseAdagrad(bags, lr=0.125, step_ema=2, step_swap=4, step_start=0)


def torch_sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.125)


def quantized():
    tables = [Table(ROWS // 2, DIM, "user"), Table(ROWS, 2 * DIM, "item"), Table(ROWS, DIM)]
    return QuantizedEmbeddingBags(tables, FORMATS, remappings={"user": torch.arange(ROWS) // 2})


def fill_quantized(served):
    keep = {"user": torch.arange(ROWS) % 2 == 0}
    served.load_state_dict(quantize(plain(), FORMATS, keep=keep).state_dict())


def fbgemm_training(location="HOST"):
    table = (ROWS, DIM, fbgemm.EmbeddingLocation[location], fbgemm.ComputeDevice.CPU)
    rule = fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
    adapter = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    return adapter([table] * FEATURES, optimizer=rule, learning_rate=0.125, device="cpu")


def fbgemm_dense():
    return fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(ROWS, DIM)] * FEATURES, use_cpu=True)


def fbgemm_inference():
    table = (ROWS, DIM, fbgemm.SparseType.INT8, fbgemm.EmbeddingLocation.HOST)
    tables = [(name, *table) for name in "abc"]
    return fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(tables, device="cpu")


def fill_fbgemm_inference(adapter):
    rows = quantize(EmbeddingBags([Table(ROWS, DIM)] * FEATURES), "int8").weights
    adapter.assign_embedding_weights([(each[:, 4:], each[:, :4]) for each in rows])


RECIPES = {
    "plain": Recipe(lambda: plain(pooling="mean", feature_tables=[2, "user", "item"]), torch_sgd),
    "sparse": Recipe(lambda: EmbeddingBags([Table(ROWS, DIM)] * FEATURES, sparse=True), torch_sgd),
    "adam": Recipe(plain, adam),
    "frozen": Recipe(partly_frozen, adagrad),
    "in_backward": Recipe(plain, lambda bags: adagrad(bags, in_backward=True)),
    "ensemble": Recipe(lambda: EmbeddingBags([Table(ROWS, DIM)] * FEATURES), ensemble),
    "host": Recipe(host, adagrad),
    "virtual": Recipe(virtual, adagrad),
    "quantized": Recipe(quantized, fill=fill_quantized),
    "fbgemm_training": Recipe(fbgemm_training),
    "fbgemm_cached": Recipe(lambda: fbgemm_training("MANAGED_CACHING")),
    "fbgemm_dense": Recipe(fbgemm_dense, torch_sgd),
    "fbgemm_inference": Recipe(fbgemm_inference, fill=fill_fbgemm_inference),
}
