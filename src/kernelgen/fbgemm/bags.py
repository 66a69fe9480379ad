"""Modules whose tables lie back to back, because FBGEMM's users see them as one flat tensor."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelgen.embedding import torch_ops
from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.engine import Engine
from kernelgen.fbgemm.base import PRUNED_ID
from kernelgen.runtime.memory import allocate
from kernelgen.tables.forward import check_tensors
from kernelgen.tables.layout import EmptyTable, Layout, StoredTable
from kernelgen.tables.options import AnyTable, checked_features
from kernelgen.tables.storage import Storage
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import Table
from kernelgen.tables.variable_batch import BatchSizes
from kernelgen.torch_compat.modules import holder_of, parameters_of
from kernelgen.torch_compat.tracing import is_tracing


class PackedBags(EmbeddingBags):
    """Has a parameter for each table, for a fused optimizer. They start at 0, as FBGEMM's do."""

    table_alignment = 1

    def reset_parameters(self) -> None:
        for table, weights in zip(self.tables, self.weights, strict=True):
            if isinstance(table, Table):  # a virtual one keeps its own first weights
                weights.zero_()


def _stored(table: Table, is_empty: bool) -> StoredTable:
    if is_empty:
        return EmptyTable(str(table.name), 0, table.dim, table.dtype, table.padding_id)
    return StoredTable.of(table)


class FlatStore(TableStore):
    """Its holder has all the tables in one parameter, `weights`, which kernels read in place."""

    empty: Collection[int]  # the tables that have no rows, whatever their descriptions say

    def _stored(self, index: int, table: AnyTable) -> StoredTable:
        assert isinstance(table, Table)
        return _stored(table, index in self.empty)

    def parameters(self) -> list[nn.Parameter]:
        return [parameters_of(self.holder)["weights"]]

    def table_views(self) -> list[Tensor]:
        places = self.storage.layout.groups[0].places.values()
        return [place.elements(self.parameters()[0].view(-1)) for place in places]

    def tables_in(self, parameters: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(range(len(self.tables)))

    def as_parameters(self, gradients: Iterator[Tensor]) -> list[Tensor]:
        """Dense gradients are laid out as the tables are, so they need no copy."""
        if (first := next(gradients)).is_sparse:
            # Where no table has rows, the parameter still has one.
            return [torch.cat([first, *gradients]).sparse_resize_(self.parameters()[0].shape, 1, 1)]
        return [first.as_strided(self.storage.flats[0].shape, (1,))]

    def has_changed(self) -> bool:
        return not self.are_placed(self.parameters())

    def where_parameters_are(self) -> tuple[tuple[AnyTable, ...], torch.device]:
        (weights,) = self.parameters()
        return tuple(replace(table, dtype=weights.dtype) for table in self.tables), weights.device

    @torch.inference_mode(False)
    def place(
        self, tables: Sequence[AnyTable], device: torch.device, cached: Mapping[int, Tensor]
    ) -> None:
        layout, (weights,) = self._layout(tables, device), self.parameters()
        self.storage = Storage(layout, [weights.detach().view(layout.groups[0].weight_count)])
        self.tables, self._addresses = tuple(tables), [weights.data_ptr()]


class FlatBags(nn.Module):
    """Like `EmbeddingBags`, with every table in `weights`, which starts at 0.

    That is flat and gets a dense gradient, or if `sparse` has a row for each row. The tables
    whose indices are in `empty` have no rows.
    """

    _empty: Collection[int] = ()

    def __init__(
        self,
        tables: Sequence[Table],
        pooling: str,
        device: torch.device,
        *,
        feature_tables: Sequence[int],
        output_dtype: torch.dtype,
        bad_ids: str = "raise",
        sparse: bool = False,
        empty: Collection[int] = (),
    ) -> None:
        nn.Module.__init__(self)  # by name, since a subclass may also derive from FBGEMM's class
        if not tables or ((pooling == "none" or sparse) and len({t.dim for t in tables}) > 1):
            raise ValueError(
                "embedding_specs needs tables, of one dim for PoolingMode.NONE or OptimType.NONE"
            )
        self.tables = tuple(replace(table, padding_id=PRUNED_ID) for table in tables)
        self.feature_table_map = list(checked_features(feature_tables, tables, pooling))
        self._pooling, self._bad_ids = pooling, bad_ids
        self._output_dtype, self._sparse, self._empty = output_dtype, sparse, empty
        # A layout checks the limits, before anything large is allocated.
        stored = [_stored(table, index in empty) for index, table in enumerate(tables)]
        layout = Layout(stored, self.feature_table_map, device, 1)
        with torch.inference_mode(False):
            flat = allocate((layout.groups[0].weight_count,), tables[0].dtype, device).zero_()
            self.weights = nn.Parameter(flat.view(-1, tables[0].dim) if sparse else flat)
        self._start_engine(parameters_of(self))

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: BatchSizes | None = None,
    ) -> Tensor:
        check_tensors(indices, offsets, per_sample_weights)
        if "weights" not in (parameters := parameters_of(self)):
            # A parametrization or a wrapper such as FSDP has put a tensor of its own in its place.
            self.check()
            self._start_engine({"weights": self.weights})
        elif parameters_of(self.engine.store.holder) is not parameters:
            self._start_engine(parameters)
        return (torch_ops.forward if is_tracing() else Engine.forward)(
            self.engine,
            indices,
            offsets,
            per_sample_weights,
            batch_sizes,
            self._output_dtype,
            self.training,
            self._sparse,
        )

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def sparse(self) -> bool:
        return self._sparse

    @property
    def skipped_ids(self) -> int:
        return self.engine.forward_pass.faults.skipped

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        self.engine.forward_pass.faults.check()

    def split_embedding_weights(self) -> list[Tensor]:
        """A writable [rows, dim] view of each table."""
        places = self.engine.store.storage.layout.groups[0].places.values()
        return [place.elements(self.weights.detach().view(-1)) for place in places]

    def _start_engine(self, parameters: dict[str, Any]) -> None:
        """The holder is not this module, since in a cycle the tables would outlive their user."""
        store = FlatStore(holder_of(parameters), self.tables, self.feature_table_map, 1)
        store.empty = self._empty
        store.tables, device = store.where_parameters_are()
        self.engine = Engine(store, self._pooling, self._bad_ids, device)
        self.engine.allows_stale_rows = True

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["engine"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_settings" in state:  # it was pickled by 0.2.0
            self._pooling, skips = state["_settings"]
            del self._settings, self._gradients
            self._bad_ids, self._sparse = "skip" if skips else "raise", self.weights.ndim == 2
            self.tables = tuple(replace(table, padding_id=PRUNED_ID) for table in self.tables)
        self._start_engine(parameters_of(self))
