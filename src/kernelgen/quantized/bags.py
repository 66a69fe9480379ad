"""The quantized embedding module."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.quantized import MAX_STORED_ROWS, UNIT_BYTES, prefix_bytes
from kernelgen.genscript.row_formats import Plain, RowFormat, parse_format
from kernelgen.quantized.encoding import decode
from kernelgen.quantized.engine import Engine
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.quantized.lookups import Options, OutputType
from kernelgen.quantized.module import QuantizedModule
from kernelgen.quantized.old_pickles import upgraded
from kernelgen.runtime.checks import choice, integer
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names
from kernelgen.tables.options import (
    AnyTable,
    FeatureTables,
    TableViews,
    checked_features,
    given_names,
    index_of,
    indices_by_name,
    named_tables,
)
from kernelgen.tables.table import HostTable, Table
from kernelgen.torch_compat.modules import Loading, has_load_hooks, notes_in
from kernelgen.torch_compat.storage import sliceable, with_own_storage
from kernelgen.torch_compat.tracing import is_tracing

Format = str | RowFormat
Formats = Format | Sequence[Format] | Mapping[Any, Format]

_Value = TypeVar("_Value")
_HOLDERS = ("weight.", "remapping.")
_POOLED_BY = "pooled_by."


class QuantizedEmbeddingBags(QuantizedModule):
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
        output_dtype: a float type, `torch.uint8` for FBGEMM's int8 output, or "stored" for each
            id's row as it is stored.
        feature_tables, bad_ids: as for `EmbeddingBags`.
    """

    engine: Engine
    _keeps_padding = False

    def __init__(
        self,
        tables: Sequence[Table],
        formats: Formats = "int8",
        pooling: str = "sum",
        device: torch.device | str | None = None,
        *,
        feature_tables: FeatureTables = None,
        output_dtype: OutputType = None,
        bad_ids: str = "raise",
        remappings: Mapping[Any, Tensor] | None = None,
        row_alignment: int | None = None,
        count_padding: bool = False,
    ) -> None:
        super().__init__()
        self.tables = tuple(map(dense_table, named_tables(tables, AnyTable)))
        self._indices = indices_by_name(self.tables)
        self.formats = formats_of(self.tables, formats)
        options = checked_options(
            self.tables, feature_tables, pooling, output_dtype, bad_ids, count_padding
        )
        rows, sizes, self._keeps_padding = [], [], row_alignment is not None
        for table, row_format in zip(self.tables, self.formats, strict=True):
            sizes.append(padded_bytes(table, row_format, row_alignment))
            rows.append(torch.empty(table.rows, sizes[-1], dtype=torch.uint8, device="meta"))
        device = torch.empty(0, device=device).device
        self._start(options, rows, sizes, self._by_index(remappings or {}), device)

    @property
    def options(self) -> Options:
        return self.engine.options

    @property
    def padded_weights(self) -> TableViews:
        """A writable view of each table's bytes, a row for each row."""
        self.engine.refresh()
        views = list(map(self.engine.storage.table, range(len(self.tables))))
        return TableViews(views, self._indices)

    @property
    def weights(self) -> TableViews:
        """The same views without the padding: each row's header, if any, then its codes."""
        return TableViews([rows.detach() for rows in self._buffers_now()[0]], self._indices)

    @property
    def remappings(self) -> dict[str, Tensor]:
        return {str(self.tables[at].name): each for at, each in self._buffers_now()[1].items()}

    @property
    def nbytes(self) -> int:
        """The memory that rows and remappings take."""
        return sum(each.nbytes for each in (*self.remappings.values(), *self.engine.storage.flats))

    @property
    def device(self) -> torch.device:
        if self.engine.may_have_changed and not is_tracing():
            self.engine.refresh()
        return self.engine.device

    def dequantize(self, table: int | str) -> Tensor:
        """The fp32 values of a table's stored rows."""
        index = self.table_index(table)
        return decode(self.weights[index], self.formats[index], self.tables[index].dim)

    def set_remappings(self, remappings: Mapping[Any, Tensor]) -> None:
        """Replace every table's remapping. A table that is left out has none."""
        self.check()
        with self.engine.lock:
            self.engine.place(self.weights, self._by_index(remappings), self.device)

    def set_output_dtype(self, output_dtype: OutputType) -> None:
        """Takes what the constructor does."""
        self.engine.set_options(self.options.with_output(output_dtype))

    def train(self, mode: bool = True) -> Self:
        """A loader that assigns buffers ends with `eval()`. A tracer could not take them in."""
        if not is_tracing():
            self.engine.refresh()
        return super().train(mode)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """`convert` is shown an empty tensor, to learn where the tables go."""
        self.engine.convert_output(convert)
        super().convert_tensors(convert)  # what a subclass or a user has added
        with self.engine.lock:
            device = convert(torch.empty(0, dtype=torch.uint8, device=self.device)).device
            rows, remappings = self._buffers_now()
            if device != self.device:
                self.check()
                return self.engine.place(self.padded_weights, remappings, device)
            for each in (*rows, *remappings.values(), *self.pooled_by.buffers()):
                if each.device == device:
                    convert(each)  # it may work in place, as share_memory() does
            self.engine.unbind()
            self.engine.refresh()

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """`self.weight` and `self.remapping` save the tables."""
        self.check()
        notes_in(saved, prefix)["pooling"] = self.options.pooling
        super().save_tensors(saved, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """torch would load the tables that are there before it complained of the others."""
        if strict and isinstance(state_dict, Mapping) and not has_load_hooks(self):
            own = self._keys("", state_dict)
            saved = [key for key in state_dict if key.startswith(_HOLDERS)]
            refuse_checkpoint(wrong_names([*own[0], *own[1]], saved), RuntimeError)
        return super().load_state_dict(state_dict, strict, assign)

    @uninterrupted
    def load_tensors(self, loading: Loading) -> None:
        self._check_pooling(loading)
        prefixes = tuple(loading.prefix + each for each in _HOLDERS)
        saved = {k: loading.saved.pop(k) for k in list(loading.saved) if k.startswith(prefixes)}
        row_keys, remapping_keys = self._keys(loading.prefix, saved)
        own = row_keys | remapping_keys
        loading.missing += [key for key in own if key not in saved]
        loading.unexpected += [key for key in saved if key not in own]
        rows = {at: saved[key] for key, at in row_keys.items() if key in saved}
        remappings = {at: saved[key] for key, at in remapping_keys.items() if key in saved}
        self.check()
        self.engine.load(rows, remappings, loading.assigns)
        loading.load_rest()

    def extra_repr(self) -> str:
        formats = ", ".join(dict.fromkeys(each.name for each in self.formats))
        return f"{len(self.tables)} tables of {formats}, pooling={self.options.pooling!r}"

    def _check_pooling(self, loading: Loading) -> None:
        """A sum has no key, since some loaders refuse an older checkpoint that lacks one."""
        prefix, own = loading.prefix + _POOLED_BY, self.options.pooling
        saved = loading.notes.get("pooling", own)
        for key in [key for key in loading.saved if key.startswith(prefix)]:
            del loading.saved[key]
            saved = key.removeprefix(prefix)
        if saved != own:
            problem = (
                f"it was saved with pooling={saved!r}, but the module has {own!r}. To pool these "
                f'rows in another way, load {{k: v for k, v in saved.items() if "{_POOLED_BY}" '
                "not in k}"
            )
            refuse_checkpoint([problem], RuntimeError)

    def _by_index(self, given: Mapping[Any, _Value]) -> dict[int, _Value]:
        return {self.table_index(table): each for table, each in given.items()}

    def _buffers_now(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        self.engine.refresh()
        return self.engine.buffers()

    def _keys(self, prefix: str, saved: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
        """The table of each key of rows, and of each remapping that is here or in `saved`."""
        tables, remapped = list(enumerate(self.engine.tables)), self._buffers_now()[1]
        rows = {prefix + table.key: at for at, table in tables}
        possible = {f"{prefix}remapping.{table.name}": at for at, table in tables}
        return rows, {key: at for key, at in possible.items() if at in remapped or key in saved}

    def _start(
        self,
        options: Options,
        rows: list[Tensor],
        sizes: list[int],
        remappings: dict[int, Tensor],
        device: torch.device,
    ) -> None:
        tables = [
            QuantizedTable(
                *(str(table.name), table.rows, table.dim, torch.uint8, table.padding_id),
                format=row_format,
                padded_bytes=size,
                on_host=isinstance(table, HostTable),
            )
            for table, row_format, size in zip(self.tables, self.formats, sizes, strict=True)
        ]
        self.engine = Engine(tables, options, self._keeps_padding)
        self.engine.place(rows, remappings, device)
        self.weight, self.remapping = self.engine.weight, self.engine.remapping
        self.ends, self.pooled_by = self.engine.ends, self.engine.pooled_by

    def __copy__(self) -> Self:
        """It shares the rows."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A table is a flat tensor, its first byte there, and the bytes of a padded row."""
        self.check()
        remappings, storage = self._buffers_now()[1], self.engine.storage
        places = map(storage.layout.locate, range(len(self.tables)))
        rows = [
            (storage.flats[g], place.first_weight, place.table.row_stride) for g, place in places
        ]
        remappings = {index: with_own_storage(each) for index, each in remappings.items()}
        # `torch.load` may map the tensors to another device, and this one goes with them.
        engine = rows, remappings, torch.empty(0, device=self.device)
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        sizes = [table.padded_bytes for table in self.engine.tables]
        return state | {"engine": engine, "options": self.options, "padded_bytes": sizes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(state) if "_lookup" in state else dict(state)
        places, remappings, on_device = state.pop("engine")
        options, sizes = state.pop("options"), state.pop("padded_bytes", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._indices = indices_by_name(self.tables)
        rows = [
            sliceable(flat)[first : first + table.rows * size].view(table.rows, size)
            for table, (flat, first, size) in zip(self.tables, places, strict=True)
        ]
        sizes = sizes or [each.shape[1] for each in rows]
        self._start(options, rows, sizes, remappings, on_device.device)


def dense_table(table: Any) -> Table:
    if not isinstance(table, Table):
        raise TypeError(f"table {table.name!r} has no fixed rows; quantize() serves it")
    if isinstance(table, HostTable) and table.cache_rows:
        raise ValueError(f"quantized table {table.name!r} has no cache, so takes no cache_rows")
    return table


def formats_of(tables: Sequence[AnyTable], formats: Formats) -> tuple[RowFormat, ...]:
    if isinstance(formats, Mapping):
        indices = indices_by_name(tables)
        given = {index_of(table, indices): each for table, each in formats.items()}
        own = (Plain.of(DType.parse(table.dtype)) for table in tables)
        formats = [given.get(index, plain) for index, plain in enumerate(own)]
    elif isinstance(formats, str) or not isinstance(formats, Sequence):
        formats = [formats] * len(tables)
    if len(formats) != len(tables):
        raise ValueError(f"got {len(formats)} formats for {len(tables)} tables")
    return tuple(map(parse_format, formats))


def checked_options(
    tables: Sequence[AnyTable],
    feature_tables: FeatureTables,
    pooling: str,
    output_dtype: OutputType,
    bad_ids: str,
    count_padding: bool = False,
) -> Options:
    pooling = choice("pooling", pooling, ("sum", "mean", "none"))
    return Options(
        checked_features(feature_tables, tables, pooling),
        pooling,
        torch.float32,
        choice("bad_ids", bad_ids, ("raise", "skip")) == "skip",
        count_padding,
        given_names(feature_tables),
    ).with_output(output_dtype)


def padded_bytes(table: AnyTable, row_format: RowFormat, row_alignment: int | None) -> int:
    """From one row to the next. A virtual table's are in records, with their ids."""
    size, alignment = row_format.row_bytes(table.dim), row_format.chunk_bytes
    if row_alignment is not None:
        alignment = integer("row_alignment", row_alignment, 1)
    if not isinstance(table, Table):
        size, alignment = size + prefix_bytes(row_format), math.lcm(alignment, UNIT_BYTES)
    elif table.rows > MAX_STORED_ROWS:
        raise ValueError(f"{table.name!r} has more than {MAX_STORED_ROWS:,} rows")
    return size + -size % alignment
