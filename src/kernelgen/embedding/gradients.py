"""Runs the kernels that turn a batch into gradients, and into their norms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import gt

import torch
from torch import Tensor

from kernelgen.embedding.batch import Batch, merge
from kernelgen.genscript import spec
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import Accumulate, SampleGradient, SquaredNorm, Update
from kernelgen.runtime.loader import bind
from kernelgen.runtime.memory import RecycledMemory
from kernelgen.tables.forward import ForwardPass
from kernelgen.tables.layout import Group, Layout
from kernelgen.tables.saved_lookup import SavedLookup, keys_of, with_keys
from kernelgen.tables.store import TableStore
from kernelgen.virtual.row_cache import RowCache


class GradientKernels:
    """A batch whose lookup met a fault has gradients of zero."""

    def __init__(self, store: TableStore, forward: ForwardPass, cache: RowCache | None) -> None:
        self.store, self.forward, self.cache = store, forward, cache
        self._memory = RecycledMemory()

    def combine(self, batches: Sequence[Batch], beside: Sequence[Batch] = ()) -> Batch | None:
        """One batch for all that no fault has spoiled, ready for the present layout and stream.

        Its rows are then resident, and so are those of the batches `beside` it.
        """
        sound = []
        for batch in batches:
            saved = batch.saved
            # A kernel reads one fault record, so those of other threads are waited for.
            if saved.is_rejected or not (
                saved.faults is batches[-1].saved.faults or saved.faults.is_clear()
            ):
                continue
            batch.make_ready()
            sound.append(batch)
        if self.cache is not None:
            self.cache.bring_back([batch.saved for batch in (*sound, *beside)])
        layout = self.store.storage.layout
        for batch in (*sound, *beside):
            if batch.layout is not layout or batch.stamp != batch.saved.stamp:
                self.forward.follow(batch.saved, layout)
                batch.follow_lookup()
        if len(sound) < 2:
            return sound[0] if sound else None
        earlier, last = [(batch, batch.stamp) for batch in sound[:-1]], sound[-1]
        if last.merged_with is None or last.merged_with[0] != earlier:
            last.merged_with = earlier, merge(sound)
        last.merged_with[1].make_ready()
        return last.merged_with[1]

    def dense(
        self, batch: Batch, wanted: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Iterator[Tensor]:
        """A tensor for each table in `wanted`, by default of the table's type."""
        sound, layout = self.combine([batch]), self.store.storage.layout
        if (key := ("dense", wanted, dtype)) not in layout.cache:
            layout.cache[key] = layout.of_only(wanted, dtype)
        return self._sum(sound, layout.cache[key], wanted)

    def sparse(
        self, batch: Batch, wanted: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Sums into tables of just the rows that occur. Waits for the device, to count them."""
        batch.saved.faults.check()
        sound, layout = self.combine([batch]), self.store.storage.layout
        entries = layout.cuts[:0] if sound is None else sound.saved.entries
        distinct, ranks = torch.unique(keys_of(entries), return_inverse=True)
        owners, ids, is_present = layout.rows_of(distinct)
        counts = owners[is_present].bincount(minlength=len(layout)).tolist()
        compact = self._compact(layout, counts, wanted, dtype)
        if sound is not None:
            places = torch.arange(len(ids), device=ids.device) - torch.searchsorted(owners, owners)
            entries = with_keys(entries, compact.keys_for(owners, places, is_present)[ranks])
            sound = replace(
                sound, saved=replace(sound.saved, layout=compact, entries=entries), ordered=None
            )
        ids_by_table = torch.split(ids[is_present], counts)
        return [
            torch.sparse_coo_tensor(
                ids_by_table[index][None],
                rows[: counts[index]],
                (layout.tables[index].rows, layout.tables[index].dim),
                check_invariants=False,
                is_coalesced=True,
            )
            for index, rows in zip(wanted, self._sum(sound, compact, wanted), strict=True)
        ]

    def squared_norms(self, batch: Batch) -> Tensor:
        """Of every table's gradient, over the rows that the batch touches. It does not wait."""
        if batch.squared_norms is None:
            layout, is_max = batch.saved.layout, batch.saved.winners is not None
            if (key := (SquaredNorm, batch.gradient.dtype, is_max)) not in layout.cache:
                layout.cache[key] = bind(
                    SquaredNorm(DType.parse(batch.gradient.dtype), is_max),
                    layout.device,
                    tables=layout.table_records(frozenset(range(len(layout)))),
                    widest=max(layout.feature_widths),
                    alignment=layout.alignment,
                )
            squares = torch.empty(len(layout), dtype=torch.float32, device=layout.device)
            layout.cache[key](**batch.kernel_arguments(), squares=squares)
            batch.squared_norms = squares
        return batch.squared_norms

    def of_sample_weights(self, saved: SavedLookup, gradient: Tensor) -> Tensor:
        products = torch.zeros_like(saved.entries, dtype=torch.float32)
        if saved.is_rejected:
            return products
        if self.cache is not None:
            self.cache.bring_back([saved])
        storage, flat = self.store.storage, gradient.contiguous().view(-1)
        layout = storage.layout
        self.forward.follow(saved, layout)
        for group, weights in zip(layout.groups, storage.flats, strict=True):
            if (key := (SampleGradient, group, flat.dtype)) not in layout.cache:
                variant = SampleGradient(DType.parse(group.dtype), DType.parse(flat.dtype))
                records = layout.table_records(frozenset(group.places))
                layout.cache[key] = bind(variant, layout.device), records
            kernel, records = layout.cache[key]
            kernel(
                weights=weights,
                tables=records,
                entries=saved.entries,
                routes=saved.routes,
                gradient=flat,
                products=products,
                fault=saved.faults.tensor,
                widest=group.widest,
                alignment=layout.alignment,
            )
        if self.forward.pooling == "mean":
            products *= saved.bag_shares()
        return products if saved.read_scales is None else products * saved.read_scales

    def _compact(
        self, layout: Layout, counts: list[int], wanted: tuple[int, ...], dtype: torch.dtype | None
    ) -> Layout:
        """For tables of at least `counts` rows. They have some to spare, and so serve again."""
        key = "sparse", wanted, dtype, layout.current_stream()
        sizes = [table.rows for table in layout.cache[key].tables] if key in layout.cache else []
        is_oversized = sum(sizes) > 2 * sum(counts) + 8 * len(counts)
        if not sizes or is_oversized or any(map(gt, counts, sizes)):
            rows = [count + count // 4 + 4 for count in counts]
            layout.cache[key] = layout.of_only(wanted, dtype, rows)
        compact: Layout = layout.cache[key]
        return compact

    def _sum(
        self, batch: Batch | None, layout: Layout, wanted: tuple[int, ...]
    ) -> Iterator[Tensor]:
        """Runs the rule `w + g` over tables of zeros, which are laid out by `layout`."""
        device = layout.device
        sums = [
            self._memory.zeros(at, group.weight_count, group.dtype, device)
            for at, group in enumerate(layout.groups)
        ]
        for group, flat in zip(layout.groups, sums, strict=True):
            if batch is None:
                break
            is_max = batch.saved.winners is not None
            if (key := (Accumulate, group, batch.gradient.dtype, is_max)) not in layout.cache:
                types = DType.parse(group.dtype), DType.parse(batch.gradient.dtype)
                counters = torch.zeros(3, dtype=torch.int64, device=device)
                layout.cache[key] = partial(
                    bind(Update(spec.parsed(Accumulate), *types, is_max), device, "update"),
                    **update_arguments(layout, group, frozenset(wanted)),
                    settings=torch.empty(len(layout), 0, dtype=torch.float64, device=device),
                    clock=counters[:2],
                    receipt=counters[2:],
                    factors=None,
                    row_ids=None,
                    stochastic=False,
                    advance=0,
                    ticket=0,
                )
            layout.cache[key](weights=flat, **batch.kernel_arguments())
        return (place.elements(sums[group]) for group, place in map(layout.locate, wanted))


def update_arguments(layout: Layout, group: Group, tables: frozenset[int]) -> dict[str, object]:
    """What the update kernel is told of one group of a layout."""
    return {
        "tables": layout.table_records(tables, group),
        "row_count": group.row_count,
        "widest": group.widest,
        "alignment": layout.alignment,
    }
