"""The descriptions of tables that have a fixed number of rows."""

from dataclasses import dataclass, field

import torch

from kernelgen.genscript.operators.embedding import MAX_KEYS, MAX_WIDTH
from kernelgen.runtime.checks import FLOAT_TYPES, integer

FP8 = torch.float8_e4m3fn
TABLE_TYPES = (*FLOAT_TYPES, FP8)
FIRST_ID, LAST_ID = -(2**63), 2**63 - 1
MAX_SLOTS = 2**31 - 1  # of a cache, whose hash has 32 bits and two cells for each slot


@dataclass(frozen=True)
class Table:
    """`rows` by `dim` weights. An id equal to `padding_id`, which may be negative, is left out."""

    rows: int
    dim: int
    name: str | None = None
    dtype: torch.dtype = torch.float32
    padding_id: int | None = None

    def __post_init__(self) -> None:
        for name, limit in (("rows", MAX_KEYS), ("dim", MAX_WIDTH)):
            object.__setattr__(self, name, integer(f"a table's {name}", vars(self)[name], 1, limit))
        check_optional_integer(self, "padding_id", FIRST_ID, LAST_ID)
        if self.dtype not in TABLE_TYPES:
            raise TypeError(f"a table's dtype must be one of {TABLE_TYPES}, got {self.dtype!r}")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ValueError(f"a table's name must be a non-empty string, got {self.name!r}")
        if self.name and "." in self.name:
            raise ValueError(f"a table's name is a checkpoint key, so it has no dot: {self.name!r}")


@dataclass(frozen=True)
class HostTable(Table):
    """A dense table in host memory, of which at most `cache_rows` rows stay on the device.

    By default that is a fifth of them.
    """

    cache_rows: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_optional_integer(self, "cache_rows", 0, MAX_SLOTS)


def check_optional_integer(table: object, option: str, least: int, most: int) -> None:
    """Also replaces it with a plain int, since it may be NumPy's."""
    if (value := getattr(table, option)) is not None:
        object.__setattr__(table, option, integer(option, value, least, most))
