"""The embedding module."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from kernelgen.embedding import conversion, data_parallel, torch_ops
from kernelgen.embedding.engine import Engine
from kernelgen.runtime.checks import choice
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names
from kernelgen.tables.features import Features
from kernelgen.tables.filling import fill
from kernelgen.tables.holder import TableHolder, check_tables, load_tables, reserved_names
from kernelgen.tables.inputs import ForIds, Ids, Output, are_flat, arranged, flat_batch
from kernelgen.tables.layout import CACHE_LINE
from kernelgen.tables.options import (
    AnyTable,
    FeatureTables,
    TableViews,
    checked_features,
    converted_type,
    given_names,
    index_of,
    indices_by_name,
    named_tables,
    output_type,
)
from kernelgen.tables.placeholder import VirtualParameter
from kernelgen.tables.store import TableStore
from kernelgen.tables.table import HostTable, Table
from kernelgen.tables.variable_batch import BatchSizes
from kernelgen.torch_compat.modules import Loading, StoringModule, has_load_hooks, parameters_of
from kernelgen.torch_compat.storage import picklable
from kernelgen.torch_compat.tracing import is_tracing
from kernelgen.virtual import commit_dicts, state_dicts
from kernelgen.virtual.history import Commit
from kernelgen.virtual.normal import fill_normal
from kernelgen.virtual.row_cache import RowCache
from kernelgen.virtual.rows import Statistics
from kernelgen.virtual.rows.virtual import VirtualRows

_ROWS = "virtual."  # begins the keys of virtual tables' rows in a state dict
_OPTIONS = ("tables", "feature_tables", "pooling", "bad_ids")

data_parallel.install()


class CopiedRows(NamedTuple):
    """What a pickle holds of a module's cache."""

    device: torch.device
    rows: dict[str, Tensor]


