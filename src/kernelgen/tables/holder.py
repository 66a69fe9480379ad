"""The submodule that has a parameter for each table, by name: `bags.weight`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kernelgen.runtime.interrupts import finishing
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_shapes
from kernelgen.tables.placeholder import plain
from kernelgen.torch_compat.modules import Loading, StoringModule, parameters_of
from kernelgen.torch_compat.storage import with_own_storage


class _TableOrMethod:
    """Lets a table take the name of a method that torch never calls on a submodule."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: nn.Module | None, owner: type) -> Any:
        method = getattr(nn.Module, self._name).__get__(holder, owner)
        return method if holder is None else parameters_of(holder).get(self._name, method)


class TableHolder(StoringModule):
    """Its tables share memory. In a checkpoint each stands alone, as other modules' tensors do."""

    type, to, cpu, cuda, half, float, double, compile = (_TableOrMethod() for _ in range(8))

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, parameter in parameters_of(self).items():
            values = parameter if keep_vars else plain(parameter.detach())
            is_plain = type(values) is Tensor and values.is_contiguous()
            saved[prefix + name] = with_own_storage(values) if is_plain else values

    def load_tensors(self, loading: Loading) -> None:
        own = {loading.prefix + name: each for name, each in parameters_of(self).items()}
        check_tables(self, loading.saved, loading.prefix)
        # A virtual table's parameter is empty, and some libraries do not save empty tensors.
        loading.missing += [key for key in own if key not in loading.saved and own[key].numel()]
        loading.unexpected += [key for key in loading.saved if key not in own]
        load_tables(self, loading.saved, loading.prefix, loading.assigns)


def check_tables(holder: nn.Module, saved: dict[str, Any], prefix: str) -> None:
    shapes = {prefix + name: tuple(each.shape) for name, each in parameters_of(holder).items()}
    refuse_checkpoint(wrong_shapes(shapes, saved), RuntimeError)


def load_tables(holder: nn.Module, saved: dict[str, Any], prefix: str, assigns: bool) -> None:
    """Each table's entry in `saved` becomes its parameter, so that a repeat copies nothing."""
    parameters = parameters_of(holder)

    def load() -> None:
        for name, own in parameters.items():
            if (values := saved.get(prefix + name, own)) is own:
                continue
            if assigns:
                is_parameter = isinstance(values, nn.Parameter)
                new = values if is_parameter else nn.Parameter(values, requires_grad=False)
                parameters[name] = new.requires_grad_(own.requires_grad)
            elif own.numel():  # a virtual table's takes no writes
                with torch.no_grad():
                    own.copy_(values)
            saved[prefix + name] = parameters[name]

    finishing(load)


def reserved_names(names: Iterable[str]) -> list[str]:
    """Those that a table cannot take, since torch needs them on every module."""
    holder, free = TableHolder(), vars(TableHolder)
    return [n for n in names if hasattr(holder, n) and not isinstance(free.get(n), _TableOrMethod)]
