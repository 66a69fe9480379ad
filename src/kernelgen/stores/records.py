"""The form in which stores hold rows: history, weights and optimizer state, side by side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelgen.stores.tensors import put_rows

HISTORY, WEIGHTS = "history", "weights"
# The two words of a history. A row that has had no update does not exist, whatever its weights are.
UPDATED_AT, UPDATES = 0, 1
WORD = 8

Columns = dict[str, Tensor]


class Field(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def words(self) -> int:
        return -(-self.length * self.dtype.itemsize // WORD)

    def __str__(self) -> str:
        return f"{self.name} {_type_name(self.dtype)}[{self.length}]"


@dataclass(frozen=True)
class RecordLayout:
    """A batch of records is an int64 matrix. `states` is None until an optimizer has been seen."""

    weights: Field
    states: tuple[Field, ...] | None = None

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return (Field(HISTORY, torch.int64, (2,)), self.weights, *(self.states or ()))

    @cached_property
    def words(self) -> int:
        return sum(field.words for field in self.fields)

    @property
    def bytes(self) -> int:
        return self.words * WORD

    def blank(self, count: int, device: torch.device | str = "cpu") -> Tensor:
        return torch.zeros(count, self.words, dtype=torch.int64, device=device)

    def split(self, records: Tensor) -> Columns:
        """A view of each field."""
        parts = torch.split(records, [field.words for field in self.fields], dim=1)
        views = {}
        for field, part in zip(self.fields, parts, strict=True):
            typed = part.view(field.dtype)
            views[field.name] = typed[:, : field.length] if field.shape else typed[:, 0]
        return views

    def gather(self, columns: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        """The records of some rows of `columns`, on the host."""
        records = self.blank(len(rows), rows.device)
        for name, view in self.split(records).items():
            view.copy_(columns[name].index_select(0, rows))
        return records.cpu()

    def scatter(self, records: Tensor, columns: Mapping[str, Tensor], rows: Tensor) -> None:
        for name, view in self.split(records.to(rows.device)).items():
            put_rows(columns[name], rows, view)

    def to_json(self) -> dict[str, Any]:
        def spell(field: Field) -> list[Any]:
            return [field.name, _type_name(field.dtype), list(field.shape)]

        states = None if self.states is None else list(map(spell, self.states))
        return {"weights": spell(self.weights), "states": states}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RecordLayout":
        def parse(field: list[Any]) -> Field:
            return Field(field[0], getattr(torch, field[1]), tuple(field[2]))

        states = None if data["states"] is None else tuple(map(parse, data["states"]))
        return cls(parse(data["weights"]), states)


def microseconds(clock: Callable[[], float]) -> int:
    return round(clock() * 1e6)


def exists(records: Tensor) -> Tensor:
    return records[:, UPDATES] > 0


def state_column(name: str) -> str:
    return f"state.{name}"


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
