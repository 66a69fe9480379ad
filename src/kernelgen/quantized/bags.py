"""The quantized embedding module."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.quantized import MAX_STORED_ROWS
from kernelgen.genscript.row_formats import Plain, RowFormat, parse_format
from kernelgen.quantized.encoding import decode
from kernelgen.quantized.lookup import Lookups, Options, Storage, lay_out
from kernelgen.runtime.checks import choice, float_type, integer
from kernelgen.tables.forward import check_tensors
from kernelgen.tables.options import (
    AnyTable,
    checked_features,
    index_of,
    indices_by_name,
    named_tables,
)
from kernelgen.tables.table import HostTable, Table

Format = str | RowFormat
Formats = Format | Sequence[Format] | Mapping[Any, Format]


class QuantizedEmbeddingBags(nn.Module):
    """Many tables of quantized rows, looked up together. Rows start at zero, and are not trained.

    Args:
        tables: as for `EmbeddingBags`. A pruned table's `rows` are those that are left. A
            `HostTable` stays in host memory, where a GPU reads it with no cache.
        formats: one for all tables, a list of one each, or a mapping from a table's name or index.
            A table that the mapping leaves out keeps its `dtype`.
        pooling: "sum" or "mean" over each bag, or "none" for a row per id.
        remappings: for a table's name or index, the stored row of each id, or -1 if it is pruned.
        row_alignment: pad rows to a multiple of this many bytes. By default, as few as are fast.
        count_padding: whether padding ids count in a mean, as pruned ids do.
        feature_tables, output_dtype, bad_ids: as for `EmbeddingBags`.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        formats: Formats = "int8",
        pooling: str = "sum",
        device: torch.device | str | None = None,
        *,
        feature_tables: Sequence[int | str] | None = None,
        output_dtype: torch.dtype = torch.float32,
        bad_ids: str = "raise",
        remappings: Mapping[Any, Tensor] | None = None,
        row_alignment: int | None = None,
        count_padding: bool = False,
    ) -> None:
        super().__init__()
        self.tables = tuple(map(dense_table, named_tables(tables, AnyTable)))
        self._names = [str(table.name) for table in self.tables]
        self.formats = self._formats_from(formats)
        float_type("output_dtype", output_dtype)
        pooling = choice("pooling", pooling, ("sum", "mean", "none"))
        self.options = Options(
            checked_features(feature_tables, self.tables, pooling),
            pooling,
            output_dtype,
            choice("bad_ids", bad_ids, ("raise", "skip")) == "skip",
            count_padding,
        )
        for table in self.tables:
            if table.rows > MAX_STORED_ROWS:
                raise ValueError(f"{table.name!r} has more than {MAX_STORED_ROWS:,} rows")
        if row_alignment is not None and integer("row_alignment", row_alignment) < 1:
            raise ValueError(f"row_alignment must be at least 1, got {row_alignment}")
        self._places = lay_out(self.tables, self.formats, row_alignment)
        storage = Storage.of_zeros(self._places, torch.empty(0, device=device).device)
        self._lookup = Lookups(self._places, storage, self._checked(remappings or {}), self.options)

    @property
    def padded_weights(self) -> list[Tensor]:
        """A writable view of each table's bytes, a row for each row."""
        return [place.rows(self._lookup.storage) for place in self._places]

    @property
    def weights(self) -> list[Tensor]:
        """The same views without the padding: each row's header, if any, then its codes."""
        views = zip(self.padded_weights, self.formats, self.tables, strict=True)
        return [rows[:, : each.row_bytes(table.dim)] for rows, each, table in views]

    @property
    def remappings(self) -> dict[str, Tensor]:
        pairs = zip(self._names, self._lookup.remappings, strict=True)
        return {name: remapping for name, remapping in pairs if remapping is not None}

    @property
    def nbytes(self) -> int:
        """The memory that rows and remappings take."""
        return sum(each.nbytes for each in (*self._lookup.storage, *self.remappings.values()))

    @property
    def device(self) -> torch.device:
        return self._lookup.device

    @property
    def skipped_ids(self) -> int:
        """How many ids `bad_ids="skip"` has left out. Waits for the device."""
        return self._lookup.monitor.skipped

    def table_index(self, table: int | str) -> int:
        return index_of(table, self._indices)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return indices_by_name(self.tables)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Takes and returns what `EmbeddingBags` does, without a gradient."""
        check_tensors(indices, offsets, per_sample_weights)
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.detach().float().contiguous()
        return self._lookup.run(indices.contiguous(), offsets.contiguous(), per_sample_weights)

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        self._lookup.check()

    def dequantize(self, table: int | str) -> Tensor:
        """The fp32 values of a table's stored rows."""
        index = self.table_index(table)
        return decode(self.weights[index], self.formats[index], self.tables[index].dim)

    def set_remappings(self, remappings: Mapping[Any, Tensor]) -> None:
        """Replace every table's remapping. A table that is left out has none."""
        self._rebuild(self._lookup.storage, self._checked(remappings))

    def extra_repr(self) -> str:
        formats = ", ".join(dict.fromkeys(each.name for each in self.formats))
        return f"{len(self.tables)} tables of {formats}, pooling={self.options.pooling!r}"

    def _formats_from(self, formats: Formats) -> tuple[RowFormat, ...]:
        if isinstance(formats, Mapping):
            given = {self.table_index(table): each for table, each in formats.items()}
            own = (Plain.of(DType.parse(table.dtype)) for table in self.tables)
            formats = [given.get(index, plain) for index, plain in enumerate(own)]
        elif isinstance(formats, str) or not isinstance(formats, Sequence):
            formats = [formats] * len(self.tables)
        if len(formats) != len(self.tables):
            raise ValueError(f"got {len(formats)} formats for {len(self.tables)} tables")
        return tuple(map(parse_format, formats))

    def _checked(self, remappings: Mapping[Any, Tensor]) -> list[Tensor | None]:
        checked: list[Tensor | None] = [None] * len(self.tables)
        for key, rows in remappings.items():
            table = self.tables[index := self.table_index(key)]
            subject = f"the remapping of {table.name!r}"
            if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{subject} must be a tensor of int32 or int64")
            if rows.ndim != 1 or not len(rows):
                raise ValueError(f"{subject} must be 1-D and not empty, got {list(rows.shape)}")
            for row in () if rows.is_meta else map(int, rows.aminmax()):
                if not -1 <= row < table.rows:
                    raise ValueError(f"{subject} must hold -1 to {table.rows - 1}, got {row}")
            checked[index] = rows
        return checked

    def _rebuild(self, storage: Storage, remappings: Sequence[Tensor | None]) -> None:
        self.check()
        self._lookup = Lookups(self._places, storage, remappings, self.options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to()` and its kin. A change of dtype leaves bytes as they are."""
        (old, host), remappings = self._lookup.storage, self._lookup.remappings
        if (new := fn(old)) is not old:
            if new.is_meta != old.is_meta:
                host = torch.empty_like(host, device="meta" if new.is_meta else "cpu")
            moved = [None if each is None else fn(each) for each in remappings]
            self._rebuild(Storage(new, host), moved)
        return self

    def _rows_by_key(self, prefix: str) -> dict[str, Tensor]:
        """A key names the format, since the bytes of one could pass for those of another."""
        tables = zip(self._names, self.formats, self.weights, strict=True)
        return {f"{prefix}weight.{name}.{each.name}": rows for name, each, rows in tables}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.check()
        destination.update(self._rows_by_key(prefix))
        destination.update({f"{prefix}remapping.{k}": v for k, v in self.remappings.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = self._rows_by_key(prefix)
        names = {f"{prefix}remapping.{name}": name for name in self._names}
        expected = [*own, *(key for key, name in names.items() if name in self.remappings)]
        missing += [key for key in expected if key not in state_dict]
        unexpected += [k for k in state_dict if k.startswith(prefix) and k not in own | names]
        found = {key: state_dict[key] for key in own if key in state_dict}
        for key, saved in found.items():
            if (saved.shape, saved.dtype) != (own[key].shape, torch.uint8):
                raise RuntimeError(
                    f"{key} must be {list(own[key].shape)} bytes, got {list(saved.shape)} "
                    f"of {saved.dtype}"
                )
        loaded = {name: state_dict[key] for key, name in names.items() if key in state_dict}
        remappings = self._checked(self.remappings | loaded)
        if self.device.type == "meta" and found and metadata.get("assign_to_params_buffers"):
            device = next(iter(found.values())).device
            self._rebuild(Storage.of_zeros(self._places, device), remappings)
        elif loaded:
            self._rebuild(self._lookup.storage, remappings)
        for key, rows in self._rows_by_key(prefix).items():
            rows.copy_(found.get(key, rows))

    def __getstate__(self) -> dict[str, Any]:
        self.check()
        return vars(self) | {"_lookup": (self._lookup.storage, self._lookup.remappings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage, remappings = state["_lookup"]
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._lookup = Lookups(self._places, storage, remappings, self.options)


def dense_table(table: Any) -> Table:
    if not isinstance(table, Table):
        raise TypeError(f"table {table.name!r} has no fixed rows, so it cannot be quantized")
    if isinstance(table, HostTable) and table.cache_rows:
        raise ValueError(f"quantized table {table.name!r} has no cache, so takes no cache_rows")
    return table
