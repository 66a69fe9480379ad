"""The gradient of one fused table, which is not summed until something needs the sums."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy

import torch
from torch import Tensor

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.gradients import GradientKernels
from kernelgen.stores.tensors import distinct
from kernelgen.tables.saved_lookup import keys_of
from kernelgen.tables.table import FP8
from kernelgen.tables.virtual_table import VirtualTable


class TableGradient:
    """Its value is `factor` times the sum of `batches`, plus `summed`. All of it is fp32."""

    def __init__(self, kernels: GradientKernels, index: int, batches: Sequence[Batch] = ()) -> None:
        self.kernels, self.index = kernels, index
        self.clear()
        self.batches = list(batches)

    def clear(self) -> None:
        self.batches = []
        self.factor: Tensor | None = None
        self.summed: Tensor | None = None  # dense, or sparse and coalesced
        # The rows of a dense `summed` that a step updates even if they are zero. None is all.
        self.touched: Tensor | None = None
        self.unscaled_by: Tensor | None = None
        # A cached table's rows do not keep their slots. Its `summed` has a row for each of these.
        self.ids: Tensor | None = None
        self.occurrences: Tensor | None = None  # of each of those, if the table admits by count

    def copy(self) -> "TableGradient":
        twin = copy(self)
        twin.batches = list(self.batches)
        twin.summed = None if self.summed is None else self.summed.clone()
        return twin

    def to(self, device: torch.device) -> "TableGradient":
        """In place. The batches follow their tables when they are next used."""
        for name in ("factor", "summed", "touched", "unscaled_by", "ids", "occurrences"):
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, tensor.to(device))
        return self

    @property
    def is_cached(self) -> bool:
        return self.kernels.store.storage.layout.tables[self.index].is_slab

    def add_batch(self, batch: Batch) -> None:
        if self.factor is not None:
            self.settle()
        self.batches.append(batch)

    def add(self, gradient: Tensor) -> None:
        """Add an ordinary gradient. After a dense one, the step updates every row."""
        if self.is_cached:
            raise self.refusal("a gradient from anywhere but a lookup")
        if gradient.dtype is FP8:
            raise RuntimeError(
                f"table {self.kernels.store.tables[self.index].name!r} is fp8, and torch has "
                "rounded the gradient of its use outside a lookup, such as in a tied head, to that "
                "type. Detach it there, or give the table a wider type"
            )
        if gradient.is_sparse and gradient.sparse_dim() != 1:
            gradient = gradient.to_dense()
        self._add(gradient.detach().float())

    def assign(self, gradient: Tensor) -> None:
        """Start from an ordinary gradient. Its rows of zeros are not updated."""
        if not self.is_cached or gradient.any():
            self.add(gradient)
            self.touched = self.kernels.store.storage.layout.cuts[:0]

    def settle(self) -> None:
        """Sum the batches into `summed`."""
        with nullcontext() if self.kernels.cache is None else self.kernels.cache.turns.lock:
            if (batch := self.kernels.combine(self.batches)) is None:
                pass
            elif self.is_cached:
                self._add_by_id(batch)
            elif self.summed is not None and not self.summed.is_sparse and self.touched is None:
                (total,) = self.kernels.dense(batch, (self.index,), torch.float32)
                self._add(self._scaled(total))
            else:
                self._add(self._sparse_sum(batch))
        self.batches, self.factor = [], None

    def values(self) -> Tensor:
        """A writable view of all its elements but some zeros."""
        self.settle()
        if self.summed is None:
            return torch.zeros(0, dtype=torch.float32, device=self.kernels.store.device)
        return _values(self.summed)

    def dense(self, purpose: object) -> Tensor:
        """A writable view of all its elements, which it keeps in this form from now on."""
        if self.is_cached:
            raise self.refusal(purpose)
        self.settle()
        if self.summed is None:
            layout = self.kernels.store.storage.layout
            table = layout.tables[self.index]
            self.touched = layout.cuts[:0]
            self.summed = self.touched.new_zeros(table.rows, table.dim, dtype=torch.float32)
        elif self.summed.is_sparse:
            self.touched, self.summed = self.summed.indices()[0], self.summed.to_dense()
        return self.summed

    def rows(self) -> tuple[Tensor, Tensor] | None:
        """The rows that a step updates, in order, and their gradients."""
        self.settle()
        if (summed := self.summed) is None:
            return None
        if self.ids is not None:
            return self.ids, summed
        if summed.is_sparse:
            return summed.indices()[0], summed.values()
        if self.touched is None:
            return torch.arange(len(summed), device=summed.device), summed
        ids = (summed != 0).any(dim=1).index_fill_(0, self.touched, True).nonzero().view(-1)
        return (ids, summed[ids]) if len(ids) else None

    def refusal(self, purpose: object) -> RuntimeError:
        name = self.kernels.store.tables[self.index].name
        return RuntimeError(
            f"table {name!r} is a host or virtual table, so its gradient has no dense form, and "
            f"cannot take {purpose}. It can be cleared, scaled and clipped"
        )

    def _sparse_sum(self, batch: Batch) -> Tensor:
        if batch.sparse_gradients is None:
            every = tuple(range(len(batch.saved.layout)))
            batch.sparse_gradients = self.kernels.sparse(batch, every, torch.float32)
        return self._scaled(batch.sparse_gradients[self.index].clone())

    def _scaled(self, total: Tensor) -> Tensor:
        if self.factor is not None:
            _values(total).mul_(self.factor)
        return total

    def _add_by_id(self, batch: Batch) -> None:
        by_slot, storage = self._sparse_sum(batch), self.kernels.store.storage
        group, place = storage.layout.locate(self.index)
        row_ids = storage.row_ids[group]
        assert row_ids is not None
        new = place.rows(row_ids)[by_slot.indices()[0]]
        old = new[:0] if self.ids is None else self.ids
        ids = distinct(torch.cat([new, old]))

        def total(added: Tensor, earlier: Tensor | None) -> Tensor:
            sums = added.new_zeros(len(ids), *added.shape[1:])
            sums[torch.searchsorted(ids, new)] += added
            if earlier is not None:
                sums[torch.searchsorted(ids, old)] += earlier
            return sums

        table, occurrences = self.kernels.store.tables[self.index], None
        if isinstance(table, VirtualTable) and table.admit_after > 1:
            tables, slots, is_present = storage.layout.rows_of(keys_of(batch.saved.entries))
            _, counts = torch.unique(slots[is_present & (tables == self.index)], return_counts=True)
            occurrences = total(counts, self.occurrences)
        summed = total(by_slot.values(), self.summed)
        self.ids, self.summed, self.occurrences = ids, summed, occurrences

    def _add(self, gradient: Tensor) -> None:
        if self.summed is None:
            self.summed = gradient.coalesce() if gradient.is_sparse else gradient
        elif not gradient.is_sparse:
            self.summed, self.touched = gradient + self.summed, None
        elif self.summed.is_sparse:
            self.summed = (self.summed + gradient).coalesce()
        else:
            self.summed.add_(gradient)
            if self.touched is not None:
                self.touched = torch.cat([self.touched, gradient.coalesce().indices()[0]])


def _values(gradient: Tensor) -> Tensor:
    return gradient.values() if gradient.is_sparse else gradient


def keep_for(stream: torch.Stream, gradients: Sequence[TableGradient]) -> None:
    """A step frees them at once, and the streams that made them must not reuse their memory yet."""
    owned = (
        part
        for each in gradients
        for part in (each.factor, each.summed, each.touched, each.ids, each.occurrences)
    )
    for tensor in {id(each): each for each in owned if each is not None}.values():
        for part in (tensor.indices(), tensor.values()) if tensor.is_sparse else (tensor,):
            part.record_stream(stream)


def scale(gradients: Sequence[TableGradient], factor: Tensor) -> None:
    """`factor` is one fp32 number on their device. Tables that shared a factor still do."""
    products: dict[int, tuple[Tensor | None, Tensor]] = {}
    for gradient in gradients:
        if id(old := gradient.factor) not in products:
            products[id(old)] = old, factor.clone() if old is None else old * factor
        gradient.factor = products[id(old)][1]
        if gradient.summed is not None:
            _values(gradient.summed).mul_(factor)


def unscale(gradients: Sequence[TableGradient], inverse_scale: Tensor) -> None:
    """`scale`, but only once for a table that two optimizers hold.

    A scaler that only looks for overflows passes 1, which does not count.
    """
    groups: dict[int, list[TableGradient]] = {}
    for gradient in dict.fromkeys(gradients):
        groups.setdefault(id(gradient.unscaled_by), []).append(gradient)
    for group in groups.values():
        earlier = group[0].unscaled_by
        factor = inverse_scale if earlier is None else torch.where(earlier == 1, inverse_scale, 1.0)
        scale(group, factor)
        total = factor.clone() if earlier is None else earlier * factor
        for gradient in group:
            gradient.unscaled_by = total


def norms(gradients: Sequence[TableGradient], order: float) -> list[Tensor]:
    """For an `order` above 0. That of order 2 takes one launch for all the tables of a module."""
    found: list[Tensor] = []
    shared: dict[tuple[object, ...], Sequence[Tensor]] = {}
    for gradient in gradients:
        key, kernels = (id(gradient.factor), *gradient.batches), gradient.kernels
        is_recorded = order == 2 and gradient.summed is None
        if is_recorded and gradient.batches and gradient.batches[-1].is_shared:
            is_recorded = not gradient.is_cached  # the kernel adds by slot, and ranks' slots differ
        if is_recorded and key not in shared and (batch := kernels.combine(gradient.batches)):
            roots = kernels.squared_norms(batch).sqrt()
            shared[key] = (
                roots if gradient.factor is None else roots * gradient.factor.abs()
            ).unbind()
        if is_recorded and key in shared:
            found.append(shared[key][gradient.index])
        else:
            values = gradient.copy().values()
            found.append(torch.linalg.vector_norm(values, order) if len(values) else values.sum())
    return found


def overflows(
    batches: Sequence[Batch], gradients: Sequence[TableGradient], device: torch.device
) -> Tensor:
    """1.0 if any of these holds a number that is not finite, or else 0.0. It does not wait."""
    batches = [*batches, *(batch for gradient in gradients for batch in gradient.batches)]
    tensors = [_values(each.summed) for each in gradients if each.summed is not None]
    tensors += {
        id(each.factor): each.factor for each in gradients if each.factor is not None
    }.values()
    for batch in dict.fromkeys(batches):
        if not batch.saved.is_rejected:
            batch.make_ready()
            tensors.append(batch.gradient)
    ends = [
        end.to(device, torch.float32) for each in tensors if each.numel() for end in each.aminmax()
    ]
    if not ends:
        return torch.zeros((), dtype=torch.float32, device=device)
    return torch.stack(ends).mul_(0).sum().isnan().float()
