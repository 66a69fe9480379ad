"""The `torch.optim.Optimizer` that any spec becomes."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from operator import is_not
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.embedding.recorder import Recorder
from kernelgen.embedding.updater import Updater
from kernelgen.genscript import spec
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim import checkpoint, passing_over
from kernelgen.runtime.checks import integer
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names, wrong_shapes
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.torch_compat.optimizers import BareOptimizer
from kernelgen.torch_compat.storage import with_own_storage
from kernelgen.torch_compat.tracing import is_tracing, never_compiled, only_inlined, refuse_tracing
from kernelgen.virtual import commit_dicts, state_dicts
from kernelgen.virtual.rows.virtual import VirtualRows


class FusedOptimizer(BareOptimizer):
    """Trains a module's tables, updating only the rows that each batch touched.

    Args:
        bags: the module. An optimizer that was attached to it before is replaced.
        in_backward: update at the end of backward, and not in `step()`.
        scaler: with `in_backward`, the `GradScaler` that scales the loss.
        stochastic_rounding: round fp16 and bf16 results at random, so that small steps add up.
        seed: of that rounding. By default it is drawn from torch's generator.
        state_dtypes: a type for some states, by name, in place of the derived one.
        per_table: for some tables, by index or name, numbers of their own. Each gets a param group.
        max_batches: how many may wait for a step. By default 1,024, or a quarter of the memory.
        fields: the spec's own fields, such as `lr`.
    """

    declared: ClassVar[Optimizer]

    def __init__(
        self,
        bags: EmbeddingBags,
        lr: float | Tensor | None = None,
        *,
        in_backward: bool = False,
        scaler: GradScaler | None = None,
        stochastic_rounding: bool = True,
        seed: int | None = None,
        state_dtypes: Mapping[str, torch.dtype | str] | None = None,
        per_table: Mapping[int | str, Mapping[str, Any]] | None = None,
        max_batches: int | None = None,
        **fields: Any,
    ) -> None:
        if not isinstance(bags, EmbeddingBags):
            raise TypeError(f"a fused optimizer takes an EmbeddingBags, got {type(bags).__name__}")
        if max_batches is not None:
            max_batches = integer("max_batches", max_batches, least=1)
        self.bags, engine = bags, bags.engine
        defaults = self._numbers_from(fields if lr is None else {"lr": lr, **fields})
        rule = self.declared.configured(fields | defaults, state_dtypes or {})
        groups = self._checked_groups(rule, self._split(defaults, per_table or {}))
        engine.refuse_sharding()
        engine.refresh()
        with torch.inference_mode(False):
            layout = engine.store.storage.layout
            state = OptimizerState(rule, layout, _as_seed(seed), stochastic_rounding)
        recorder = Recorder(engine.kernels, engine.lock, rule.name, max_batches)
        self.updater = Updater(recorder, state, engine.cache, in_backward)
        self.scaler = scaler
        engine.attach(self.updater)
        self._configure(rule, groups)
        self.initialise(defaults)
        passing_over.install()

    @property
    def rule(self) -> Optimizer:
        """The spec, with its switches and its states' types as they were chosen."""
        return self.updater.state.rule

    @property
    def scaler(self) -> GradScaler | None:
        """The one by which an update in backward unscales its gradient, and skips an overflow."""
        return self.updater.scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler | None) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
        if scaler is not None and not self.updater.in_backward:
            raise ValueError(
                "scaler is for in_backward=True. Otherwise call scaler.step(optimizer)"
            )
        self.updater.use_scaler(scaler)

    @property
    def step_count(self) -> int:
        """The number of updates so far. Reading it waits for the device."""
        return int(self.updater.state.clock[0])

    @step_count.setter
    def step_count(self, count: int) -> None:
        state = self.updater.state
        state.clock[0] = state.host_step = integer("step_count", count)

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:  # type: ignore[override]
        """By parameter, as in torch's optimizers. The dicts are copies, the tensors views."""
        self._finish_owed()
        parameters, progress = self.bags.engine.store.parameters(), self.updater.state.progress()
        return {
            parameter: {**self.table_state(index), **checkpoint.progress_entries(progress[index])}
            for index, parameter in enumerate(parameters)
        }

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """A writable view of each state of a table, given its index or name."""
        self._finish_owed()
        index, state, cache = (
            self.bags.table_index(table),
            self.updater.state,
            self.bags.engine.cache,
        )
        if cache is None or index not in cache.tables:
            return state.of_rows(index) | state.table_wide(index)
        if index in cache.host:
            return cache.row_states(index) | state.table_wide(index)
        return _TableWideStates(state.table_wide(index))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("a fused optimizer trains its tables only; use another for the rest")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' gradients. A step has already dropped those that it applied."""
        self.updater.recorder.discard()

    def has_gradients(self) -> bool:
        return self.updater.recorder.has_gradients

    def update(self) -> None:
        return self._update_under_tracer() if is_tracing() else self._update()

    @never_compiled
    def _update_under_tracer(self) -> None:
        refuse_tracing("a fused optimizer's step")
        self._update()

    @only_inlined
    def _update(self) -> None:
        engine, updater, groups = self.bags.engine, self.updater, self.param_groups
        if engine.updater is not updater:
            raise RuntimeError("another optimizer has been attached to these tables since this one")
        if len(groups) != len(updater.groups) or any(map(is_not, groups, updater.groups)):
            self._configure(self.rule, self._checked_groups(self.rule, groups))
        with engine.lock:
            if engine.store.may_have_changed:
                engine.refresh()
            if not engine.store.storage.is_on_host:  # there a lookup raises its own faults
                engine.forward_pass.faults.poll()
            updater.step()

    def checkpoint(self) -> dict[str, Any]:
        """States are views, as in torch's own optimizers."""
        self.bags.check()
        with self.bags.engine.lock:
            own, virtual, groups = self.state, self._virtual_tables(), []
            commits = commit_dicts.save(self.bags.engine.cache)
            state: dict[int, dict[str, Any]] = {}
            for group in self.updater.groups:
                keys = list(range(len(state), len(state) + len(group["params"])))
                numbers = {name: checkpoint.plain(value) for name, value in group.items()}
                groups.append(deepcopy(numbers | {"params": keys}))
                for key, name, parameter in zip(
                    keys, group["tables"], group["params"], strict=True
                ):
                    state[key] = {
                        field: with_own_storage(value) if isinstance(value, Tensor) else value
                        for field, value in own[parameter].items()
                    }
                    if name in commits:
                        state[key][checkpoint.COMMIT] = commits[name]
                    elif name in virtual:
                        state[key][checkpoint.ROWS] = state_dicts.save_states(virtual[name])
        return {"format": checkpoint.FORMAT, "state": state, "param_groups": groups}

    def restore(self, state_dict: dict[str, Any]) -> None:
        """Take over a checkpoint's states and hyper-parameters: all of them, or none."""
        self.checked_load(state_dict)()

    def checked_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Raises unless the checkpoint fits. Changes nothing until the result is called."""
        self.bags.check()
        saved, state = checkpoint.parse(state_dict), self.updater.state
        if saved.rule["optimizer"] != self.rule.name:
            refuse_checkpoint([f"it is of {saved.rule['optimizer']}, not {self.rule.name}"])
        names = [str(table.name) for table in self.bags.tables]
        grouped = [table for group in saved.groups for table in group.get("tables", ())]
        # torch's checkpoint tools leave out the state of a parameter that is frozen.
        trained = self.updater.recorder.trained
        loaded = [name for at, name in enumerate(names) if name in saved.states or at in trained]
        for listed, own in ((grouped, names), (saved.states, loaded), (saved.progress, loaded)):
            if sorted(listed) != sorted(own):
                refuse_checkpoint([f"it has the tables {sorted(listed)}, not {sorted(own)}"])
        views, values = (
            _flat({name: self.table_state(name) for name in loaded}),
            _flat(saved.states),
        )
        shapes = {key: tuple(view.shape) for key, view in views.items()}
        refuse_checkpoint(wrong_names(views, values) + wrong_shapes(shapes, values))
        virtual = [rows for name, rows in self._virtual_tables().items() if name in loaded]
        virtual = [rows for rows in virtual if rows.name not in saved.commits]
        state_dicts.check_states(virtual, saved.rows)
        for rows in virtual:
            rows.check_writable()
        check_out = commit_dicts.checked_load(self.bags.engine.cache, saved.commits, self.zero_grad)
        rule = self.rule.configured({**saved.groups[0], **saved.rule.get("switches", {})}, {})
        groups = self._checked_groups(rule, saved.groups)
        for name, progress in saved.progress.items():
            wide = state.table_wide(self.bags.table_index(name))
            progress["states"] = {each: float(saved.states[name][each]) for each in wide}
        earlier = self.updater.groups

        def load_tensors() -> None:
            for key, view in views.items():
                view.copy_(values[key])
            state.resume({self.bags.table_index(name): p for name, p in saved.progress.items()})
            state.stochastic_rounding = bool(saved.rule["stochastic_rounding"])
            for group, old in zip(groups, earlier, strict=False):
                group.keep_tensors_of(old)
            self._configure(rule, groups)

        def load_rows() -> None:
            for rows in virtual:
                state_dicts.load_states(rows, saved.rows[rows.name])

        @uninterrupted
        def load() -> None:
            with self.bags.engine.lock, torch.no_grad():
                check_out()
                state_dicts.load_together(virtual, load_rows, load_tensors)

        return load

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy trains a copy of the module. Gradients that wait for a step are left behind."""
        if self.bags.engine.updater is not self.updater:
            raise RuntimeError("an optimizer that has been replaced cannot be copied")
        overridden = set(self.rule.states) - set(self.declared.states)
        options = self.defaults | {
            "in_backward": self.updater.in_backward,
            "scaler": self.scaler,
            "max_batches": self.updater.recorder.max_batches,
            "seed": self.updater.state.progress()[0]["seed"],
            "state_dtypes": {state.name: str(state.declared_dtype) for state in overridden},
        }
        return rebuild, (self.declared.rule, self.bags, options, self.checkpoint())

    def _finish_owed(self) -> None:
        """A sweep that was cut short has yet to set its states."""
        if (cache := self.bags.engine.cache) is not None and cache.turns.owed:
            cache.make_ready()

    def _virtual_tables(self) -> dict[str, VirtualRows]:
        cache = self.bags.engine.cache
        return {rows.name: rows for rows in cache.virtual.values()} if cache else {}

    def _numbers_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        settings = self.declared.hyper_parameters
        self._check_names(fields)
        values = {each.name: fields.get(each.name, each.default) for each in settings}
        for setting in settings:
            if values[setting.name] is None and not setting.is_optional:
                raise TypeError(f"{self.declared.name} needs a value for {setting.name!r}")
        return values

    def _check_names(self, fields: Mapping[str, Any]) -> None:
        declared = self.declared
        names = [each.name for each in declared.hyper_parameters]
        names += [each.name for each in declared.switches]
        if unknown := [name for name in fields if name not in names]:
            known = ", ".join(names)
            raise TypeError(f"{declared.name} has no option {unknown[0]!r}; it has {known}")

    def _split(
        self, defaults: dict[str, Any], per_table: Mapping[int | str, Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """A group for the tables that take the defaults, if any do, then one for each other."""
        rest, groups = dict.fromkeys(table.name for table in self.bags.tables), []
        for table, numbers in per_table.items():
            self._check_names(numbers)
            name = self.bags.tables[self.bags.table_index(table)].name
            if name not in rest:
                raise ValueError(f"per_table names {name!r} twice")
            del rest[name]
            groups.append({**defaults, **numbers, "tables": [name]})
        return [{**defaults, "tables": [*rest]}, *groups] if rest else groups

    def _checked_groups(
        self, rule: Optimizer, groups: Sequence[Mapping[str, Any]]
    ) -> list[ParamGroup]:
        rows = ([*map(self.bags.table_index, group["tables"])] for group in groups)
        return [ParamGroup(group, rule, own) for group, own in zip(groups, rows, strict=True)]

    def _configure(self, rule: Optimizer, groups: list[ParamGroup]) -> None:
        for group in groups:
            group[checkpoint.RULE] = checkpoint.describe(
                rule, self.updater.state.stochastic_rounding
            )
        self.updater.configure(rule, groups)
        vars(self).setdefault("param_groups", [])[:] = groups


class _TableWideStates(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise KeyError(
            f"a virtual table has no view of {name!r}. Each row holds its own states: use "
            "bags.virtual_table(name).read(ids).states"
        )


def _flat(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{table}.{name}": v for table, own in states.items() for name, v in own.items()}


def _as_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return integer("seed", seed) % 2**63


def rebuild(
    rule: type, bags: EmbeddingBags, options: dict[str, Any], saved: dict[str, Any]
) -> FusedOptimizer:
    try:
        optimizer = from_spec(rule)(bags, **options)
    except SpecError:  # 0.2.0 allowed state types that are now refused. The derived ones are wider
        del options["state_dtypes"]
        optimizer = from_spec(rule)(bags, **options)
    optimizer.load_state_dict(saved)
    return optimizer


@cache
def from_spec(rule: type) -> type[FusedOptimizer]:
    """The optimizer class for a class decorated with `@spec.optimizer`."""
    members = {"declared": spec.parsed(rule), "__doc__": rule.__doc__}
    return type(rule.__name__, (FusedOptimizer,), members | {"__module__": "kernelgen.optim"})
