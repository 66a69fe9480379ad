"""The working parts of an embedding module, and its eager forward pass."""

import itertools
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import ClassVar

import torch
from torch import Tensor

from kernelgen.embedding.autograd import record_gradient, sample_weight_gradient, table_gradient
from kernelgen.embedding.batch import Batch
from kernelgen.embedding.gradients import GradientKernels
from kernelgen.embedding.updater import Updater
from kernelgen.tables.forward import ForwardPass
from kernelgen.tables.options import AnyTable
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import FP8, HostTable
from kernelgen.tables.variable_batch import BatchSizes
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torch_compat.autograd import version_of
from kernelgen.torch_compat.data_parallel import is_sharded
from kernelgen.torch_compat.modules import parameters_of
from kernelgen.torch_compat.tracing import dynamic_int
from kernelgen.virtual.row_cache import RowCache

PLACEMENTS = 2**32
_handles = itertools.count(2)  # the compiler takes 0 and 1 for constants


class Engine:
    """Holds no reference to its module, so that the tables are freed as soon as that is dropped."""

    by_handle: ClassVar["weakref.WeakValueDictionary[int, Engine]"] = weakref.WeakValueDictionary()

    def __init__(self, store: TableStore, pooling: str, bad_ids: str, device: torch.device) -> None:
        self.store, self.lock = store, RLock()
        self.forward_pass = ForwardPass(store.tables, pooling, bad_ids)
        self.updater: Updater | None = None
        self._placed: list[Tensor] = []  # the parameters that the kernels read
        self._placements = 0
        # If other ranks have the same tables: who is told before a fused lookup trains, weakly.
        self.replicas: Callable[[], Callable[[Engine], None] | None] | None = None
        is_cached = any(isinstance(table, VirtualTable | HostTable) for table in store.tables)
        self.cache = RowCache(store, self.forward_pass, self.lock) if is_cached else None
        self.kernels = GradientKernels(store, self.forward_pass, self.cache)
        # FBGEMM gives sample weights a gradient from rows that a later update has changed.
        self.allows_stale_rows = False
        # A compiled graph takes this as an input, so that modules of one shape share the graph.
        self.handle = dynamic_int(next(_handles))
        Engine.by_handle[int(self.handle)] = self
        # A compiled call checks a tuple in one comparison, and a list item by item.
        self.widths = tuple(store.tables[index].dim for index in store.feature_tables)
        # What an exported program cannot read off the tables' tensors.
        self.description = json.dumps(
            {
                "tables": [{"name": t.name, "padding_id": t.padding_id} for t in store.tables],
                "feature_tables": store.feature_tables,
                "pooling": pooling,
                "bad_ids": bad_ids,
            }
        )
        self.place(store.tables, device)

    def place(self, tables: Sequence[AnyTable], device: torch.device) -> None:
        """Move the tables and their states, and take in any parameter that has been replaced."""
        with self.lock:
            cached = {} if self.cache is None else self.cache.prepare_move(tables, device)
            self.store.place(tables, device, cached)
            self._placed, self._placements = list(self.store.parameters()), self._placements + 1
            # A handle that changes whenever the tables move.
            self.placement = dynamic_int(int(self.handle) * PLACEMENTS + self._placements)
            self.forward_pass.faults.reserve(device)
            if self.updater is not None:
                self.updater.follow()
            if self.cache is not None:
                self.cache.follow()

    def refresh(self) -> None:
        """Follow the parameters, if the user or a library has replaced any."""
        if self.store.may_have_changed:
            with self.lock:
                if self.updater is not None:
                    self.refuse_sharding()
                if self.store.has_changed():
                    self.place(*self.store.where_parameters_are())
                elif self.updater is not None:
                    self.updater.follow()

    def refuse_sharding(self) -> None:
        if is_sharded(self.store.holder):
            raise RuntimeError(
                "FSDP cannot shard the tables of a fused optimizer. Keep them whole and in step "
                "with fully_shard(model, ignored_params=kernelgen.replicate_tables(model)), or "
                "shard them with kernelgen.torchrec"
            )

    def attach(self, updater: Updater) -> None:
        with self.lock:
            if self.cache is not None:
                self.cache.attach(updater.state)
            if self.updater is not None:
                self.updater.recorder.clear()
                self.updater.recorder.on_gradient = None
            self.updater, updater.refresh = updater, weakref.WeakMethod(self.refresh)
            updater.follow()

    def has_trained_table(self) -> bool:
        if self.updater is not None:
            return self.updater.recorder.has_trained_table
        return any(each.requires_grad for each in parameters_of(self.store.holder).values())

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        batch_sizes: BatchSizes | None,
        output_dtype: torch.dtype,
        training: bool,
        sparse: bool,
    ) -> Tensor:
        with self.lock:
            if self.store.may_have_changed:
                self.refresh()
            trains = weighs = torch.is_grad_enabled()
            trains = trains and self.has_trained_table()
            weighs = weighs and sample_weights is not None and sample_weights.requires_grad
            output, saved = self.look_up(
                indices,
                offsets,
                sample_weights,
                batch_sizes,
                output_dtype,
                training,
                trains,
                weighs,
            )
        if saved is None:
            return output
        if trains and self.updater is None:
            compute = partial(self.table_gradients, sparse=sparse)
            output = table_gradient(output, saved, compute, *self.store.parameters())
        elif trains and self.updater is not None:
            recorder = self.updater.recorder
            output = record_gradient(recorder.anchor, (output, saved, recorder))
            if recorder.has_hooked_table:
                tables = enumerate(self.store.parameters())
                hooked = (each if index in recorder.hooked else None for index, each in tables)
                compute = partial(self.table_gradients, sparse=True)
                output = table_gradient(output, saved, compute, *hooked)
        if weighs:
            compute_weights = self.sample_weight_gradient
            output = sample_weight_gradient(output, sample_weights, saved, compute_weights)
        return output

    def look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        batch_sizes: BatchSizes | None,
        output_dtype: torch.dtype,
        training: bool,
        trains: bool,
        weighs: bool,
    ) -> tuple[Tensor, SavedLookup | None]:
        """All of a forward pass but autograd. The caller holds the lock, and has refreshed."""
        updater, reader = self.updater, None
        if updater is not None:
            if trains and self.replicas is not None and (tell_replicas := self.replicas()):
                tell_replicas(self)
            if training and updater.acts_before_lookup:
                reader = updater.before_lookup(trains)
        run = self.forward_pass.run if self.cache is None else self.cache.run
        output, saved = run(
            self.store.storage,
            indices,
            offsets,
            sample_weights,
            batch_sizes,
            output_dtype,
            trains or weighs,
            reader,
        )
        if weighs and saved is not None:
            saved.version = self._version()
        return output, saved

    def table_gradients(self, batch: Batch, wanted: tuple[int, ...], sparse: bool) -> list[Tensor]:
        """The ordinary gradients of the parameters at these positions."""
        tables = self.store.tables_in(wanted)
        if self.cache is not None:
            self.cache.refuse_gradients(tables)
        for table in map(self.store.tables.__getitem__, tables):
            if table.dtype is FP8:
                raise RuntimeError(
                    f"table {table.name!r} is fp8, in which most of a gradient would be lost. So "
                    "it takes no gradient hook, and only a fused optimizer can train it. Attach "
                    "one from kernelgen.optim, or freeze the table with requires_grad_(False)"
                )
        with self.lock:
            compute = self.kernels.sparse if sparse else self.kernels.dense
            return self.store.as_parameters(iter(compute(batch, tables)))

    def sample_weight_gradient(self, saved: SavedLookup, gradient: Tensor) -> Tensor:
        with self.lock:
            if saved.version != self._version() and not self.allows_stale_rows:
                raise RuntimeError(
                    "the tables have changed since this lookup, and the gradient of its "
                    "per_sample_weights needs the rows that it read. Run backward before the update"
                )
            if self.cache is None:
                return self.kernels.of_sample_weights(saved, gradient)
            return self.cache.exclusively(self.kernels.of_sample_weights, saved, gradient)

    @contextmanager
    def borrowing(self, tables: list[Tensor]) -> Iterator[None]:
        """Use `tables` as the parameters for a while, as `functional_call` only did when traced."""
        parameters = parameters_of(self.store.holder)
        own = dict(parameters)
        try:
            parameters.update(zip(own, tables, strict=True))
            yield
        finally:
            parameters.update(own)

    def _version(self) -> int:
        """Changes when the tables are updated or replaced."""
        if self.updater is not None:
            return self._placements << 32 | self.updater.steps_begun
        versions = (version_of(each) for each in self._placed if not each.is_inference())
        return self._placements << 32 | sum(versions)
