"""Tries a few steps of an optimizer. Each starts from what the kernels left, so errors add none."""

import inspect
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.dense import trains_dense_tensors
from kernelgen.genscript.rules.expressions import Kind
from kernelgen.genscript.rules.model import Optimizer, Setting
from kernelgen.optim import FusedOptimizer, from_spec
from kernelgen.optim.groups import field_names
from kernelgen.runtime.loader import torch_dtype
from kernelgen.tables.table import Table
from kernelgen.testing.comparing import Arguments, Results, compare
from kernelgen.testing.guarding import Guard
from kernelgen.testing.report import Mistake
from kernelgen.testing.subjects import Options, Subject, Trial, describe, draw, telling_number

SHAPES = ((5, 33), (67, 1), (3, 260))
STEPS = 4
_WEIGHT_SIZE = 2.0**-5  # so that a small step is not lost beside the weights


def optimizer_subject(declared: Optimizer, options: Options) -> Subject:
    """The defaults are tried in every type, and each change of one switch in the first."""
    if options.cases:
        raise TypeError("an optimizer takes no cases. Give its fields as inputs={...}")
    subject = Subject(declared.name)
    every = field_names(declared)
    varied = {*_taken_by(options.reference, every), *options.inputs}
    varied |= {s.name for s in declared.hyper_parameters if s.is_on and s.default is None}
    if kept := [name for name in every if name not in varied]:
        subject.not_checked.append(
            f"any {' or '.join(kept)} but the default, as the reference has no such parameter"
        )
    usual, *changed = _forms(declared, varied)
    tried = [(usual, each) for each in options.dtypes] + [(x, options.dtypes[0]) for x in changed]
    trials = {}
    for drawn, dtype in tried:
        fields = options.applied_to(drawn, drawn)
        for shape in SHAPES:
            weights = draw(shape, torch_dtype(dtype)) * _WEIGHT_SIZE
            steps = _Steps(declared, fields, weights, options)
            trials[describe(declared.name, {"table": weights, **fields})] = steps.on_table
            if trains_dense_tensors(declared):
                trials[describe(declared.name, {"parameter": weights, **fields})] = steps.on_dense
    subject.trials += [Trial(label, run) for label, run in trials.items()]
    optional = (each.name for each in declared.settings if each.is_optional)
    if len(varied & {*optional, *(each.name for each in declared.switches)}) > 1:
        subject.not_checked.append("two switches changed at once, unless `inputs` sets one")
    if hasattr(declared.rule, "read_scale"):
        subject.not_checked.append("what read_scale does to a lookup")
    if hasattr(declared.rule, "sweep"):
        subject.not_checked.append(f"a sweep that is due only after step {STEPS}")
    return subject


def _taken_by(reference: Callable[..., Any], names: Iterable[str]) -> list[str]:
    taken = inspect.signature(reference).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return [name for name in names if takes_all or name in taken]


def _forms(declared: Optimizer, varied: Container[str]) -> Iterator[dict[str, Any]]:
    settings = [each for each in declared.hyper_parameters if each.name in varied]
    usual: dict[str, Any] = {each.name: each.default for each in declared.hyper_parameters}
    usual |= {each.name: _number(each) for each in settings if each.is_on}
    usual |= {each.name: each.value for each in declared.switches}
    yield usual
    for setting in settings:
        if setting.is_optional:
            yield usual | {setting.name: None if setting.is_on else _number(setting)}
    for switch in (each for each in declared.switches if each.name in varied):
        values = list(type(switch.value)) if isinstance(switch.value, Enum) else [False, True]
        yield from (usual | {switch.name: each} for each in values if each != switch.value)


def _number(setting: Setting) -> float | None:
    number = telling_number(setting.default, int if setting.kind is Kind.INT else float)
    fits = number >= setting.least and (setting.below is None or number < setting.below)
    return number if fits else setting.least if setting.default is None else setting.default


@dataclass(frozen=True)
class _Steps:
    declared: Optimizer
    fields: Arguments
    weights: Tensor
    options: Options

    def on_table(self, guard: Guard) -> int:
        """Each row is a bag of its own, so every row is updated, by its own gradient."""
        (rows, width), device = self.weights.shape, guard.device
        bags = EmbeddingBags([Table(rows, width, dtype=self.weights.dtype)], device=device)
        bags.weights[0].copy_(self.weights)
        optimizer = self._optimizer(bags)
        offsets = torch.arange(rows + 1, device=device)
        for step in range(1, STEPS + 1):
            gradient = draw(self.weights.shape, self.weights.dtype)
            before = _copied({"w": bags.weights[0], **self._states(optimizer.table_state(0))})
            pooled = bags(offsets[:-1], offsets)
            pooled.backward(gradient.to(pooled))
            optimizer.step()
            bags.check()
            after = {"the weight": bags.weights[0], **self._states(optimizer.table_state(0))}
            self._compare(step, after, before | {"g": gradient}, dense=False)
        guard.verify()
        return 0

    def on_dense(self, guard: Guard) -> int:
        parameter = guard.copy_of(self.weights, "the parameter", is_written=True).requires_grad_()
        optimizer, shape = self._optimizer([parameter]), self.weights.shape
        states = {
            each.name: torch.full(shape[:1] if each.is_per_row else shape, each.start).to(
                torch_dtype(each.dtype(DType.parse(parameter.dtype)))
            )
            for each in optimizer.rule.states
        }
        for step in range(1, STEPS + 1):
            parameter.grad = guard.copy_of(draw(shape, parameter.dtype), "the gradient")
            before = _copied({"w": parameter, "g": parameter.grad, **self._states(states)})
            optimizer.step()
            states = {name: optimizer.state[parameter][name] for name in states}
            self._compare(step, {"the weight": parameter, **self._states(states)}, before, True)
        guard.verify()
        return 0

    def _optimizer(self, trained: EmbeddingBags | list[Tensor]) -> FusedOptimizer:
        return from_spec(self.declared.rule)(trained, stochastic_rounding=False, **self.fields)

    def _states(self, states: Results) -> Results:
        """One that is per row is a column, so that it broadcasts as it does in the spec."""
        return {f"state {name}": x[:, None] if x.ndim == 1 else x for name, x in states.items()}

    def _compare(self, step: int, after: Results, before: Results, dense: bool) -> None:
        reference = partial(self._reference, {**self.fields, "step": step, "dense": dense})
        try:
            compare(after, reference, before, self.options.tolerance)
        except Mistake as mistake:
            raise Mistake(f"after step {step}, {mistake}") from None

    def _reference(self, offered: Arguments, before: Arguments) -> Results:
        names = {key: key.removeprefix("state ") for key in before if key.startswith("state ")}
        state = {name: before[key] for key, name in names.items()}
        named = {name: offered[name] for name in _taken_by(self.options.reference, offered)}
        weights = self.options.reference(before["w"], before["g"], state, **named)
        if weights is None:
            raise TypeError("an optimizer's reference must return the new weights")
        after = {key: torch.as_tensor(state[name]) for key, name in names.items()}
        return {"the weight": torch.as_tensor(weights)} | {
            key: each.expand_as(before[key]) for key, each in after.items()
        }


def _copied(tensors: Results) -> Results:
    return {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}
