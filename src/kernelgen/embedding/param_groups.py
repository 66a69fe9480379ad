"""An optimizer's numbers: torch's `param_groups` on the host, and their mirror on the device."""

import math
import struct
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from kernelgen.genscript.rules.expressions import Kind
from kernelgen.genscript.rules.model import Optimizer, Setting


class ParamGroup(dict[str, Any]):
    """Writes each change through at once, so that a replayed CUDA graph sees a new rate too."""

    def __init__(self, values: Mapping[str, Any], rule: Optimizer, rows: Sequence[int]) -> None:
        """`rows` are the indices of its tables."""
        super().__init__()
        self._rule = rule
        self._columns = {each.name: rule.settings.index(each) for each in rule.hyper_parameters}
        self._rows = torch.tensor(rows, dtype=torch.int64, device="cpu")
        self._matrix: Tensor | None = None
        self.tensor_names: set[str] = set()
        self.update(dict.fromkeys(self._columns) | dict(values))

    def bind(self, matrix: Tensor, parameters: Sequence[Tensor]) -> None:
        """Both have an entry for each table. `matrix` has a column for each setting."""
        self["params"] = [parameters[index] for index in self._rows.tolist()]
        if matrix is not self._matrix:
            self._matrix, self._device_rows = matrix, self._rows.to(matrix.device)
            self.update(self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._columns:
            column = self._columns[name]
            _check(self._rule.settings[column], value)
            if isinstance(value, Tensor):
                self.tensor_names.add(name)
            else:
                self.tensor_names.discard(name)
                if self._matrix is not None and value is not None:
                    (bits,) = struct.unpack("q", struct.pack("d", value))
                    self._bits_of(name).index_fill_(0, self._device_rows, bits)
        elif any(switch.name == name for switch in self._rule.switches):
            raise ValueError(f"{name} chooses the kernel, so it is set once, for all the tables")
        super().__setitem__(name, value)

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def copy_tensors(self) -> None:
        """A setting given as a tensor can change in place, so each step copies it."""
        assert self._matrix is not None
        for name in self.tensor_names:
            value = self._matrix.new_empty(len(self._rows)).copy_(self[name].detach().reshape(()))
            self._bits_of(name).index_copy_(0, self._device_rows, value.view(torch.int64))

    def _bits_of(self, name: str) -> Tensor:
        """A column as integers. Ascend can copy and fill float64, but not index or convert it."""
        assert self._matrix is not None
        return self._matrix.view(torch.int64)[:, self._columns[name]]

    def keep_tensors_of(self, old: "ParamGroup") -> None:
        """Put these values into the tensors that `old` has, which a user or a graph may hold."""
        for name in old.tensor_names:
            if self[name] is not None and old["tables"] == self["tables"]:
                old[name].detach().fill_(float(self[name]))
                self[name] = old[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _check(setting: Setting, value: object) -> None:
    name = setting.name
    if setting.is_optional and (value is not None) != setting.is_on:
        raise ValueError(
            f"whether {name} is None chooses the kernel, so it cannot be {value!r} here. To vary "
            f"it by table or over time, construct the optimizer with a number for {name}"
        )
    if not setting.is_on or (isinstance(value, Tensor) and value.numel() == 1):
        return
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"{name} must be a number, got {value!r}")
    if setting.kind is Kind.INT and not float(value).is_integer():
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if float(value) < setting.least:
        demand = f"be at least {setting.least:g}" if setting.least else "not be negative"
        raise ValueError(f"{name} must {demand}, got {value!r}")
    if setting.below is not None and float(value) >= setting.below:
        raise ValueError(f"{name} must be below {setting.below:g}, got {value!r}")
