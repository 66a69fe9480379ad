"""An optimizer's numbers: torch's `param_groups` on the host, and their mirror on the device."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.expressions import Kind
from kernelgen.genscript.optimizer import Setting


class ParamGroup(dict[str, Any]):
    """Writes each change through at once, so that a replayed CUDA graph sees a new rate too."""

    def __init__(
        self,
        values: Mapping[str, Any],
        settings: Sequence[Setting],
        matrix: Tensor,
        rows: list[int],
    ) -> None:
        super().__init__()
        self._columns = {each.name: (column, each) for column, each in enumerate(settings)}
        self._matrix = matrix
        self._rows = torch.tensor(rows, dtype=torch.int64, device=matrix.device)
        self._tensors: set[str] = set()
        self.update(values)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._columns:
            column, setting = self._columns[name]
            if isinstance(value, Tensor):
                self._tensors.add(name)
            else:
                check_setting(setting, value)
                self._tensors.discard(name)
                self._matrix[:, column].index_fill_(0, self._rows, float(value))
        super().__setitem__(name, value)

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value

    def copy_tensors(self) -> None:
        """A setting given as a tensor can change in place, so each step copies it."""
        for name in self._tensors:
            value = self[name].detach().to(self._matrix).reshape(1).expand(len(self._rows))
            self._matrix[:, self._columns[name][0]].index_copy_(0, self._rows, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def check_setting(setting: Setting, value: object) -> None:
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"{setting.name} must be a number, got {value!r}")
    if setting.kind is Kind.INT and not float(value).is_integer():
        raise ValueError(f"{setting.name} must be an integer, got {value!r}")
    if setting.name in ("lr", "eps") and value < 0:
        raise ValueError(f"{setting.name} must not be negative, got {value!r}")
