"""Keeps the gradients of a module's fused tables, from backward until the step.

A step's cost must not grow with the number of tables. So backward records one batch for them all,
and a table gets a `TableGradient` of its own only when someone reads or sets its `.grad`.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.gradient_tensor import GradientTensor
from kernelgen.embedding.gradients import GradientKernels
from kernelgen.embedding.table_gradient import TableGradient
from kernelgen.runtime.memory import total_memory
from kernelgen.tables.parameter import TableParameter, has_user_hooks
from kernelgen.tables.store import TableStore
from kernelgen.torch_compat.autograd import after_backward, backward_id
from kernelgen.torch_compat.modules import parameters_of, watch_parameters
from kernelgen.torch_compat.subclasses import without_overrides
from kernelgen.torch_compat.tracing import only_inlined

_MAX_BATCHES = 1024
_MEMORY_SHARE = 4  # recorded batches may fill a quarter of the device
_PASSED_OVER_BATCHES = 32
_UNSTEPPED_ROUNDS = 100  # more than a scaler skips while it looks for its first scale


class Recorder:
    def __init__(
        self, kernels: GradientKernels, lock: RLock, name: str, max_batches: int | None
    ) -> None:
        self.kernels, self.lock, self.max_batches, self._name = kernels, lock, max_batches, name
        self.batches: list[Batch] = []
        self.seen: dict[int, GradientTensor | None] = {}  # by table; None if it was cleared
        self.trained = self.hooked = self.recorded = frozenset[int]()
        self.has_trained_table = self.has_hooked_table = False  # for a compiled graph's guards
        self.is_hidden = False  # from an ordinary optimizer that also holds the tables
        self.passed_over_by: tuple[int, ...] = ()  # the ids of those that have since stepped
        self.was_stepped = self.only_lookups = False
        self.used = set(range(len(kernels.store.tables)))
        self.on_gradient: Callable[[Batch | None], None] | None = None
        self.on_discard: Callable[[], None] = lambda: None
        # If other ranks have the same tables: who is told of each batch, weakly, and the batches
        # that those ranks have yet to get.
        self._replicas: Callable[[], Callable[[], bool] | None] | None = None
        self.local: list[Batch] = []
        self._dropped = 0
        self.rounds = 0  # the times that gradients have been stepped or dropped
        self._only: frozenset[int] | None = None
        self._offered: dict[int, list[Batch]] = {}
        # Through autograd, each table's gradient would cost 11 µs. So a lookup's node hangs on
        # this leaf instead, and a compiled one's on `compiled_anchor`.
        with torch.inference_mode(False):
            self.anchor = self.compiled_anchor = torch.empty(0, device="cpu", requires_grad=True)
            self._anchor_node = get_gradient_edge(self.anchor)  # or each forward makes it anew

    @torch.inference_mode(False)
    def claim(self) -> None:
        """Take over the gradients of the module's present parameters."""
        store = self.kernels.store
        parameters = store.parameters()
        if not all(isinstance(each, nn.Parameter) for each in parameters):
            raise TypeError("a fused optimizer's tables cannot be replaced by plain tensors")
        with without_overrides():
            for index, parameter in enumerate(parameters):
                if not isinstance(parameter, TableParameter) or parameter.keeper() is None:
                    parameter.grad = None
                table = TableParameter.convert(parameter)
                table.keeper, table.table_index = weakref.ref(self), index
            tables = list(enumerate(parameters))
            self._choose(
                frozenset(index for index, each in tables if each.requires_grad),
                frozenset(index for index, each in tables if has_user_hooks(each)),
            )
        watch_parameters(store.holder, partial(_doubt, weakref.ref(store)))
        store.may_have_changed = False
        if self.compiled_anchor is self.anchor or self.compiled_anchor.device != store.device:
            self.compiled_anchor = torch.zeros(1, device=store.device, requires_grad=True)
            accept = partial(Recorder._accept_offers, weakref.proxy(self))
            self.compiled_anchor.register_post_accumulate_grad_hook(accept)  # type: ignore[no-untyped-call]
            for index, tensor in self.seen.items():
                self.seen[index] = (
                    None if tensor is None else GradientTensor.of(tensor.value.to(store.device))
                )

    def notice_change(self, index: int, parameter: Tensor) -> None:
        store = self.kernels.store
        store.may_have_changed = True
        if parameters_of(store.holder).get(str(store.tables[index].name)) is parameter:
            trained = self.trained - {index} | ({index} if parameter.requires_grad else set())
            hooked = self.hooked - {index} | ({index} if has_user_hooks(parameter) else set())
            self._choose(trained, hooked)

    def record(self, batch: Batch) -> None:
        """Called by backward."""
        with self.lock:
            if batch.tables is not self.recorded:  # some have been frozen since the forward pass
                batch.tables &= self.trained
            if self._only is not None:
                batch.tables &= self._only
            if not batch.tables:
                return
            if self._replicas is None or (tell_replicas := self._replicas()) is None:
                return self.keep(batch)
            self.keep(batch, is_local=True)
            if not tell_replicas() and self.on_gradient is not None:  # no step() will refuse it
                warnings.warn(
                    "these tables are replicated, and were looked up outside the wrapped model's "
                    "forward. They are not updated until a backward through that",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def keep(self, batch: Batch, is_local: bool = False) -> None:
        """The caller holds the lock."""
        if self.is_hidden:  # a dense step failed, and no `zero_grad` since could see these
            self.clear()
        if self.seen:
            self._drop_cleared_batches()
        if self.batches:
            self._check_room(batch)
        if is_local:
            self.local.append(batch)
        elif self.on_gradient is not None:
            self.on_gradient(batch)
        self.batches.append(batch)
        if self.seen:
            for index in self.seen.keys() & batch.tables:
                self._own(index).add_batch(batch)
        self.is_hidden, self.passed_over_by = False, ()

    def replicate(self, replicas: Callable[[], Callable[[], bool] | None]) -> None:
        """From now on a batch is `local`, and cannot be stepped, until it has been exchanged."""
        if self._replicas is None:
            self.local = list(self.batches)
        self._replicas = replicas

    def take_local(self) -> list[tuple[Batch, frozenset[int]]]:
        """Remove the local batches. Gives each with those of its tables that were not cleared."""
        local, self.local, taken = self.local, [], []
        self.batches = [batch for batch in self.batches if batch not in local]
        for batch in local:
            tables = set(batch.tables)
            for index in self.seen.keys() & batch.tables:
                own = self._new(index).value if (t := self.seen[index]) is None else t.value
                is_held = batch in own.batches
                if (own.factor if is_held else own.summed) is not None:
                    raise RuntimeError(
                        "the gradient of a replicated table was changed before the ranks had "
                        "exchanged it. Scale or clip it after the backward that follows no_sync"
                    )
                if is_held:
                    own.batches.remove(batch)
                else:
                    tables.remove(index)
            if tables:
                taken.append((batch, frozenset(tables)))
        return taken

    def refuse_local_step(self) -> None:
        raise RuntimeError(
            "these tables are replicated, and have a gradient that the other ranks have not seen, "
            "so a step would make them drift apart. The last backward before step() must be "
            "through the wrapped model's forward, outside no_sync"
        )

    def offer(self, batch: Batch) -> None:
        """Called by a compiled backward, which runs whole whatever autograd was asked for.

        The batch is recorded only if this pass goes on to accumulate into `compiled_anchor`.
        """
        task = backward_id()
        self._offered.setdefault(task, []).append(batch)
        after_backward(lambda: self._offered.pop(task, None))

    @contextmanager
    def only_for(self, tables: frozenset[int]) -> Iterator[Sequence[Tensor]]:
        """Around `backward(inputs=...)`. Gives the leaves that must be added to its inputs."""
        try:
            self._only = tables
            yield self.anchor, self.compiled_anchor
        finally:
            self._only = None

    @property
    def is_among_inputs(self) -> bool:
        """Whether a `backward(inputs=...)` that names some of the tables is running."""
        return self._only is not None

    def gradient_of(self, index: int) -> GradientTensor | None:
        if self.is_hidden:
            return None
        if self.batches and index not in self.seen:
            with self.lock:
                if own := [batch for batch in self.batches if index in batch.tables]:
                    self.seen[index] = self._new(index, own)
        return self.seen.get(index)

    def set_gradient(self, index: int, gradient: Tensor | None) -> None:
        with self.lock:
            if gradient is not None:
                self.seen[index] = self._as_own(index, gradient)
            elif self.batches or index in self.seen:
                self.seen[index] = None
                is_all = all(batch.tables <= self.seen.keys() for batch in self.batches)
                if is_all and all(each is None for each in self.seen.values()):
                    self.discard()

    def add_gradient(self, index: int, gradient: Tensor) -> None:
        """Called by backward, for any use of a table but a lookup."""
        if self._replicas is not None and self._replicas() is not None:
            raise RuntimeError(
                f"table {self.kernels.store.tables[index].name!r} is replicated, and the ranks "
                "exchange only its lookups. A tied head, a penalty or a gradient hook would make "
                "them drift apart. Train such a table with torch.optim"
            )
        with self.lock:
            self.is_hidden, self.passed_over_by = False, ()
            if self.on_gradient is not None:
                self.on_gradient(None)
            self.used.add(index)
            self.gradient_of(index)
            self._own(index).add(gradient)

    @property
    def has_gradients(self) -> bool:
        return bool(self.batches) or any(each is not None for each in self.seen.values())

    def gradients(self) -> list[TableGradient]:
        """Of every table that has one."""
        self.is_hidden = False
        found = map(self.gradient_of, range(len(self.kernels.store.tables)))
        return [each.value for each in found if each is not None]

    def clear(self) -> None:
        """After a step."""
        self.batches, self.seen, self.is_hidden, self.rounds = [], {}, False, self.rounds + 1
        self.local = []

    def forget(self, batch: Batch) -> None:
        """After a step of that batch alone."""
        self.batches, self.rounds = [b for b in self.batches if b is not batch], self.rounds + 1

    def discard(self) -> None:
        """Drop every gradient, without a step."""
        with self.lock:
            is_waste = not self.was_stepped and self.has_gradients
            if self.batches or self.seen:
                self.clear()
                self.on_discard()
        if is_waste:
            self._dropped += 1
            if self._dropped >= (2 if self.passed_over_by else _UNSTEPPED_ROUNDS):
                self._warn_unstepped()

    def _warn_unstepped(self) -> None:
        self.was_stepped = True  # so that it is said once
        warnings.warn(
            f"the tables are not being trained: {self._name} has never stepped with a gradient. "
            "Call its step() after backward and before zero_grad(), or join it to the other "
            "optimizer with optim.Combined",
            RuntimeWarning,
            stacklevel=1,
        )

    def _choose(self, trained: frozenset[int], hooked: frozenset[int]) -> None:
        """A table with a hook gets a sparse gradient through autograd, for the hook to see."""
        self.trained, self.hooked = trained, hooked
        if self.recorded != trained - hooked:
            self.recorded = trained - hooked
        self.has_trained_table, self.has_hooked_table = bool(trained), bool(trained & hooked)

    def _new(self, index: int, batches: Sequence[Batch] = ()) -> GradientTensor:
        return GradientTensor.of(TableGradient(self.kernels, index, batches))

    def _own(self, index: int) -> TableGradient:
        if (tensor := self.seen.get(index)) is None:
            tensor = self.seen[index] = self._new(index)
        return tensor.value

    def _as_own(self, index: int, gradient: Tensor) -> GradientTensor:
        if isinstance(gradient, GradientTensor):
            value = gradient.value
            if (value.kernels, value.index) == (self.kernels, index):
                return gradient
            gradient = gradient.to_dense()
        own = self._new(index)
        # A host table's zeros come on the host, like its parameter.
        if gradient.shape != own.shape or not (
            own.value.is_cached or gradient.device == own.device
        ):
            raise RuntimeError(
                f"this table's gradient is {list(own.shape)} on {own.device}, got "
                f"{list(gradient.shape)} on {gradient.device}"
            )
        own.value.assign(gradient)
        return own

    def _drop_cleared_batches(self) -> None:
        kept = {b for each in self.seen.values() if each is not None for b in each.value.batches}
        self.batches = [b for b in self.batches if b in kept or not b.tables <= self.seen.keys()]

    @only_inlined
    def _accept_offers(self, anchor: Tensor) -> None:
        anchor.grad = None
        for batch in self._offered.pop(backward_id(), ()):
            self.record(batch)

    def _check_room(self, batch: Batch) -> None:
        count = len(self.batches)
        held = sum(tensor.nbytes for each in self.batches for tensor in each.tensors)
        if self.max_batches is None:
            room = total_memory(self.kernels.store.device) // _MEMORY_SHARE
            if count >= _PASSED_OVER_BATCHES and self.passed_over_by and not self.was_stepped:
                self._warn_unstepped()
            is_full = count >= _MAX_BATCHES or held + sum(t.nbytes for t in batch.tensors) > room
        else:
            is_full = count >= self.max_batches
        if is_full:
            raise RuntimeError(
                f"{self._name} holds {count} batches ({held / 2**20:,.1f} MiB) that were never "
                "stepped. Call its step() or zero_grad() after backward, or freeze the tables with "
                "requires_grad_(False). To accumulate more, give it a larger max_batches"
            )


def _doubt(store: "weakref.ref[TableStore]") -> None:
    if (found := store()) is not None:
        found.may_have_changed = True
