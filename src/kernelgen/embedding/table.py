"""The description of one embedding table."""

import operator
from dataclasses import dataclass

import torch

from kernelgen.genscript.operators.embedding import MAX_KEYS, MAX_WIDTH

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Table:
    """`rows` by `dim` weights. An id equal to `padding_id`, which may be negative, is left out."""

    rows: int
    dim: int
    name: str | None = None
    dtype: torch.dtype = torch.float32
    padding_id: int | None = None

    def __post_init__(self) -> None:
        for field, limit in (("rows", MAX_KEYS), ("dim", MAX_WIDTH)):
            value = whole_number(f"a table's {field}", getattr(self, field))
            if not 1 <= value <= limit:
                raise ValueError(f"a table's {field} must be from 1 to {limit:,}, got {value:,}")
            object.__setattr__(self, field, value)
        if self.padding_id is not None:
            object.__setattr__(self, "padding_id", whole_number("padding_id", self.padding_id))
        check_float_type("a table's dtype", self.dtype)
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ValueError(f"a table's name must be a non-empty string, got {self.name!r}")
        if self.name and "." in self.name:
            raise ValueError(f"a table's name is a checkpoint key, so it has no dot: {self.name!r}")


@dataclass(frozen=True)
class SlabTable(Table):
    """What the kernels see of a virtual or host table: a row for each slot of its cache."""

    id_limit: int = 0  # the rows of the table that it stands for, to name in an error


def whole_number(subject: str, value: object) -> int:
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{subject} must be an integer, got {value!r}") from None


def check_float_type(subject: str, dtype: object) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{subject} must be one of {FLOAT_TYPES}, got {dtype!r}")
