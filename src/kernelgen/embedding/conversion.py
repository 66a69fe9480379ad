"""Reads the configuration of torch's own embedding modules, for `EmbeddingBags.from_modules`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from kernelgen.tables.table import Table

Source = nn.EmbeddingBag | nn.Embedding


def by_name(modules: Iterable[Source] | Mapping[str, Source]) -> dict[str, Source]:
    if isinstance(modules, Source):
        modules = [modules]
    if isinstance(modules, Mapping | nn.ModuleDict):
        named: dict[str, Any] = dict(modules.items())
    else:
        named = {f"table{index}": module for index, module in enumerate(modules)}
    if not named:
        raise ValueError("from_modules needs at least one module")
    for name, module in named.items():
        if not isinstance(module, Source):
            kind = type(module).__name__
            raise TypeError(f"{name} must be an nn.EmbeddingBag or nn.Embedding, got {kind}")
        if module.max_norm is not None:
            raise ValueError(
                f"{name} has max_norm, which rescales rows as it reads them. Clear it, and give "
                "max_norm to RowwiseAdagrad, which rescales them as it writes them"
            )
        if module.scale_grad_by_freq:
            raise ValueError(f"{name} has scale_grad_by_freq, which EmbeddingBags does not")
    if len({id(module.weight) for module in named.values()}) < len(named):
        raise ValueError("two modules share weights: pass one, and name it twice in feature_tables")
    return named


def tables_of(sources: Mapping[str, Source]) -> list[Table]:
    return [
        Table(each.num_embeddings, each.embedding_dim, name, each.weight.dtype, each.padding_idx)
        for name, each in sources.items()
    ]


def shared_options(sources: Mapping[str, Source], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with what the modules agree on in place of what it leaves out."""
    found: dict[str, set[object]] = {
        "pooling": {getattr(each, "mode", "none") for each in sources.values()},
        "sparse": {each.sparse for each in sources.values()},
        "device": {each.weight.device for each in sources.values()},
        "output_dtype": {each.weight.dtype for each in sources.values()},
    }
    for name, values in found.items():
        if name not in given and len(values) > 1:
            listed = ", ".join(sorted(map(str, values)))
            raise ValueError(f"the modules differ in {name} ({listed}); choose one with {name}=")
    return {name: values.pop() for name, values in found.items()} | dict(given)
