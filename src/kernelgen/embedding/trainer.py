"""The working half of a fused optimizer: it records batches, and applies them to the tables."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from kernelgen.embedding.batch import Batch, merge
from kernelgen.embedding.checkpoint import refuse
from kernelgen.embedding.hazards import warn_of_loss_scaling
from kernelgen.embedding.hooks import Hooks
from kernelgen.embedding.lookup import Lookups, Reader
from kernelgen.embedding.parameters import FusedTable
from kernelgen.embedding.settings import ParamGroup
from kernelgen.embedding.stand_ins import Carrier
from kernelgen.embedding.states import States
from kernelgen.embedding.update import Step, Updates
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.schedule import compile_program, kernels_of
from kernelgen.runtime.memory import total_memory

_MAX_BATCHES = 1024
_MEMORY_SHARE = 4  # recorded batches may fill a quarter of the device


class _Kernels(NamedTuple):
    updates: Updates
    hooks: Hooks | None


class Trainer:
    """What a module knows of its optimizer: forward, backward, step and zero_grad all end here."""

    def __init__(
        self,
        lookups: Lookups,
        rule: Optimizer,
        trained: frozenset[int],
        seed: int,
        in_backward: bool,
        stochastic_rounding: bool,
        max_batches: int | None,
    ) -> None:
        for kernel in kernels_of(rule):
            compile_program(rule, kernel)  # so that a faulty spec is reported now
        self.has_hooks = len(kernels_of(rule)) > 1
        self.scales_reads = "read_scale" in kernels_of(rule)
        if self.scales_reads and lookups.pooling == "max":
            raise ValueError(f'{rule.name} scales rows as they are read; pooling="max" cannot')
        self.lookups, self.rule, self.trained = lookups, rule, trained
        self.has_trained_table = bool(trained)
        self.in_backward = self._may_meet_scaler = in_backward
        self.stochastic_rounding = stochastic_rounding
        self.max_batches = max_batches
        self.groups: list[ParamGroup] = []
        self.batches: list[Batch] = []
        self.states = States(rule, lookups.layout, lookups.device, seed)
        self.carrier = Carrier(torch.zeros(1, device="cpu"))
        # Weakly here and below: in a cycle, the tables' memory would outlive their last user.
        self.carrier.gradients = partial(Trainer._gradients, weakref.proxy(self))
        with torch.inference_mode(False):
            self.anchor = torch.empty(0, device="cpu", requires_grad=True)
            self._anchor_node = get_gradient_edge(self.anchor)  # or each forward makes it anew
        self._offered: dict[int, list[Batch]] = {}
        self._prepare_device()

    def configure(self, rule: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """`rule` has the same states as before."""
        self.rule = rule
        self._forget_kernels()
        self.groups[:] = groups
        for group in groups:
            group.mirror_in(self.states.numbers)

    def follow(self, lookups: Lookups) -> None:
        """Move to where the tables now are."""
        kept = self._sound_batches()
        self.lookups = lookups
        self.states = self.states.moved(self.rule, lookups.layout, lookups.device)
        self.batches = [batch.to(lookups.device) for batch in kept]
        self._prepare_device()
        self.configure(self.rule, self.groups)

    def follow_slabs(self) -> None:
        """After some of them have changed size."""
        self._prepare_device()

    def claim(self, parameters: Sequence[nn.Parameter]) -> None:
        """Take the tables out of autograd, also after their tensors have been replaced."""
        self._forget_kernels()
        for index, parameter in enumerate(map(FusedTable.convert, parameters)):
            parameter.set_trained = partial(self._set_trained, index)
            parameter.is_trained = partial(self._is_trained, index)

    def before_lookup(self, trains: bool) -> Reader | None:
        """Sweep if that is due, and return what scales the rows, if anything does."""
        hooks = self._ready_kernels().hooks
        assert hooks is not None
        if trains:
            hooks.sweep(self.stochastic_rounding)
        return hooks.read_scales if self.scales_reads else None

    def record(self, batch: Batch) -> None:
        """Called by backward."""
        with self.lookups.lock:
            if self.batches:
                self._check_room(batch)
            elif self._may_meet_scaler:
                self._may_meet_scaler = False
                warn_of_loss_scaling()
            self.batches.append(batch)
            self.carrier.factor = None
            if self.in_backward:
                if self.lookups.monitor.mailbox.value:
                    self.lookups.check()
                self.update()

    def offer(self, batch: Batch) -> None:
        """Called by a compiled backward, which runs whole whatever autograd was asked for.

        The batch is recorded only if this pass goes on to accumulate into `compiled_anchor`.
        """
        task = torch._C._current_graph_task_id()
        self._offered.setdefault(task, []).append(batch)
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: self._offered.pop(task, None))

    def discard(self) -> None:
        self.batches = []
        self.carrier.factor = None

    def update(self) -> None:
        """Update each row once, with the sum of its recorded gradients."""
        if batches := self._sound_batches():
            self._apply(merge(batches))
        self.discard()

    def table_state(self, index: int) -> dict[str, Tensor]:
        return dict(self.states.by_table[index])

    def save_rows(self) -> dict[str, Any]:
        """The states of virtual tables, of which there are no views."""
        return {}

    def load_rows(self, saved: Mapping[str, Any]) -> None:
        """Checks all of `saved` before it changes anything."""
        refuse([f"table {name!r} is not virtual here" for name in saved])

    def _apply(self, batch: Batch) -> Tensor:
        updates, dtype = self._ready_kernels().updates, batch.gradient.dtype
        if dtype not in self._steps:
            states = self.states
            pairs = zip(self.lookups.storage, states.flats, strict=True)
            operands = [[weights, *flats] for weights, flats in pairs]
            self._steps[dtype] = updates.prepare(operands, states.numbers, states.clock, dtype)
        return self._steps[dtype](batch, self.carrier.factor, self.stochastic_rounding)

    def _forget_kernels(self) -> None:
        self._kernels: _Kernels | None = None
        self._steps: dict[torch.dtype, Step] = {}  # by the gradient's type

    def _prepare_device(self) -> None:
        self._forget_kernels()
        # None is ever dropped, since a CUDA graph may hold the addresses of its records.
        self._known_kernels: dict[tuple[Optimizer, frozenset[int]], _Kernels] = {}
        self.compiled_anchor = torch.zeros(1, device=self.lookups.device, requires_grad=True)
        accept = partial(Trainer._accept_offers, weakref.proxy(self))
        self.compiled_anchor.register_post_accumulate_grad_hook(accept)  # type: ignore[no-untyped-call]

    def _ready_kernels(self) -> _Kernels:
        for group in self.groups:
            if group.tensor_names:
                group.copy_tensors()
        if self._kernels is None:
            key = rule, trained = self.rule, self.trained
            if key not in self._known_kernels:
                hooks = Hooks(self.lookups, rule, trained, self.states) if self.has_hooks else None
                self._known_kernels[key] = _Kernels(Updates(self.lookups, rule, trained), hooks)
            self._kernels = self._known_kernels[key]
        return self._kernels

    def _accept_offers(self, anchor: Tensor) -> None:
        anchor.grad = None
        for batch in self._offered.pop(torch._C._current_graph_task_id(), ()):
            self.record(batch)

    def _gradients(self) -> list[Tensor]:
        return [batch.gradient for batch in self._sound_batches()]

    def _sound_batches(self) -> list[Batch]:
        """All but those that were looked up while the device held a fault."""
        if self.lookups.rejected:
            self.batches = [b for b in self.batches if not self.lookups.is_rejected(b.trail.call)]
        return self.batches

    def _is_trained(self, index: int) -> bool:
        return index in self.trained

    def _set_trained(self, index: int, trained: bool) -> None:
        self.trained = self.trained | {index} if trained else self.trained - {index}
        self.has_trained_table = bool(self.trained)
        self._forget_kernels()

    def _check_room(self, batch: Batch) -> None:
        count, held = len(self.batches), sum(each.nbytes for each in self.batches)
        if self.max_batches is None:
            room = total_memory(self.lookups.device) // _MEMORY_SHARE
            is_full = count >= _MAX_BATCHES or held + batch.nbytes > room
        else:
            is_full = count >= self.max_batches
        if is_full:
            raise RuntimeError(
                f"{self.rule.name} holds {count} batches ({held / 2**20:,.1f} MiB) that were never "
                "stepped. Call its step() or zero_grad() after backward, or freeze the tables with "
                "requires_grad_(False). To accumulate more, give it a larger max_batches"
            )
