"""The `torch.optim.Optimizer` that any spec becomes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.checkpoint import FORMAT, check_optimizer
from kernelgen.embedding.parameters import is_trained
from kernelgen.embedding.settings import ParamGroup
from kernelgen.embedding.table import whole_number
from kernelgen.embedding.trainer import Trainer
from kernelgen.genscript import spec
from kernelgen.genscript.rules.model import Optimizer


class FusedOptimizer(torch.optim.Optimizer):
    """Takes a module's tables out of autograd, and updates the rows that each batch touched.

    Args:
        bags: the module. An optimizer that was attached to it before is replaced.
        in_backward: update inside backward, and not in `step()`.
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
        stochastic_rounding: bool = True,
        seed: int | None = None,
        state_dtypes: Mapping[str, torch.dtype | str] | None = None,
        per_table: Mapping[int | str, Mapping[str, Any]] | None = None,
        max_batches: int | None = None,
        **fields: Any,
    ) -> None:
        if not isinstance(bags, EmbeddingBags):
            raise TypeError(f"a fused optimizer takes an EmbeddingBags, got {type(bags).__name__}")
        if max_batches is not None and whole_number("max_batches", max_batches) < 1:
            raise ValueError(f"max_batches must be at least 1, got {max_batches}")
        self.bags = bags
        defaults = self._numbers_from(fields if lr is None else {"lr": lr, **fields})
        rule = self.declared.configured(fields | defaults, state_dtypes or {})
        groups = self._checked_groups(rule, self._split(defaults, per_table or {}))
        parameters = enumerate(bags._table_parameters())
        new_trainer = Trainer if bags._residence is None else bags._residence.new_trainer
        self._trainer: Trainer = new_trainer(
            bags._ready_lookups(),
            rule,
            frozenset(index for index, parameter in parameters if is_trained(parameter)),
            _as_seed(seed),
            in_backward,
            stochastic_rounding,
            max_batches,
        )
        super().__init__([self._trainer.carrier], defaults)
        self._configure(rule, groups)
        bags._attach(self._trainer)

    @property
    def rule(self) -> Optimizer:
        """The spec, with its switches and its states' types as they were chosen."""
        return self._trainer.rule

    @property
    def step_count(self) -> int:
        """The number of updates so far. Reading it waits for the device."""
        return int(self._trainer.states.clock[0])

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._trainer.states.clock[0] = whole_number("step_count", count)

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """A writable view of each state of a table, given its index or name."""
        return self._trainer.table_state(self.bags.table_index(table))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise TypeError("a fused optimizer trains its tables only; use another for the rest")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the batches recorded since the last step."""
        self._trainer.discard()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each row once, with the sum of its gradients since the last step."""
        own_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return self.profile_hook_step(FusedOptimizer._step)(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # torch's wrapper outlasts a small update

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._update)()  # type: ignore[no-untyped-call]
        else:
            self._update()
        return loss

    def _update(self) -> None:
        if self.bags._trainer is not self._trainer:
            raise RuntimeError("another optimizer has been attached to these tables since this one")
        if list(map(id, self.param_groups)) != list(map(id, self._trainer.groups)):  # replaced
            self._configure(self.rule, self._checked_groups(self.rule, self.param_groups))
        with self.bags._lookup.lock:
            self.bags._ready_lookups()
            self._trainer.update()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` asks this first."""
        if self._trainer.in_backward:
            raise RuntimeError(
                "GradScaler cannot unscale or skip an update that backward has already made. "
                "Leave in_backward off"
            )
        return False

    def state_dict(self) -> dict[str, Any]:
        """States are listed by table name, and are views, as in torch's own optimizers."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._checkpoint()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over a checkpoint's states and hyper-parameters: all of them, or none."""
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, dict(state_dict)) or state_dict
        own, states = self._views(), self._trainer.states
        check_optimizer(self.rule.name, own, state_dict)
        saved_groups = state_dict["param_groups"]
        rule = self.rule.configured(saved_groups[0] | state_dict["switches"], {})
        groups = self._checked_groups(rule, saved_groups)
        clock = torch.tensor([state_dict["step"], state_dict["seed"]], device="cpu")
        swept = torch.tensor([state_dict["swept"][table] for table in own], device="cpu")

        self._trainer.load_rows(state_dict.get("rows", {}))
        for table, views in own.items():
            for name, view in views.items():
                view.copy_(state_dict["state"][table][name])
        states.clock.copy_(clock)
        states.swept.copy_(swept)
        self._trainer.stochastic_rounding = bool(state_dict["stochastic_rounding"])
        for group, old in zip(groups, self._trainer.groups, strict=False):
            group.keep_tensors_of(old)
        self._configure(rule, groups)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy trains a copy of the module. Batches that wait for a step are left behind."""
        if self.bags._trainer is not self._trainer:
            raise RuntimeError("an optimizer that has been replaced cannot be copied")
        saved = self._checkpoint()
        for views in saved["state"].values():  # `pickle` would write all the tables behind each
            views.update({name: view.clone() for name, view in views.items()})
        overridden = set(self.rule.states) - set(self.declared.states)
        options = self.defaults | {
            "in_backward": self._trainer.in_backward,
            "max_batches": self._trainer.max_batches,
            "seed": saved["seed"],
            "state_dtypes": {state.name: str(state.declared_dtype) for state in overridden},
        }
        return _rebuild, (self.declared.rule, self.bags, options, saved)

    def _views(self) -> dict[str, dict[str, Tensor]]:
        self.bags.check()
        tables = enumerate(self.bags.tables)
        return {str(table.name): dict(self._trainer.table_state(index)) for index, table in tables}

    def _checkpoint(self) -> dict[str, Any]:
        views, rows = self._views(), self._trainer.save_rows()
        states, names = self._trainer.states, [table.name for table in self.bags.tables]
        step, seed = states.clock.tolist()
        return {
            "format": FORMAT,
            "optimizer": self.rule.name,
            "switches": {s.name: getattr(s.value, "name", s.value) for s in self.rule.switches},
            "stochastic_rounding": self._trainer.stochastic_rounding,
            "param_groups": [group.plain() for group in self._trainer.groups],
            "state": views,
            **({"rows": rows} if rows else {}),
            "step": step,
            "seed": seed,
            "swept": dict(zip(names, states.swept.tolist(), strict=True)),
        }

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
            group["params"] = [self._trainer.carrier] if group is groups[0] else []
        self._trainer.configure(rule, groups)
        self.param_groups[:] = groups


def _as_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return whole_number("seed", seed) % 2**63


def _rebuild(
    rule: type, bags: EmbeddingBags, options: dict[str, Any], saved: dict[str, Any]
) -> FusedOptimizer:
    optimizer = from_spec(rule)(bags, **options)
    optimizer.load_state_dict(saved)
    return optimizer


@cache
def from_spec(rule: type) -> type[FusedOptimizer]:
    """The optimizer class for a class decorated with `@spec.optimizer`."""
    members = {"declared": spec.parsed(rule), "__doc__": rule.__doc__}
    return type(rule.__name__, (FusedOptimizer,), members | {"__module__": "kernelgen.optim"})