class EmbeddingBags(StoringModule):
    """Many embedding tables, looked up and trained together.

    Args:
        tables: each a `Table`, `VirtualTable` or `HostTable`. One without a name is called
            `table<index>`.
        pooling: "sum", "mean" or "max" over each bag, or "none" for a row per id.
        feature_tables: for each feature, its table's index or name. By default, one each. The
            keys of a mapping name the features, which otherwise go by their tables' names.
        output_dtype: the type of the result. By default it is torch's, until `.to()` converts it.
        bad_ids: "raise", or "skip" to treat ids out of range as absent, and count them.
        sparse: without a fused optimizer, give the tables sparse gradients.
    """

    table_alignment: ClassVar[int] = CACHE_LINE
    # By these, an optimizer that is given parameters finds the modules of the tables among them.
    instances: ClassVar["weakref.WeakValueDictionary[int, EmbeddingBags]"] = (
        weakref.WeakValueDictionary()
    )
    _read_only: tuple[str, ...] = ()
    keeps_output_dtype = True  # as modules that older releases pickled do

    def __init__(
        self,
        tables: Sequence[AnyTable],
        pooling: str = "sum",
        device: torch.device | str | None = None,
        *,
        feature_tables: FeatureTables = None,
        output_dtype: torch.dtype | None = None,
        bad_ids: str = "raise",
        sparse: bool = False,
    ) -> None:
        super().__init__()
        tables = named_tables(tables, AnyTable)
        # A virtual table's name is part of its store, which must still open.
        if taken := reserved_names(str(each.name) for each in tables if isinstance(each, Table)):
            raise ValueError(f"a table cannot be named {taken[0]!r}, which nn.Module needs")
        pooling = choice("pooling", pooling, ("sum", "mean", "max", "none"))
        bad_ids = choice("bad_ids", bad_ids, ("raise", "skip"))
        self.output_dtype = output_type(output_dtype)
        self.keeps_output_dtype, self.sparse = output_dtype is not None, sparse
        features = checked_features(feature_tables, tables, pooling)
        self._features = Features(tables, features, given_names(feature_tables), pooling, True)
        self._indices, self.weight = indices_by_name(tables), TableHolder()
        store = TableStore(self.weight, tables, features, self.table_alignment)
        self.engine = Engine(store, pooling, bad_ids, torch.empty(0, device=device).device)
        self.instances[id(self.engine)] = self
        self._read_only = tuple(r.name for r in self._virtual_tables() if r.table.read_only)
        for name in self._read_only:
            parameters_of(self.weight)[name].requires_grad_(False)
        if self.engine.cache is not None:
            self.engine.cache.saving.commit_after(self.engine)
        self.reset_parameters()
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    @classmethod
    def from_modules(
        cls,
        modules: Iterable[conversion.Source] | Mapping[str, conversion.Source],
        **options: Any,
    ) -> Self:
        """A table for each `nn.EmbeddingBag` or `nn.Embedding`, with a copy of its weights.

        The keys of a mapping name the tables. `options` go to the constructor.
        """
        if not (keeps := options.get("output_dtype") is not None):
            options.pop("output_dtype", None)
        sources = conversion.by_name(modules)
        options = conversion.shared_options(sources, options)
        device = options.pop("device")
        bags = cls(conversion.tables_of(sources), device="meta", **options).to_empty(device=device)
        bags.keeps_output_dtype = keeps
        for parameter, source in zip(bags.weight.parameters(), sources.values(), strict=True):
            parameter.requires_grad_(source.weight.requires_grad).detach().copy_(source.weight.data)
        return bags

    def reset_parameters(self) -> None:
        """Draw the weights from N(0, 1), as `nn.EmbeddingBag` does."""
        for table, weights in zip(self.tables, self.weights, strict=True):
            if isinstance(table, HostTable):
                fill_normal(weights)
            elif weights.numel():  # a virtual table keeps its rows and its first weights
                fill(weights, Tensor.normal_)

    def forward(
        self,
        indices: Ids,
        offsets: ForIds = None,
        per_sample_weights: ForIds = None,
        *,
        lengths: ForIds = None,
        batch_sizes: BatchSizes | None = None,
        by_name: bool = False,
    ) -> Output:
        """With F features and B samples, bag (f, b) is `indices[offsets[f*B+b]:offsets[f*B+b+1]]`.

        Returns [B, sum of the features' dims], or [len(indices), dim] without pooling.
        With `by_name`, returns a dict of each feature's part.

        `lengths` can stand for `offsets`. With neither, `indices` is one feature's [B, L] or nested
        tensor, a dict by feature name, or TorchRec's `KeyedJaggedTensor`.

        `batch_sizes[f][r]` is the number of feature f's bags that come from rank r. The pooled
        output is then flat: a [batch_sizes[f][r], dim] block for each rank, then each feature.
        """
        batch = None
        if by_name or lengths is not None or not are_flat(indices, offsets, per_sample_weights):
            given = indices, offsets, per_sample_weights, lengths, batch_sizes
            batch = flat_batch(self._features, *given, by_name)
            indices, offsets, per_sample_weights = batch.indices, batch.offsets, batch.weights
            batch_sizes = batch.batch_sizes
        if per_sample_weights is not None and self.pooling == "max":
            raise ValueError('per_sample_weights cannot be used with pooling="max"')
        if self._read_only and torch.is_grad_enabled():
            self._refuse_training()
        output = (torch_ops.forward if is_tracing() else Engine.forward)(
            self.engine,
            indices,
            offsets,
            per_sample_weights,
            batch_sizes,
            self.output_dtype,
            self.training,
            self.sparse,
        )
        return output if batch is None else arranged(self._features, batch, output, by_name)

    @property
    def tables(self) -> tuple[AnyTable, ...]:
        return self.engine.store.tables

    @property
    def feature_tables(self) -> tuple[int, ...]:
        return self.engine.store.feature_tables

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self._features.names

    @property
    def pooling(self) -> str:
        return self.engine.forward_pass.pooling

    @property
    def bad_ids(self) -> str:
        return self.engine.forward_pass.bad_ids

    @property
    def device(self) -> torch.device:
        if not torch.compiler.is_compiling():
            self.engine.refresh()
        return self.engine.store.device

    @property
    def weights(self) -> TableViews:
        """A writable [rows, dim] view of each table, by index or name."""
        views = [
            each.passed_over() if isinstance(each, VirtualParameter) else each.detach()
            for each in self.engine.store.parameters()
        ]
        virtual = {} if self.engine.cache is None else self.engine.cache.virtual
        return TableViews(views, self._indices, {at: rows.name for at, rows in virtual.items()})

    @property
    def skipped_ids(self) -> int:
        """How many ids `bad_ids="skip"` has left out. Waits for the device."""
        return self.engine.forward_pass.faults.skipped

    @property
    def virtual(self) -> object:
        """Only for checkpoint tools. `virtual_table` gives a table's rows."""
        paths = state_dicts.key_paths(self._virtual_tables())
        for parts in vars(paths).values():
            setattr(parts, commit_dicts.COMMIT, None)
        return paths

    def further_keys(self) -> list[str]:
        commits = commit_dicts.keys_of(self.engine.cache, {}, _ROWS)
        return [*commits.values(), *state_dicts.keys_saved(self._tables_besides(commits), _ROWS)]

    def table_index(self, table: int | str) -> int:
        return index_of(table, self._indices)

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        self.engine.forward_pass.faults.check()

    def extra_repr(self) -> str:
        return f"{len(self.tables)} tables, pooling={self.pooling!r}"

    def virtual_table(self, table: int | str) -> VirtualRows:
        """The rows of a virtual table, given its index or name: to read, write, scan or evict."""
        index, cache = self.table_index(table), self.engine.cache
        if cache is None or index not in cache.virtual:
            raise TypeError(f"table {table!r} is not a VirtualTable")
        return cache.virtual[index]

    def statistics(self) -> dict[str, Statistics]:
        """Hits, misses, rows and bytes of each virtual and host table, by name."""
        tables = self.engine.cache.tables.values() if self.engine.cache else ()
        return {rows.name: rows.statistics() for rows in tables}

    def prefetch(
        self,
        indices: Ids,
        offsets: ForIds = None,
        *,
        lengths: ForIds = None,
        batch_sizes: BatchSizes | None = None,
    ) -> None:
        """Start reading the rows that a later batch will miss. It never changes a result."""
        is_named = isinstance(indices, Mapping)  # so its features may differ in size
        batch = flat_batch(self._features, indices, offsets, None, lengths, batch_sizes, is_named)
        if self.engine.cache is not None:
            self.engine.refresh()
            self.engine.cache.prefetch(batch.indices, batch.offsets, batch.batch_sizes)

    def flush(self) -> None:
        """Bring views of host tables up to date. Writes to them count until the next lookup."""
        if self.engine.cache is not None:
            self.engine.cache.flush()

    def commit(self, tag: str | None = None) -> str:
        """Make the virtual tables' rows, optimizer state and step durable, all or none.

        Returns the commit's id. A `tag` is a second name for it, until a later commit takes that.
        """
        return self._cache_for("commit").saving.commit(tag)

    def commits(self) -> list[Commit]:
        """Those that are kept, oldest first."""
        return self._cache_for("commit").saving.commits()

    @property
    def current_commit(self) -> str | None:
        """The id of the commit that was last opened, made or checked out."""
        return self.engine.cache.saving.current_commit() if self.engine.cache else None

    def checkout(self, commit: str | None = None) -> None:
        """Take the virtual tables to the commit with this id or tag, or else to the last one.

        A writer rolls back, with its optimizer's state and step, and that becomes the last commit.
        """
        saving = self._cache_for("check out").saving
        saving.checkout(saving.wanting(commit), self.drop_gradients)

    def drop_gradients(self) -> None:
        """Those that wait for the fused optimizer's step."""
        if self.engine.updater is not None:
            self.engine.updater.recorder.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self, commit: bool = True) -> None:
        """Commit the tables that have a path or url, then release all.

        If the commit fails, all stay open for another try, unless a store has lost its rows.
        """
        if self.engine.cache is not None:
            self.engine.cache.saving.close(commit)
        self.check()  # last, so that a bad id does not cost the steps before it

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the virtual tables, with optimizer state and step, to one file."""
        self._cache_for("snapshot").saving.snapshot(Path(path).expanduser())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace the virtual tables by those of a snapshot, which any tier may have written."""
        with self.engine.lock:
            self._cache_for("restore").saving.restore(Path(path).expanduser(), self.drop_gradients)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """torch would load the tables that are there before it complained of the others."""
        if strict and isinstance(state_dict, Mapping) and not has_load_hooks(self):
            own = [f"weight.{table.name}" for table in self.tables if isinstance(table, Table)]
            commits = commit_dicts.keys_of(self.engine.cache, state_dict, _ROWS)
            own += commits.values()
            own += state_dicts.keys_of(self._tables_besides(commits), state_dict, _ROWS)
            empty = {f"weight.{rows.name}" for rows in self._virtual_tables()}
            saved = [k for k in state_dict if k.startswith(("weight.", _ROWS)) and k not in empty]
            refuse_checkpoint(wrong_names(own, saved), RuntimeError)
        return super().load_state_dict(state_dict, strict, assign)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """`convert` is shown empty tensors, to learn where the tables go."""
        self.check()
        self.convert_rest(convert, self.weight)
        engine, device = self.engine, self.device
        moved = [convert(torch.empty(0, dtype=each.dtype, device=device)) for each in self.tables]
        tables = [  # a virtual table's type is that of its stored rows
            replace(each, dtype=new.dtype) if isinstance(each, Table) else each
            for each, new in zip(self.tables, moved, strict=True)
        ]
        output_dtype = self.output_dtype
        if not self.keeps_output_dtype:
            output_dtype = converted_type(output_dtype, convert, device)
        stays = moved[0].device == device and tuple(tables) == self.tables
        for flat in engine.store.storage.flats if stays else ():
            convert(flat)  # it may work in place, as share_memory() does
        engine.place(tables, moved[0].device)
        self.output_dtype = output_dtype
        for parameter in engine.store.parameters() if engine.updater is None and not stays else ():
            if parameter.grad is not None:
                parameter.grad = convert(parameter.grad)

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """`self.weight` saves the dense tables."""
        self.check()
        super().save_tensors(saved, prefix, keep_vars)
        self.flush()
        commits = commit_dicts.save(self.engine.cache)
        saved.update({commit_dicts.key_of(name, prefix + _ROWS): c for name, c in commits.items()})
        saved.update(state_dicts.save_rows(self._tables_besides(commits), prefix + _ROWS))

    @uninterrupted
    def load_tensors(self, loading: Loading) -> None:
        saved, prefix = loading.saved, loading.prefix
        check_tables(self.weight, saved, f"{prefix}weight.")
        cache, own_prefix = self.engine.cache, prefix + _ROWS
        keys = commit_dicts.keys_of(cache, saved, own_prefix)
        taken = state_dicts.take_rows(
            self._tables_besides(keys), saved, own_prefix, loading.missing
        )

        def load_rows() -> None:
            for rows, parts in taken:
                state_dicts.load_rows(rows, parts)

        with self.engine.lock:
            commits = commit_dicts.take(keys, saved, loading.missing)
            commit_dicts.checked_load(cache, commits, self.drop_gradients)()
            load_dense = partial(
                load_tables, self.weight, saved, f"{prefix}weight.", loading.assigns
            )
            state_dicts.load_together(self._virtual_tables(), load_rows, load_dense)
            if loading.assigns:
                self.engine.place(*self.engine.store.where_parameters_are())
                own = parameters_of(self.weight).items()
                saved.update(
                    {key: p for name, p in own if (key := f"{prefix}weight.{name}") in saved}
                )
        loading.load_rest()

    def _refuse_training(self) -> None:
        for name in self._read_only:
            if parameters_of(self.weight)[name].requires_grad:
                raise RuntimeError(
                    f"table {name!r} is read-only, so it cannot be trained. Freeze it again with "
                    f'get_parameter("weight.{name}").requires_grad_(False)'
                )

    def _tables_besides(self, names: Collection[str]) -> list[VirtualRows]:
        return [rows for rows in self._virtual_tables() if rows.name not in names]

    def _virtual_tables(self) -> list[VirtualRows]:
        return list(self.engine.cache.virtual.values()) if self.engine.cache else []

    def _cache_for(self, action: str) -> RowCache:
        self.check()
        if self.engine.cache is None or not self.engine.cache.virtual:
            raise RuntimeError(f"there is no virtual table to {action}; use state_dict()")
        return self.engine.cache

    def __copy__(self) -> Self:
        """It shares the parameters, and so their optimizer."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the weights, and ordinary gradients."""
        self.check()
        device, tables = self.device, self._virtual_tables()
        if durable := [rows.name for rows in tables if rows.durable is not None]:
            raise TypeError(
                f"table {durable[0]!r} cannot be copied or pickled, since its store has one "
                "writer. Open it with read_only=True, or use snapshot() or state_dict()"
            )
        self.flush()
        saved = {key: picklable(x) for key, x in state_dicts.save_rows(tables, _ROWS).items()}
        rows = CopiedRows(device, saved) if self.engine.cache else None
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["engine"], state["_features"]
        state["_feature_names"] = self.feature_names
        return state | {name: getattr(self, name) for name in _OPTIONS} | {"_residence": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        tables, features, pooling, bad_ids = map(state.pop, _OPTIONS)
        names = state.pop("_feature_names", None)
        copied: CopiedRows | None = state.pop("_residence")
        for unused in ("_handle", "_description", "_trainer"):  # these are in pickles of 0.2.0
            state.pop(unused, None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._features = Features(tables, features, names, pooling, True)
        self._indices, self.weight.__class__ = indices_by_name(tables), TableHolder
        store = TableStore(self.weight, tables, features, self.table_alignment)
        device = store.parameters()[0].device if copied is None else copied.device
        self.engine = Engine(store, pooling, bad_ids, device)
        self.instances[id(self.engine)] = self
        saved = {} if copied is None else dict(copied.rows)
        for rows, parts in state_dicts.take_rows(self._virtual_tables(), saved, _ROWS, []):
            state_dicts.load_rows(rows, parts)


def _after_loading(bags: EmbeddingBags, _: object) -> None:
    """A hook may have replaced a parameter."""
    bags.engine.refresh()
