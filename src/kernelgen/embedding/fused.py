"""The `torch.optim.Optimizer` that any spec becomes."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.batch import Batch, merge
from kernelgen.embedding.layout import Group
from kernelgen.embedding.settings import ParamGroup
from kernelgen.embedding.stand_ins import Carrier, ZeroGradListener
from kernelgen.embedding.update import Updates
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.optimizer import Optimizer, State
from kernelgen.genscript.program import compile_program
from kernelgen.runtime.loader import torch_dtype
from kernelgen.runtime.memory import allocate


class FusedOptimizer(torch.optim.Optimizer):
    """Takes a module's tables out of autograd, and updates the rows that each batch touched.

    Args:
        bags: the module. An optimizer that was attached to it before is replaced.
        in_backward: update inside backward, and not in `step()`.
        stochastic_rounding: round fp16 and bf16 results at random, so that small steps add up.
        seed: of that rounding. By default it is drawn from torch's generator.
        state_dtypes: a type for some states, by name, in place of the derived one.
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
        **fields: Any,
    ) -> None:
        if not isinstance(bags, EmbeddingBags):
            raise TypeError(f"a fused optimizer takes an EmbeddingBags, got {type(bags).__name__}")
        defaults = self._settings_from(fields if lr is None else {"lr": lr, **fields})
        self.rule = self.declared.configured(fields, state_dtypes or {})
        compile_program(self.rule)  # so that a faulty spec is reported now
        self.bags = bags
        self.in_backward = in_backward
        self.stochastic_rounding = stochastic_rounding
        self.trained = _trained_tables(bags)
        self.anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._batches: list[Batch] = []
        self._rejected: list[range] = []
        self._carrier = Carrier(torch.zeros(1, device="cpu"))
        self._carrier.gradients = lambda: [batch.gradient for batch in self._batches]
        super().__init__([self._carrier], defaults)

        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._clock = torch.tensor([0, seed], device="cpu")
        self._states: list[dict[str, Tensor]] = []
        self.follow_tables()
        self._attach()

    def _settings_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        declared = self.declared
        names = [each.name for each in declared.settings] + [
            each.name for each in declared.switches
        ]
        if unknown := [name for name in fields if name not in names]:
            raise TypeError(
                f"{declared.name} has no option {unknown[0]!r}; it has {', '.join(names)}"
            )
        values = {each.name: fields.get(each.name, each.default) for each in declared.settings}
        if missing := [name for name, value in values.items() if value is None]:
            raise TypeError(f"{declared.name} needs a value for {missing[0]!r}")
        return values

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise TypeError("a fused optimizer trains its tables only; use another for the rest")
        self.param_groups.append(self.defaults | param_group)

    def _attach(self) -> None:
        for parameter in self.bags._table_parameters():
            parameter.requires_grad_(False).grad = None
        listener = ZeroGradListener(torch.empty(0, device=self.bags.device), requires_grad=False)
        listener.notify = self.zero_grad
        self.bags.register_parameter("_zero_grad_listener", listener)
        self.bags._optimizer = self

    def follow_tables(self) -> None:
        """Lay the states and settings out beside the tables, keeping their values."""
        lookups, rule, device = self.bags._lookups, self.rule, self.bags.device
        tables = list(range(len(self.bags.tables)))
        self._settings = torch.zeros(
            len(tables), len(rule.settings), dtype=torch.float64, device=device
        )
        self.param_groups[:] = [
            ParamGroup(group, rule.settings, self._settings, tables) for group in self.param_groups
        ]
        self._clock = self._clock.to(device)
        flats = [
            [_zeros(state, group, device) for state in rule.states]
            for group in lookups.layout.groups
        ]
        earlier, self._states = self._states, []
        for group, place in map(lookups.layout.locate, tables):
            views = {
                state.name: place.rows(flat) if state.is_per_row else place.elements(flat)
                for state, flat in zip(rule.states, flats[group], strict=True)
            }
            for name, values in earlier[place.index].items() if earlier else ():
                views[name].copy_(values)
            self._states.append(views)
        self._operands = [[w, *states] for w, states in zip(lookups.storage, flats, strict=True)]
        self._updates = Updates(lookups, rule, self.trained)

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """A writable view of each state of a table, given its index or name."""
        return dict(self._states[self.bags.table_index(table)])

    @property
    def step_count(self) -> int:
        """The number of updates so far. Waits for the device."""
        return int(self._clock[0])

    def record(self, batch: Batch) -> None:
        """Called by backward."""
        if any(batch.trail.call in calls for calls in self._rejected):
            return
        self._batches.append(batch)
        self._carrier.factor = None
        if self.in_backward:
            self._update()

    def reject(self, calls: range) -> None:
        """Drop these forward calls, made while the device held a fault."""
        self._rejected = [*self._rejected[-15:], calls]
        self._batches = [batch for batch in self._batches if batch.trail.call not in calls]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the batches recorded since the last step."""
        self._batches = []
        self._carrier.factor = None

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
        self._update()
        return loss

    def _update(self) -> None:
        if self.bags._optimizer is not self:
            raise RuntimeError("another optimizer has been attached to these tables since this one")
        self.bags._ready_lookups()
        if not self._batches:
            return
        for group in self.param_groups:
            group.copy_tensors()  # type: ignore[attr-defined]
        self._updates.run(
            merge(self._batches),
            self._operands,
            self._settings,
            self._clock,
            self._carrier.factor,
            self.stochastic_rounding,
        )
        self.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        self.bags.check()
        step, seed = self._clock.tolist()
        names = (table.name for table in self.bags.tables)
        return {
            "state": dict(zip(names, map(dict, self._states), strict=True)),
            "param_groups": [{**group, "params": []} for group in self.param_groups],
            "step": step,
            "seed": seed,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def shapes(states: Mapping[str, Mapping[str, Tensor]]) -> set[tuple[object, ...]]:
            return {(t, n, tuple(v.shape)) for t, own in states.items() for n, v in own.items()}

        own = self.state_dict()["state"]
        if mismatched := shapes(own) ^ shapes(state_dict["state"]):
            raise ValueError(
                f"these states are in only one of optimizer and checkpoint: {mismatched}"
            )
        for table, states in own.items():
            for name, values in states.items():
                values.copy_(state_dict["state"][table][name])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({**saved, "params": group["params"]})
        self._clock.copy_(torch.tensor([state_dict["step"], state_dict["seed"]]))


def _zeros(state: State, group: Group, device: torch.device) -> Tensor:
    count = group.row_count if state.is_per_row else group.weight_count
    return allocate((count,), torch_dtype(state.dtype(DType.parse(group.dtype))), device).zero_()


def _trained_tables(bags: EmbeddingBags) -> frozenset[int]:
    """All but those that were frozen with `requires_grad_(False)`."""
    if bags._optimizer is not None:
        return bags._optimizer.trained
    parameters = enumerate(bags._table_parameters())
    return frozenset(index for index, parameter in parameters if parameter.requires_grad)
