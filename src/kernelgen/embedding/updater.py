"""The working half of a fused optimizer: applies the recorded gradients to the tables."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.batch import Batch
from kernelgen.embedding.gradients import update_arguments
from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.embedding.pre_lookup import read_scales, sweep
from kernelgen.embedding.recorder import Recorder
from kernelgen.embedding.table_gradient import TableGradient, overflows, scale
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import MAX_IDS, MAX_OUTPUT, Update
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.schedule import compile_program, kernels_of
from kernelgen.runtime.loader import Kernel, bind
from kernelgen.tables.forward import Reader, too_large
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.torch_compat import amp
from kernelgen.torch_compat.autograd import after_backward, mark_written
from kernelgen.virtual.row_cache import RowCache


class _Part(NamedTuple):
    """Some tables of a step, and the batch that they take their gradients from."""

    batch: Batch
    tables: frozenset[int]
    factors: Tensor | None


class Updater:
    def __init__(
        self,
        recorder: Recorder,
        state: OptimizerState,
        cache: RowCache | None,
        in_backward: bool,
    ) -> None:
        rule, self._store = state.rule, recorder.kernels.store
        for kernel in kernels_of(rule):
            compile_program(rule, kernel)  # so that a faulty spec is reported now
        self.sweeps, self.scales_reads = (
            "sweep" in kernels_of(rule),
            "read_scale" in kernels_of(rule),
        )
        self.acts_before_lookup = self.sweeps or self.scales_reads
        if self.scales_reads and recorder.kernels.forward.pooling == "max":
            raise ValueError(f'{rule.name} scales rows as they are read; pooling="max" cannot')
        self.recorder, self.state, self._cache = recorder, state, cache
        self.in_backward = in_backward
        self.scaler: GradScaler | None = None
        self.groups: list[ParamGroup] = []
        self.steps_begun = 0
        self._marked: dict[int, None] = {}
        self._queued: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()  # by running passes
        if in_backward:
            amp.watch_scalers()
        if in_backward or cache is not None:
            # Weakly, since in a cycle the tables' memory would outlive their last user.
            recorder.on_gradient = partial(Updater._meet_gradient, weakref.proxy(self))
        if cache is not None:
            recorder.on_discard = cache.release

    def configure(self, rule: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """`rule` has the same states as before."""
        self.state.configure(rule)
        self.groups = list(groups)
        self._store.storage.kernels.clear()
        parameters = self._store.parameters()
        for group in groups:
            group.bind(self.state.numbers, parameters)

    def follow(self) -> None:
        """After the tables have moved, or any parameter may have been replaced."""
        if self.state.layout is not self._store.storage.layout:
            self.state.follow(self._store.storage.layout)
        self.recorder.claim()
        parameters = self._store.parameters()
        for group in self.groups:
            group.bind(self.state.numbers, parameters)

    def before_lookup(self, trains: bool) -> Reader | None:
        """Sweep if that is due, and return what scales the rows, if anything does."""
        self._copy_tensor_settings()
        store, trained = self._store, self.recorder.trained
        if trains and self.sweeps:
            fault = self.recorder.kernels.forward.faults.record(store.device).tensor
            if self._cache is not None:
                self._cache.sweep(trained, fault)
            sweep(store.storage, self.state, trained, fault)
        return partial(read_scales, self.state, trained) if self.scales_reads else None

    def step(self, factor: Tensor | None = None) -> None:
        """Update each row once, with the sum of its recorded gradients times `factor`."""
        self.recorder.was_stepped = True
        if self._cache is None:
            self._step(factor)
        else:
            self._cache.exclusively(self._step, factor)

    def _step(self, factor: Tensor | None) -> None:
        recorder = self.recorder
        while self.in_backward and len(recorder.batches) > 1 and not recorder.seen:
            first = recorder.batches[0]  # each forward pass is a step of its own
            self._apply(self._parts([first], factor), partial(_forget, recorder.batches, first))
        self._apply(self._parts(recorder.batches, factor), recorder.clear)

    def _parts(self, batches: list[Batch], factor: Tensor | None) -> list[_Part]:
        recorder, count = self.recorder, len(self._store.tables)
        if not recorder.seen and (len(batches) < 2 or len({b.tables for b in batches}) == 1):
            batch = recorder.kernels.combine(batches)
            factors = None if factor is None else factor.repeat(count)
            return [] if batch is None else [_Part(batch, batches[0].tables, factors)]
        gradients = recorder.gradients()
        if factor is not None:
            scale(gradients, factor)
        # Tables that have only been scaled still share the batches. Others bring their own sums.
        batches = max(
            (each.batches for each in gradients if each.summed is None), key=len, default=[]
        )
        sharing = {g.index: g for g in gradients if g.summed is None and g.batches == batches}
        parts = []
        if (batch := recorder.kernels.combine(batches)) is not None:
            parts.append(_Part(batch, frozenset(sharing), _factors(sharing, count)))
        return parts + self._summed_part([g for g in gradients if g.index not in sharing])

    def _summed_part(self, gradients: list[TableGradient]) -> list[_Part]:
        """A batch in which each row occurs once, and its output's gradient is the row's own."""
        layout = self._store.storage.layout
        found = {each.index: rows for each in gradients if (rows := each.rows()) is not None}
        if not found:
            return []
        ids = sum(len(ids) for ids, _ in found.values())
        outputs = sum(values.numel() for _, values in found.values())
        if ids > MAX_IDS or outputs > MAX_OUTPUT:
            raise too_large(ids, outputs)
        entries, start = [], 0
        for index, (rows, values) in found.items():
            stop = start + values.numel()
            starts = torch.arange(start, stop, layout.tables[index].dim, device=layout.device)
            entries.append((rows + layout.first_keys[index]) << 32 | starts)
            start = stop
        faults = self.recorder.kernels.forward.faults.record(layout.device)
        saved = SavedLookup(layout, faults, 0, torch.cat(entries))
        batch = Batch.of(saved, torch.cat([values.reshape(-1) for _, values in found.values()]))
        batch.ordered = saved.entries
        return [_Part(batch, frozenset(found), None)]

    def _apply(self, parts: list[_Part], forget_gradients: Callable[[], None]) -> None:
        """One step. An exception leaves either none of it, or all of it with no gradient waiting."""
        if not parts:
            forget_gradients()
            return None if self.recorder.batches else self.recorder.on_discard()
        self._copy_tensor_settings()
        if self._cache is not None:
            self._cache.make_ready()
        if used := self.recorder.used:  # so that a graph which saved one of them refuses to run
            parameters = self._store.parameters()
            mark_written(tuple(parameters[at] for part in parts for at in part.tables & used))
            used.difference_update(*(part.tables for part in parts))
        self.steps_begun += 1
        self._marked = {}
        try:
            self._launch(parts, receipts=())
            forget_gradients()
        except BaseException:
            if self.steps_begun in (receipts := self.state.receipts.view(-1).tolist()):
                try:
                    self._launch(parts, receipts)
                finally:
                    forget_gradients()
            raise
        if self._cache is not None:
            self._cache.after_step(is_last=not self.recorder.batches)

    def _launch(self, parts: list[_Part], receipts: Sequence[int]) -> None:
        """Run each kernel whose receipt does not show this step. All that can fail comes first."""
        ticket, row_ids = self.steps_begun, self._store.storage.row_ids
        ready = [
            (self._kernels(part, number), part.batch.kernel_arguments(), part.factors)
            for number, part in enumerate(parts)
        ]
        for number, (kernels, arguments, factors) in enumerate(ready):
            for group, kernel in enumerate(kernels):
                if not receipts or receipts[number * len(kernels) + group] != ticket:
                    kernel(
                        **arguments,
                        factors=factors,
                        row_ids=row_ids[group],
                        stochastic=self.state.stochastic_rounding,
                        ticket=ticket,
                    )
        for number, (batch, tables, _) in enumerate(parts if self._cache is not None else ()):
            if self._cache is not None and number not in self._marked:
                fault = batch.saved.faults.tensor
                self._marked[number] = self._cache.mark_updated(
                    batch.sorted_entries(), tables, fault
                )

    def _kernels(self, part: _Part, number: int) -> list[Kernel]:
        """For each group of tables. The first kernel of a step's first part counts the step."""
        storage, state, batch = self._store.storage, self.state, part.batch
        is_max = batch.saved.winners is not None
        key = part.tables, batch.gradient.dtype, is_max, number
        if key not in storage.kernels:
            layout, gradient = storage.layout, DType.parse(batch.gradient.dtype)
            storage.kernels[key] = [
                bind(
                    Update(state.rule, DType.parse(group.dtype), gradient, is_max),
                    layout.device,
                    "update",
                    weights=storage.flats[at],
                    **state.kernel_arguments(state.flats[at]),
                    **update_arguments(layout, group, part.tables),
                    receipt=state.receipts[number * len(layout.groups) + at],
                    advance=int(number == at == 0),
                )
                for at, group in enumerate(layout.groups)
            ]
        kernels: list[Kernel] = storage.kernels[key]
        return kernels

    def _meet_gradient(self, batch: Batch | None) -> None:
        if self.in_backward:
            if self.recorder.batches and not self._queued:  # a pass failed before its update
                self.recorder.clear()
            if self.scaler is None and amp.is_scaler_in_use():
                raise RuntimeError(
                    "a GradScaler is in use, and tables that are updated in backward would be "
                    "trained on its scaled gradient. Give it to their optimizer or adapter as "
                    "scaler=, or leave in_backward off. If it never scales their loss, pass "
                    "scaler=GradScaler(enabled=False)"
                )
            if batch is not None:
                batch.saved.faults.poll()
            # Not at once, since the rest of this pass may read the rows, or add to their gradient.
            self._queued.add(callback := partial(self._step_in_backward))
            after_backward(callback)
        if batch is not None and self._cache is not None:
            self._cache.hold(batch.saved)

    def _step_in_backward(self) -> None:
        recorder, device = self.recorder, self._store.device
        with recorder.lock:
            loss_scale = None if self.scaler is None else amp.current_scale(self.scaler)
            if self.scaler is None or loss_scale is None:
                return self.step()
            gradients = recorder.gradients() if recorder.seen else []
            overflowed = overflows(recorder.batches, gradients, device)
            amp.report_overflow(self.scaler, self, overflowed)
            if overflowed.item():
                recorder.was_stepped = True
                return recorder.discard()
            self.step(loss_scale.double().reciprocal().to(device, torch.float32).reshape(()))

    def _copy_tensor_settings(self) -> None:
        for group in self.groups:
            if group.tensor_names:
                group.copy_tensors()


def _forget(batches: list[Batch], batch: Batch) -> None:
    if batch in batches:
        batches.remove(batch)


def _factors(gradients: dict[int, TableGradient], count: int) -> Tensor | None:
    """By a table's index. Those of other tables are never read."""
    own = {index: each.factor for index, each in gradients.items() if each.factor is not None}
    if not own:
        return None
    first = next(iter(own.values()))
    if len(own) == len(gradients) and all(factor is first for factor in own.values()):
        return first.repeat(count)
    one = torch.ones_like(first)
    return torch.stack([own.get(index, one) for index in range(count)])
