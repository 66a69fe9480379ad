"""Keeps a module's parameters as views of the flat tensors that kernels take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from kernelgen.genscript.operators.virtual import NO_SLOT
from kernelgen.tables.layout import CACHE_LINE, Layout, StoredTable
from kernelgen.tables.options import AnyTable
from kernelgen.tables.parameter import TableParameter
from kernelgen.tables.storage import Storage
from kernelgen.tables.table import TABLE_TYPES, HostTable, Table
from kernelgen.torch_compat.modules import parameters_of, pickle_alone
from kernelgen.torch_compat.subclasses import without_overrides


class TableStore:
    """`holder` has a parameter for each table, by name. Users may replace one, or its `.data`."""

    storage: Storage

    def __init__(
        self,
        holder: nn.Module,
        tables: Sequence[AnyTable],
        feature_tables: Sequence[int],
        table_alignment: int = CACHE_LINE,
    ) -> None:
        self.holder, self.tables = holder, tuple(tables)
        self.feature_tables, self._table_alignment = tuple(feature_tables), table_alignment
        # For each cached table, by its index: the first table of its slab, and the slots there.
        self.slabs: dict[int, tuple[int, int]] = {}
        # Comparing addresses takes 40 ns a table. An owner that hears of every replacement
        # clears this after `place`, and sets it when it has heard of one.
        self.may_have_changed = True
        self._addresses: list[int] = []

    @property
    def device(self) -> torch.device:
        return self.storage.layout.device

    @property
    def is_packed(self) -> bool:
        """Whether the tables lie back to back, with no gaps."""
        return self._table_alignment == 1

    def parameters(self) -> list[nn.Parameter]:
        return list(parameters_of(self.holder).values())

    # A store whose holder has one parameter for all the tables overrides these three.

    def table_views(self) -> list[Tensor]:
        """Each table's weights, as autograd and tracers see them."""
        return list(self.parameters())

    def tables_in(self, parameters: tuple[int, ...]) -> tuple[int, ...]:
        """The tables of the parameters at these positions."""
        return parameters

    def as_parameters(self, gradients: Iterator[Tensor]) -> list[Tensor]:
        """From the gradients of `tables_in` some parameters, to those of the parameters."""
        return list(gradients)

    def has_changed(self) -> bool:
        """Whether a parameter no longer lies where `place` put it."""
        return not self.are_placed(parameters_of(self.holder).values())

    def are_placed(self, parameters: Iterable[Tensor]) -> bool:
        return list(map(Tensor.data_ptr, parameters)) == self._addresses

    def where_parameters_are(self) -> tuple[tuple[AnyTable, ...], torch.device]:
        """The types and the device that the parameters have, as far as tables can take them."""
        own, names = parameters_of(self.holder), [str(table.name) for table in self.tables]
        if list(own) != names:  # one that was deleted and set again has gone to the end
            own.update({name: own.pop(name) for name in names if name in own})
        pairs = list(zip(self.tables, self.parameters(), strict=True))
        tables = tuple(
            replace(table, dtype=parameter.dtype)
            if isinstance(table, Table) and table.dtype != parameter.dtype in TABLE_TYPES
            else table
            for table, parameter in pairs
        )
        placed = {each.device for table, each in pairs if not isinstance(table, HostTable)}
        placed.discard(torch.device("meta"))
        if self.device.type == "meta" and all(isinstance(each, HostTable) for each in tables):
            placed = {torch.device("cpu")}
        return tables, self.device if self.device in placed or not placed else min(placed, key=str)

    @torch.inference_mode(False)
    def place(
        self, tables: Sequence[AnyTable], device: torch.device, cached: Mapping[int, Tensor]
    ) -> None:
        """Point the parameters, keeping their values, into flat tensors on `device`.

        A cached table's parameter is pointed at its tensor in `cached`. Tensors that have been
        replaced are not written to, since they may be swapped back.
        """
        with without_overrides():
            parameters = self.parameters()
            if len(set(map(id, parameters))) < len(parameters):
                raise ValueError("two tables share a parameter: keep one, and use feature_tables")
            earlier = getattr(self, "storage", None)
            storage = Storage.reusing(self._layout(tables, device), parameters, earlier)
            views = [cached[at] if at in cached else storage.table(at) for at in range(len(tables))]
            for table, parameter, view in zip(tables, parameters, views, strict=False):
                if parameter.shape != view.shape:
                    shapes = f"{list(view.shape)}, got {list(parameter.shape)}"
                    raise ValueError(f"table {table.name!r} is {shapes}")
            for table, view in zip(tables, views, strict=True):
                self._point(str(table.name), view.data)
            self.tables, self.storage = tuple(tables), storage
            self._addresses = list(map(Tensor.data_ptr, self.parameters()))

    def resize_slabs(self, slabs: Mapping[int, tuple[int, int]]) -> None:
        """The ordinary tables stay where they are. A slab that changes size is not initialised."""
        self.slabs, earlier = dict(slabs), self.storage
        tables = list(map(earlier.table, range(len(self.tables))))
        self.storage = Storage.reusing(self._layout(self.tables, self.device), tables, earlier)

    def _layout(self, tables: Sequence[AnyTable], device: torch.device) -> Layout:
        stored = tuple(self._stored(index, table) for index, table in enumerate(tables))
        known = self.storage.layout if hasattr(self, "storage") else None
        if known is not None and (known.tables, known.device) == (stored, device):
            return known
        return Layout(stored, self.feature_tables, device, self._table_alignment)

    def _stored(self, index: int, table: AnyTable) -> StoredTable:
        if index not in self.slabs:
            assert isinstance(table, Table)
            return StoredTable.of(table)
        first, slots = self.slabs[index]
        return StoredTable(str(table.name), slots, table.dim, table.dtype, NO_SLOT, first)

    def _point(self, name: str, view: Tensor) -> None:
        parameters = parameters_of(self.holder)
        parameter = parameters.get(name)
        if parameter is None or parameter.is_meta != view.is_meta:
            parameter = nn.Parameter(view, parameter is None or parameter.requires_grad)
            parameters[name] = parameter
        else:
            if parameter.data_ptr() != view.data_ptr():
                view.copy_(parameter.detach())
                if isinstance(parameter, TableParameter) and (keeper := parameter.keeper()):
                    keeper.notice_change(parameter.table_index, parameter)  # of any module
            parameter.data = view
        if isinstance(parameter, nn.Parameter):  # torch.func swaps in plain tensors
            pickle_alone(parameter)
