"""Finds the `EmbeddingBags` of a whole model, and copies the model with others in their place."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kernelgen.embedding.bags import EmbeddingBags


def bags_in(model: nn.Module) -> dict[str, EmbeddingBags]:
    """By their names in the model."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, EmbeddingBags):
            if type(module).forward is not EmbeddingBags.forward:
                raise TypeError(
                    f"quantize would lose the forward of {name}, a {type(module).__name__}. "
                    "Put that code in a module which holds an EmbeddingBags"
                )
            found[name] = module
        elif any(kind.__module__.startswith("kernelgen.fbgemm.") for kind in type(module).__mro__):
            raise TypeError(
                f"quantize cannot convert {name or 'the model'}, a {type(module).__name__}. "
                "Use kernelgen.fbgemm.SplitEmbInferenceConverter"
            )
    if not found:
        raise TypeError(f"this {type(model).__name__} has no EmbeddingBags to quantize")
    return found


def for_each_module(argument: str, given: Any, modules: Mapping[str, EmbeddingBags]) -> list[Any]:
    """Divides a mapping whose keys are tables' names, alone or after that of their module."""
    if not isinstance(given, Mapping):
        return [given] * len(modules)
    unused, shares = set(given), []
    for path, bags in modules.items():
        share = {}
        for index, table in enumerate(bags.tables):
            keys = [index] * (len(modules) == 1) + [table.name, f"{path}.{table.name}"]
            if named := [key for key in keys if key in given]:
                share[table.name] = given[named[-1]]
            unused -= set(keys)
        shares.append(share)
    if unused:
        names = [f"{path}.{table.name}" for path, bags in modules.items() for table in bags.tables]
        raise ValueError(f"{argument} names {sorted(unused, key=str)}, but the tables are {names}")
    return shares


def copy_with(model: nn.Module, twins: Mapping[EmbeddingBags, nn.Module]) -> nn.Module:
    """A layer that is tied to a table gets its own copy of that. What trains becomes None."""
    replaced: dict[int, Any] = {id(bags): twin for bags, twin in twins.items()}
    inner = {module for bags in twins for module in bags.modules()}
    tables = {id(table) for bags in twins for table in bags.parameters()}
    for module in set(model.modules()) - inner:
        for held in _held_in(vars(module), set()):
            if isinstance(held, Optimizer | LRScheduler):
                replaced[id(held)] = None
            elif isinstance(held, Tensor) and not held.is_leaf:  # which deepcopy refuses
                replaced[id(held)] = held.detach().clone()
        for tied in module.parameters(recurse=False):
            if id(tied) in tables and id(tied) not in replaced:
                replaced[id(tied)] = nn.Parameter(tied.detach().clone(), requires_grad=False)
    return copy.deepcopy(model, replaced)


def _held_in(value: object, seen: set[int]) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for each in value.values() if isinstance(value, dict) else value:
            yield from _held_in(each, seen)
