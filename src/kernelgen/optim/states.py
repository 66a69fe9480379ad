"""`optimizer.state`, through which wrappers such as ZeRO load and reset a parameter's states."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kernelgen.optim import shards
from kernelgen.optim.dense import DenseParameters
from kernelgen.optim.dense_state import DenseState


class _Views(dict[Any, Any]):
    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Entries(_Views):
    """Kernels know these tensors by address, so an assignment copies."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            raise KeyError(f"this parameter has no state {name!r}; it has {list(self)}")
        own = self[name]
        if isinstance(value, Tensor) and value.shape != own.shape:
            raise ValueError(f"{name!r} has the shape {list(own.shape)}, not {list(value.shape)}")
        if value is not own:
            shards.assign(own, value)


class States(_Views):
    """By parameter. What is assigned for a table changes only this dict."""

    def __init__(self, dense: DenseParameters, of_tables: Mapping[Tensor, Any]) -> None:
        own = {each.parameter: _Entries(each.entries()) for each in dense.started()}
        super().__init__({**own, **of_tables})
        self._dense, self._of_tables = dense, of_tables

    def __missing__(self, parameter: Tensor) -> _Entries:
        self._member(parameter)
        return _Entries()

    def __setitem__(self, parameter: Tensor, entries: Mapping[str, Any]) -> None:
        if parameter not in self._of_tables:
            member = self._member(parameter)
            self._dense.load_one(member, entries or None)
            entries = _Entries(member.entries())
        super().__setitem__(parameter, entries)

    def __delitem__(self, parameter: Tensor) -> None:
        if parameter in self._of_tables:
            raise TypeError("a table's states cannot be dropped; make a new optimizer")
        super().__delitem__(parameter)
        self._dense.restart(self._member(parameter))

    def pop(self, parameter: Tensor, *default: Any) -> Any:
        if parameter not in self:
            return super().pop(parameter, *default)
        entries = self[parameter]
        del self[parameter]
        return entries

    def clear(self) -> None:
        for parameter in reversed([*self]):  # tables first, since they raise
            del self[parameter]

    def _member(self, parameter: Tensor) -> DenseState:
        for member in self._dense.members:
            if member.parameter is parameter:
                return member
        raise KeyError("the optimizer has no such dense parameter")
