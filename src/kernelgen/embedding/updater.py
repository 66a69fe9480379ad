"""The working half of a fused optimizer: applies the recorded gradients to the tables."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.batch import Batch, check_step_size
from kernelgen.embedding.gradients import update_arguments
from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.embedding.pre_lookup import read_scales, sweep
from kernelgen.embedding.recorder import Recorder
from kernelgen.embedding.table_gradient import TableGradient, keep_for, overflows, scale
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import Update
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.rules.schedule import compile_program, kernels_of
from kernelgen.runtime.loader import Kernel, bind
from kernelgen.tables.forward import Reader
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.saved_lookup import SavedLookup
from kernelgen.torch_compat import amp
from kernelgen.torch_compat.autograd import after_backward, mark_written
from kernelgen.torch_compat.tracing import only_inlined
from kernelgen.virtual.cache import Ids
from kernelgen.virtual.row_cache import RowCache

# Some tables of a step, the batch that they take their gradients from, and a factor for each table.
_Part = tuple[Batch, frozenset[int], Tensor | None]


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
        self.use_scaler(None)
        self.groups: list[ParamGroup] = []
        self.steps_begun = 0
        self.refresh: Callable[[], Callable[[], None] | None] = lambda: None  # its engine's, weakly
        self._queued: Callable[[], object] = lambda: None  # the update that a running pass holds
        if in_backward:
            amp.watch_scalers()
            # Weakly, since in a cycle the tables' memory would outlive their last user.
            recorder.on_gradient = partial(Updater._meet_gradient, weakref.proxy(self))
        if cache is not None:
            recorder.on_discard = cache.trim

    def configure(self, rule: Optimizer, groups: Sequence[ParamGroup]) -> None:
        """`rule` has the same states as before."""
        self.state.configure(rule)
        self.groups = list(groups)
        self._store.storage.kernels.clear()
        self._bind_groups()

    def use_scaler(self, scaler: GradScaler | None) -> None:
        """Those that are in use beside it now are taken to scale other losses."""
        self.scaler, self._known_scalers = scaler, amp.scalers_in_use()
        if scaler is not None:
            self._known_scalers.add(scaler)

    def follow(self) -> None:
        """After the tables have moved, or any parameter may have been replaced."""
        if self.state.layout is not self._store.storage.layout:
            self.state.follow(self._store.storage.layout)
        self.recorder.claim()
        self._bind_groups()

    def _bind_groups(self) -> None:
        parameters = self._store.parameters()
        for group in self.groups:
            group.bind(self.state.numbers, parameters)

    def before_lookup(self, trains: bool) -> Reader | None:
        """Sweep if that is due, and return what scales the rows, if anything does."""
        for group in self.groups:
            group.copy_tensors()
        store, trained = self._store, self.recorder.trained
        if trains and self.sweeps:
            fault = self.recorder.kernels.forward.faults.record(store.device).tensor
            sweep(store.storage, self.state, trained, fault)
            if self._cache is not None:  # last, since it may be left owed
                self._cache.sweep(trained, fault)
        return partial(read_scales, self.state, trained) if self.scales_reads else None

    def step(self, factor: Tensor | None = None) -> None:
        """Update each row once, with the sum of its recorded gradients times `factor`."""
        recorder = self.recorder
        if recorder.local:
            recorder.refuse_local_step()
        while self.in_backward and len(recorder.batches) > 1 and not recorder.seen:
            first = recorder.batches[0]  # each forward pass is a step of its own
            self._run(self._parts([first], factor), partial(recorder.forget, first))
        if recorder.batches or recorder.seen:
            recorder.was_stepped = recorder.was_stepped or recorder.has_gradients
            self._run(self._parts(recorder.batches, factor), recorder.clear)

    def _parts(self, batches: list[Batch], factor: Tensor | None) -> list[_Part]:
        recorder, count = self.recorder, len(self._store.tables)
        if not recorder.seen and (len(batches) == 1 or len({b.tables for b in batches}) == 1):
            batch = recorder.kernels.combine(batches)
            factors = None if factor is None else factor.expand(count).contiguous()
            return [] if batch is None else [(batch, batches[0].tables, factors)]
        gradients = recorder.gradients()
        if (stream := self._store.storage.layout.current_stream()) is not None:
            keep_for(stream, gradients)
        if factor is not None:
            scale(gradients, factor)
        # Tables that have only been scaled still share the batches. Others bring their own sums.
        unsummed = (each.batches for each in gradients if each.summed is None)
        batches = max(unsummed, key=len, default=[])
        sharing = {g.index: g for g in gradients if g.summed is None and g.batches == batches}
        parts = self._summed_part([g for g in gradients if g.index not in sharing])
        if (batch := recorder.kernels.combine(batches, [part[0] for part in parts])) is not None:
            parts.insert(0, (batch, frozenset(sharing), _factors(sharing, count)))
        return parts

    def _summed_part(self, gradients: list[TableGradient]) -> list[_Part]:
        """A batch in which each row occurs once, and its output's gradient is the row's own."""
        found = {each.index: rows for each in gradients if (rows := each.rows()) is not None}
        if not found:
            return []
        layout = self._store.storage.layout
        ids = sum(len(ids) for ids, _ in found.values())
        outputs = sum(values.numel() for _, values in found.values())
        check_step_size(ids, outputs)
        entries, start = [], 0
        for index, (own_ids, values) in found.items():
            stop = start + values.numel()
            starts = torch.arange(start, stop, layout.tables[index].dim, device=layout.device)
            entries.append((own_ids + layout.first_keys[index]) << 32 | starts)
            start = stop
        faults = self.recorder.kernels.forward.faults.record(layout.device)
        saved = SavedLookup(layout, faults, 0, torch.cat(entries))
        batch = Batch.of(saved, torch.cat([values.reshape(-1) for _, values in found.values()]))
        if self._cache is None:
            batch.ordered = saved.entries
        else:  # its keys are made anew, once its rows are resident
            by_table = {at: ids for at, (ids, _) in found.items()}
            saved.ids, batch.is_merged = Ids.copy_of(by_table), True
            if counted := {g.index: g.occurrences for g in gradients if g.occurrences is not None}:
                batch.occurrences = torch.cat(
                    [counted.get(at, torch.ones_like(ids)) for at, ids in by_table.items()]
                )
        return [(batch, frozenset(found), None)]

    def _run(self, parts: list[_Part], forget_gradients: Callable[[], None]) -> None:
        if not parts:
            forget_gradients()
            if not self.recorder.batches:
                self.recorder.on_discard()
        elif self._cache is None:
            self._apply(parts, forget_gradients)
        else:
            update = partial(
                self._apply_admitted if self._cache.screens else self._apply,
                parts,
                forget_gradients,
            )
            self._cache.step(update, parts[0][0].saved.entries.numel())

    def _apply_admitted(self, parts: list[_Part], forget_gradients: Callable[[], None]) -> bool:
        """`_apply`, without the ids that have not been seen often enough to get a row."""
        assert self._cache is not None
        admitted = []
        try:
            for batch, tables, factors in parts:
                saved = batch.saved
                entries = self._cache.screen(saved, batch.occurrences, tables, self.recorder.rounds)
                screened = replace(batch, saved=replace(saved, entries=entries), ordered=None)
                admitted.append((screened, tables, factors))
            return self._apply(admitted, forget_gradients)
        except BaseException:
            self._cache.drop_unborn()
            raise

    def _apply(self, parts: list[_Part], forget_gradients: Callable[[], None]) -> bool:
        """One step. An exception leaves either none of it, or all of it with no gradient waiting.

        Returns whether the gradients of other steps still wait.
        """
        for group in self.groups:
            if group.tensor_names:
                group.copy_tensors()
        for number in range(1, len(parts)):  # so that nothing is compiled after the first launch
            self._kernels(parts[number], number)
        if used := self.recorder.used:  # so that a graph which saved one of them refuses to run
            parameters = self._store.parameters()
            mark_written(tuple(parameters[at] for _, tables, _ in parts for at in tables & used))
            used.difference_update(*(tables for _, tables, _ in parts))
        self.steps_begun += 1
        marked: dict[int, object] = {}
        try:
            self._launch(parts, (), marked)
            forget_gradients()
        except BaseException:
            if self.steps_begun in (receipts := self.state.receipts.view(-1).tolist()):
                try:
                    self._launch(parts, receipts, marked)
                finally:
                    forget_gradients()
            raise
        return bool(self.recorder.batches)

    def _launch(
        self, parts: list[_Part], receipts: Sequence[int], marked: dict[int, object]
    ) -> None:
        """Run each kernel whose receipt does not show this step, and tell the cache of its rows."""
        ticket, row_ids, launches = self.steps_begun, self._store.storage.row_ids, 0
        for number, part in enumerate(parts):
            batch, tables, factors = part
            saved, entries = batch.saved, batch.sorted_entries()
            for group, kernel in enumerate(self._kernels(part, number)):
                if not receipts or receipts[launches] != ticket:
                    (kernel if saved.winners is None else partial(kernel, winners=saved.winners))(
                        entries=entries,
                        routes=saved.routes,
                        gradient=batch.gradient,
                        factors=factors,
                        row_ids=row_ids[group],
                        stochastic=self.state.stochastic_rounding,
                        ticket=ticket,
                    )
                launches += 1
            if self._cache is not None and number not in marked:
                # One statement, so that no exception can come between the launch and its note.
                marked[number] = self._cache.mark(entries, tables, saved.faults.tensor)

    def _kernels(self, part: _Part, number: int) -> list[Kernel]:
        """For each group of tables. The first kernel of a step's first part counts the step."""
        storage, (batch, tables, _) = self._store.storage, part
        key = tables, batch.gradient.dtype, batch.saved.winners is None, batch.saved.faults, number
        kernels: list[Kernel] | None = storage.kernels.get(key)
        if kernels is None:
            layout, state = storage.layout, self.state
            gradient, is_max = DType.parse(batch.gradient.dtype), batch.saved.winners is not None
            kernels = storage.kernels[key] = [
                bind(
                    Update(state.rule, DType.parse(group.dtype), gradient, is_max),
                    layout.device,
                    "update",
                    weights=storage.flats[at],
                    **state.kernel_arguments(state.flats[at]),
                    **update_arguments(layout, group, tables),
                    receipt=state.receipts[number * len(layout.groups) + at],
                    fault=batch.saved.faults.tensor,
                    advance=int(number == at == 0),
                )
                for at, group in enumerate(layout.groups)
            ]
        return kernels

    def _meet_gradient(self, batch: Batch | None) -> None:
        if self.recorder.batches and self._queued() is None:  # a pass failed before its update
            self.recorder.clear()
        if self._meets_another_scaler():
            raise RuntimeError(
                "a GradScaler is in use that is not their scaler, so tables that are updated "
                "in backward would be trained on its scaled gradient. Give it to their "
                "optimizer or adapter as scaler=, or leave in_backward off. If it never scales "
                "their loss, pass scaler=GradScaler(enabled=False)"
            )
        if batch is not None:
            batch.saved.faults.poll()
        # Not at once, since the rest of this pass may read the rows, or add to their gradient.
        self._queued = weakref.ref(callback := partial(self._step_in_backward))
        after_backward(callback)

    def _meets_another_scaler(self) -> bool:
        """A copy of the optimizer has a copy of the scaler, which no loop uses."""
        if self.scaler is None:
            return amp.is_scaler_in_use()
        known = () if amp.current_scale(self.scaler) is None else self._known_scalers
        return self.scaler.is_enabled() and amp.is_scaler_in_use(besides=known)

    @only_inlined
    def _step_in_backward(self) -> None:
        recorder = self.recorder
        with recorder.lock:
            if self._store.may_have_changed and (refresh := self.refresh()):
                refresh()
            loss_scale = None if self.scaler is None else amp.current_scale(self.scaler)
            if self.scaler is None or loss_scale is None:
                return self.step()
            device, gradients = self._store.device, recorder.gradients() if recorder.seen else []
            overflowed = overflows(recorder.batches, gradients, device)
            amp.report_overflow(self.scaler, self, overflowed)
            if overflowed.item():
                recorder.was_stepped = True
                return recorder.discard()
            self.step(loss_scale.double().reciprocal().to(device, torch.float32).reshape(()))


def _factors(gradients: dict[int, TableGradient], count: int) -> Tensor | None:
    """By a table's index. Those of other tables are never read."""
    own = {index: each.factor for index, each in gradients.items() if each.factor is not None}
    if not own:
        return None
    first = next(iter(own.values()))
    if len(own) == len(gradients) and all(factor is first for factor in own.values()):
        return first.expand(count).contiguous()
    one = torch.ones_like(first)
    return torch.stack([own.get(index, one) for index in range(count)])
