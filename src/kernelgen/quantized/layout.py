"""Rows of bytes in the layout that all tables share, and the memory that holds them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import NO_REMAPPING, SEGMENT, SPARE_BYTES
from kernelgen.genscript.row_formats import RowFormat, format_named
from kernelgen.runtime.memory import allocate, pin, zeros_in_own_pages
from kernelgen.tables.layout import Group, StoredTable
from kernelgen.torch_compat.storage import sliceable

TABLE_ALIGNMENT = 128  # in bytes


@dataclass(frozen=True, kw_only=True)
class QuantizedTable(StoredTable):
    segment, spare_elements = SEGMENT, SPARE_BYTES
    key_count = 0  # only an update sorts ids by key
    # Exported programs and served files hold these by name, so later releases must read them.
    stored: ClassVar[tuple[str, ...]] = (
        *("name", "rows", "dim", "padding_id", "padded_bytes", "on_host"),
        *("remapped_ids", "first_remapping"),
    )

    format: RowFormat
    padded_bytes: int  # of a row
    on_host: bool
    remapped_ids: int = 0
    first_remapping: int = NO_REMAPPING
    is_keyed: ClassVar[bool] = False

    @classmethod
    def from_described(cls, described: Mapping[str, Any]) -> Self:
        fields = {name: described[name] for name in cls.stored}
        return cls(**fields, dtype=torch.uint8, format=format_named(described["format"]))

    def described(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return {name: getattr(self, name) for name in self.stored} | {"format": self.format.name}

    @property
    def kind(self) -> Hashable:
        return self.format, self.on_host

    @property
    def row_stride(self) -> int:
        return self.padded_bytes

    @property
    def fields(self) -> dict[str, int]:
        return super().fields | {
            "rows": self.remapped_ids or self.rows,
            "stored_rows": self.rows,
            "row_bytes": self.padded_bytes,
            "first_remapping": self.first_remapping,
        }

    def has_strides_of(self, tensor: Tensor) -> bool:
        return tensor.stride() == (self.padded_bytes, 1)

    @property
    def key(self) -> str:
        """In a checkpoint. It names the format, since the bytes of one could pass for another's."""
        return f"weight.{self.name}.{self.format.name}"

    def check_rows(self, rows: object) -> None:
        shape = [self.rows, self.format.row_bytes(self.dim)]
        if not isinstance(rows, Tensor):
            raise RuntimeError(f"{self.key} must be a tensor, got {type(rows).__name__}")
        if (list(rows.shape), rows.dtype) != (shape, torch.uint8):
            raise RuntimeError(
                f"{self.key} must be {shape} bytes, got {list(rows.shape)} of {rows.dtype}"
            )

    def check_remapping(self, remapping: object) -> None:
        subject = f"the remapping of {self.name!r}"
        if not isinstance(remapping, Tensor) or remapping.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{subject} must be a tensor of int32 or int64")
        if remapping.ndim != 1 or not len(remapping):
            raise ValueError(f"{subject} must be 1-D and not empty, got {list(remapping.shape)}")
        if not remapping.is_meta:
            for row in map(int, remapping.aminmax()):
                if not -1 <= row < self.rows:
                    raise ValueError(f"{subject} must hold -1 to {self.rows - 1}, got {row}")


def flat_of(group: Group, rows: Sequence[Tensor], device: torch.device, on_host: bool) -> Tensor:
    """The flat tensor that the group's `rows` already lie in, or a new one with their bytes."""
    pinned = on_host and device.type not in ("cpu", "meta")
    if pinned and device.type != "cuda":
        raise NotImplementedError(f"a {device.type} cannot read a HostTable")
    flat = group.flat_behind(rows)
    if flat is not None and (flat.is_pinned() if pinned else flat.device == device):
        return flat  # not sliced, since its owner may still move the storage
    if pinned:
        flat = zeros_in_own_pages((group.weight_count,), group.dtype)
        pin(flat, device)
    else:  # zeros for the padding, and for any table that has no bytes yet
        flat = allocate((group.weight_count,), group.dtype, device).zero_()
    for index, place in group.places.items():
        if not rows[index].is_meta:
            place.elements(flat)[:, : rows[index].shape[1]] = rows[index]
    return sliceable(flat)


def joined(remappings: Mapping[int, Tensor], device: torch.device, may_share: bool) -> Tensor:
    """One after another, as the kernel takes them."""
    parts = list(remappings.values())
    columns = {at: StoredTable("", len(x), 1, torch.int32, None) for at, x in enumerate(parts)}
    flat = Group(columns, [0] * len(parts), 1).flat_behind(parts) if may_share else None
    if flat is not None and flat.device == device:
        return flat.data  # with its own version, so that a load does not seem to change the source
    parts = [torch.zeros_like(x, device=device) if x.is_meta else x for x in parts]
    return sliceable(torch.cat([each.to(device, torch.int32) for each in parts]))
