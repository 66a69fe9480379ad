"""The `torch.optim.Optimizer` that any spec becomes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, partial
from itertools import chain
from operator import is_not, itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.updater import Updater
from kernelgen.genscript import spec
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim import checkpoint, from_torch, groups
from kernelgen.optim.dense import DenseParameters
from kernelgen.optim.groups import Group, Parameters
from kernelgen.optim.states import States
from kernelgen.optim.tables import TrainedTables, find_tables, refuse_unlisted, trains_itself
from kernelgen.runtime.checks import integer
from kernelgen.runtime.interrupts import finishing, uninterrupted
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.torch_compat.optimizers import BareOptimizer
from kernelgen.torch_compat.tracing import is_tracing, never_compiled, only_inlined, refuse_tracing

_params_of = itemgetter("params")


class FusedOptimizer(BareOptimizer):
    """Trains dense parameters, and the rows of tables that each batch touched.

    Args:
        params: parameters or param groups, as for torch's optimizers, or an `EmbeddingBags`. An
            optimizer that was attached to any of their tables before is replaced.
        in_backward: update tables at the end of backward, and not in `step()`.
        scaler: with `in_backward`, the `GradScaler` that scales the loss.
        stochastic_rounding: round fp16 and bf16 results at random, so that small steps add up.
        seed: of that rounding. By default the tables draw theirs from torch's generator, and dense
            parameters use 0, so that their replicas on other ranks round alike.
        state_dtypes: a type for some states, by name, in place of the derived one.
        initial_states: a number for some states to start from, by name.
        per_table: for some tables, by index or name, numbers of their own. Each gets a param group.
        max_batches: how many may wait for a step. By default 1,024, or a quarter of the memory.
        fields: the spec's own fields, such as `lr`.
    """

    declared: ClassVar[Optimizer]

    def __init__(
        self,
        params: Parameters = (),
        lr: float | Tensor | None = None,
        *,
        in_backward: bool = False,
        scaler: GradScaler | None = None,
        stochastic_rounding: bool = True,
        seed: int | None = None,
        state_dtypes: Mapping[str, torch.dtype | str] | None = None,
        initial_states: Mapping[str, float] | None = None,
        per_table: Mapping[int | str, Mapping[str, Any]] | None = None,
        max_batches: int | None = None,
        **fields: Any,
    ) -> None:
        given = groups.as_groups(fields.pop("bags", params))
        if max_batches is not None:
            max_batches = integer("max_batches", max_batches, least=1)
        self._seed = None if seed is None else integer("seed", seed) % 2**63
        self._in_backward, self._max_batches = in_backward, max_batches
        self._stochastic_rounding = stochastic_rounding
        fields = self._checked(fields if lr is None else {"lr": lr, **fields})
        self._numbers = numbers = self._numbers_from(fields)
        self._rule = rule = self.declared.configured(
            fields | numbers | groups.set_by_all(given, self.declared),
            state_dtypes or {},
            initial_states,
        )
        self._check_scaler(scaler)
        self._scaler, self._tables = scaler, list[TrainedTables]()
        self._dense = DenseParameters(rule, self._seed or 0)
        self._groups: list[Group] = []
        own = [self._complete(group) for group in given]
        self._arrange(rule, self._split(own, per_table) if per_table else own)()
        pair = {"betas": (numbers["beta1"], numbers["beta2"])} if groups.has_betas(rule) else {}
        self.initialise(numbers | pair)

    @property
    def rule(self) -> Optimizer:
        """The spec, with its switches and its states' types as they were chosen."""
        return self._rule

    @property
    def modules(self) -> list[EmbeddingBags]:
        """Those whose tables it trains."""
        return [each.bags for each in self._tables]

    @property
    def tables(self) -> list[Tensor]:
        """Those of its parameters that are tables."""
        dense = {id(member.parameter) for member in self._dense.members}
        return [p for group in self._groups for p in group["params"] if id(p) not in dense]

    @property
    def bags(self) -> EmbeddingBags:
        """The module whose tables it trains, if there is just one."""
        return self._only_tables().bags

    @property
    def updater(self) -> Updater:
        return self._only_tables().updater

    @property
    def scaler(self) -> GradScaler | None:
        """The one by which an update in backward unscales its gradient, and skips an overflow."""
        return self._scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler | None) -> None:
        self._check_scaler(scaler)
        self._scaler = scaler
        for each in self._tables:
            each.updater.use_scaler(scaler)

    @property
    def step_count(self) -> int:
        """The most updates that any parameter has had. Reading it waits for the device."""
        of_tables = (int(each.updater.state.clock[0]) for each in self._tables)
        return max([0, *of_tables, *(int(each.step) for each in self._dense.members)])

    @step_count.setter
    def step_count(self, count: int) -> None:
        count = integer("step_count", count)
        for each in self._tables:
            each.updater.state.clock[0] = each.updater.state.host_step = count
        for member in self._dense.members:
            member.step.fill_(count)

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """By parameter, as in torch's optimizers. The tensors are views."""
        self._follow_groups()
        of_tables = {p: own for each in self._tables for p, own in each.states().items()}
        return States(self._dense, of_tables)

    @state.setter
    def state(self, given: Mapping[Tensor, dict[str, Any]]) -> None:
        (states := self.state).clear()
        states.update(given)

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """A writable view of each state of a table, given its index or name."""
        bags, index = _locate(table, self.modules)
        return self._tables[self.modules.index(bags)].states_of(index)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._arrange(self._rule, [*self.param_groups, self._complete(param_group)])()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The tables' gradients are dropped either way, and a step drops those that it applies."""
        for each in self._tables:
            each.updater.recorder.discard()
        if self._dense.members:
            self._zero_dense(set_to_none)

    @never_compiled  # Dynamo takes `param_groups` for plain dicts
    def _zero_dense(self, set_to_none: bool) -> None:
        self._follow_groups()
        self._dense.zero_grad(set_to_none)

    def has_gradients(self) -> bool:
        of_dense = (member.parameter.grad is not None for member in self._dense.members)
        return self._tables_have_gradients() or any(of_dense)

    def unscales(self) -> bool:
        return not self._tables_have_gradients()

    def update(self) -> None:
        return self._update_under_tracer() if is_tracing() else self._update()

    @never_compiled
    def _update_under_tracer(self) -> None:
        refuse_tracing("a fused optimizer's step")
        self._update()

    @only_inlined
    def _update(self) -> None:
        self._follow_groups()
        if len(self._tables) == 1 and not self._dense.members:
            with (tables := self._tables[0]).bags.engine.lock:
                tables.get_ready()
                return tables.updater.step()
        with ExitStack() as stack:
            for each in self._tables:
                stack.enter_context(each.bags.engine.lock)
                each.get_ready()
            stack.callback(self._dense.forget_gradients)
            self._dense.get_ready()
            self._update_together()

    def _update_together(self) -> None:
        """An exception leaves either none of the step, or all of it with no gradient waiting."""
        waiting = [each.updater for each in self._tables if each.updater.recorder.has_gradients]
        codes = [
            each.fault_code()
            for each in self._tables
            if not each.bags.engine.store.storage.is_on_host
        ]
        blocked = sum((code.to(codes[0].device) for code in codes[1:]), codes[0]) if codes else None
        scale, overflow = (vars(self).get(name) for name in ("grad_scale", "found_inf"))
        overflow = overflow if isinstance(overflow, Tensor) else None  # 0 if there is no gradient
        update_dense = partial(
            self._dense.update, self._stochastic_rounding, scale, overflow, blocked
        )
        try:
            for each in self._tables:
                each.updater.step()
            update_dense()
        except BaseException:
            if not all(each.recorder.has_gradients for each in waiting) or self._dense.has_begun():
                for updater in waiting:
                    updater.step()
                update_dense(resumes=True)
                self._dense.zero_grad(set_to_none=True)
            raise

    def checkpoint(self) -> dict[str, Any]:
        """States are views, as in torch's own optimizers."""
        self._follow_groups()
        own = {member.parameter: member.saved() for member in self._dense.started()}
        for each in self._tables:
            own |= each.saved_states()
        state: dict[int, Any] = {}
        saved, first = [], 0
        for group in self._groups:
            keys = list(range(first, first := first + len(group["params"])))
            numbers = {name: checkpoint.plain(value) for name, value in group.items()}
            saved.append(deepcopy(numbers | {"params": keys}))
            state |= {key: own[p] for key, p in zip(keys, group["params"], strict=True) if p in own}
        return {"format": checkpoint.FORMAT, "state": state, "param_groups": saved}

    def restore(self, state_dict: dict[str, Any]) -> None:
        """Take over a checkpoint's states and hyper-parameters: all of them, or none."""
        self.checked_load(state_dict)()

    def checked_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Raises unless the checkpoint fits. Changes nothing until the result is called."""
        self._follow_groups()
        earlier = self._groups
        saved = checkpoint.parse(from_torch.converted(state_dict, self._rule, earlier))
        if saved.rule["optimizer"] != self._rule.name:
            refuse_checkpoint([f"it is of {saved.rule['optimizer']}, not {self._rule.name}"])
        rule = self._rule.configured({**saved.groups[0], **saved.rule.get("switches", {})}, {})
        if rule.states != self._rule.states:
            names = [[state.name for state in each.states] for each in (rule, self._rule)]
            refuse_checkpoint([f"its options call for the states {names[0]}, not {names[1]}"])
        saved_keys, own_keys = checkpoint.keys_of(saved.groups), checkpoint.keys_of(earlier)
        checkpoint.refuse_other_parameters(saved_keys, own_keys)
        own = dict(zip(chain(*own_keys), chain(*map(_params_of, earlier)), strict=True))
        taken_over = [
            Group(group | {"params": [own[key] for key in keys]}, rule)
            for group, keys in zip(saved.groups, saved_keys, strict=True)
        ]
        arrange = self._arrange(rule, taken_over)
        dense_loads = self._dense.checked_loads(rule, saved.states)

        def load_rest() -> None:
            for load_one in dense_loads:
                load_one()
            self._stochastic_rounding = bool(saved.rule["stochastic_rounding"])
            for group, old in zip(taken_over, earlier, strict=False):
                group.keep_tensors_of(old)
            arrange()

        load: Callable[[], None] = partial(finishing, load_rest)
        for each in self._tables:
            tables = set(map(id, each.bags.engine.store.parameters()))
            part = saved.of_module(key for key, parameter in own.items() if id(parameter) in tables)
            load = partial(each.checked_load(part, each.updater.recorder.discard), load)
        return uninterrupted(torch.no_grad()(lambda: load()))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy trains a copy of the parameters. The tables' waiting gradients are left behind."""
        if not all(each.is_attached for each in self._tables):
            raise RuntimeError("an optimizer that has been replaced cannot be copied")
        saved, rule = self.checkpoint(), self._rule
        overridden = set(rule.states) - set(self.declared.declared_states)
        options = self._numbers | {each.name: each.value for each in rule.switches}
        options |= {
            each.name: self._groups[0][each.name] for each in rule.settings if each.is_optional
        }
        options |= {
            "in_backward": self._in_backward,
            "scaler": self._scaler,
            "max_batches": self._max_batches,
            "seed": self._seed or 0,  # so that none is drawn; the checkpoint has those in use
            "state_dtypes": {state.name: str(state.declared_dtype) for state in overridden},
            "initial_states": {state.name: state.start for state in rule.states},
        }
        # A table travels as its module and its index, since a copy of it alone is a plain tensor.
        found = find_tables(self.tables, self.modules)
        listed = [[found.get(id(p), p) for p in group["params"]] for group in self._groups]
        return rebuild, (self.declared.rule, listed, options, saved)

    def _only_tables(self) -> TrainedTables:
        if len(self._tables) != 1:
            raise AttributeError(f"this optimizer has the tables of {len(self._tables)} modules")
        return self._tables[0]

    def _tables_have_gradients(self) -> bool:
        return any(each.updater.recorder.has_gradients for each in self._tables)

    def _check_scaler(self, scaler: GradScaler | None) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
        if scaler is not None and not self._in_backward:
            raise ValueError(
                "scaler is for in_backward=True. Otherwise call scaler.step(optimizer)"
            )

    def _checked(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        fields, names = (
            groups.without_betas(fields, self.declared),
            groups.field_names(self.declared),
        )
        if unknown := [name for name in fields if name not in names]:
            known = ", ".join(names)
            raise TypeError(f"{self.declared.name} has no option {unknown[0]!r}; it has {known}")
        return fields

    def _numbers_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        settings = self.declared.hyper_parameters
        values = {each.name: fields.get(each.name, each.default) for each in settings}
        for setting in settings:
            if values[setting.name] is None and not setting.is_optional:
                raise TypeError(f"{self.declared.name} needs a value for {setting.name!r}")
        return values

    def _complete(self, given: Mapping[str, Any]) -> Group:
        """Like torch's optimizers, it passes over tables that come with an optimizer inside."""
        group = groups.complete(given, self._numbers, self._rule)
        if isinstance(named := given["params"], EmbeddingBags):
            group.modules = [named]
        else:
            found = find_tables(group["params"])
            passed = {key for key, (bags, _) in found.items() if trains_itself(bags)}
            groups.take_out(group, [each for each in group["params"] if id(each) in passed])
        return group

    def _split(
        self, own: list[Group], per_table: Mapping[int | str, Mapping[str, Any]]
    ) -> list[Group]:
        """The groups that keep any parameter, then one for each of these tables."""
        named = [bags for group in own for bags in group.modules]
        found = find_tables(chain(*map(_params_of, own)), named)
        modules, added = list(dict.fromkeys(bags for bags, _ in found.values())), []
        for table, numbers in per_table.items():
            bags, index = _locate(table, modules)
            parameter = bags.engine.store.parameters()[index]
            source = next((g for g in own if id(parameter) in map(id, g["params"])), None)
            if source is None:
                problem = "twice" if id(parameter) in found else "but no group holds it"
                raise ValueError(f"per_table names {bags.tables[index].name!r} {problem}")
            lists = groups.take_out(source, [parameter])
            added.append(Group({**source, **self._checked(numbers), **lists}, self._rule))
            added[-1].modules = source.modules
        return [group for group in own if group["params"]] + added

    def _follow_groups(self) -> None:
        """Libraries replace param groups, and the parameters in them."""
        current = self.param_groups
        if (
            len(current) != len(self._groups)
            or any(map(is_not, current, self._groups))
            or (self._dense.members and _differ([*chain(*map(_params_of, current))], self._listed))
        ):
            self._arrange(self._rule, current)()

    def _arrange(self, rule: Optimizer, given: Sequence[Mapping[str, Any]]) -> Callable[[], None]:
        """Checks these groups. The result makes them the optimizer's, and attaches new tables."""
        own = [each if isinstance(each, Group) else Group(each, rule) for each in given]
        listed = [*chain(*map(_params_of, own))]
        if len(set(map(id, listed))) < len(listed):
            raise ValueError("a parameter is listed twice, so a step would update it twice")
        found = find_tables(listed, [*(bags for g in own for bags in g.modules), *self.modules])
        members = self._dense.checked_members(rule, own, found)
        if self._in_backward and any(member.parameter.requires_grad for member in members):
            raise ValueError("in_backward is for tables; give dense parameters another optimizer")
        modules = dict.fromkeys(found[id(each)][0] for each in listed if id(each) in found)
        for bags in modules:
            indices = {index for module, index in found.values() if module is bags}
            refuse_unlisted(bags, sorted(set(range(len(bags.tables))) - indices))
        new = [bags for bags in modules if bags not in self.modules]
        added = [self._train(bags, rule, at) for at, bags in enumerate(new, len(self._tables))]
        for group in own:
            places = [found.get(id(each)) for each in group["params"]]
            names = [place and place[0].tables[place[1]].name for place in places]
            group["tables"] = names if any(names) else []

        def arrange() -> None:
            for each in added:
                each.updater.use_scaler(self._scaler)
                each.attach()
            self._rule, self._tables = rule, self._tables + added
            for group in own:
                group[checkpoint.RULE] = checkpoint.describe(rule, self._stochastic_rounding)
                group.mirrors, group.modules = [], []
            for each in self._tables:
                each.configure(rule, own, found)
            self._dense.configure(rule, members)
            self._groups, self._listed = own, listed
            vars(self).setdefault("param_groups", [])[:] = own

        return arrange

    def _train(self, bags: EmbeddingBags, rule: Optimizer, number: int) -> TrainedTables:
        if self._seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        else:
            seed = (self._seed + number) % 2**63
        options = self._stochastic_rounding, self._in_backward, self._max_batches
        return TrainedTables(bags, rule, seed, *options)


def _differ(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) != len(those) or any(map(is_not, these, those))


def _locate(table: int | str, modules: Sequence[EmbeddingBags]) -> tuple[EmbeddingBags, int]:
    if len(modules) != 1:
        modules = [bags for bags in modules if any(each.name == table for each in bags.tables)]
    if len(modules) != 1:
        raise ValueError(f"{len(modules)} of the optimizer's modules have a table named {table!r}")
    return modules[0], modules[0].table_index(table)


def rebuild(
    rule: type,
    listed: EmbeddingBags | list[list[Any]],
    options: dict[str, Any],
    saved: dict[str, Any],
) -> FusedOptimizer:
    """Releases up to 0.4.0 stored a module where this one lists each group's parameters."""

    def parameter(entry: Tensor | tuple[EmbeddingBags, int]) -> Tensor:
        return entry[0].engine.store.parameters()[entry[1]] if isinstance(entry, tuple) else entry

    params: Parameters
    if isinstance(listed, EmbeddingBags):
        params = listed
    else:
        params = [{"params": list(map(parameter, entries))} for entries in listed]
    try:
        optimizer = from_spec(rule)(params, **options)
    except SpecError:  # 0.2.0 allowed state types that are now refused. The derived ones are wider
        del options["state_dtypes"]
        optimizer = from_spec(rule)(params, **options)
    optimizer.load_state_dict(saved)
    return optimizer


@cache
def from_spec(rule: type) -> type[FusedOptimizer]:
    """The optimizer class for a class decorated with `@spec.optimizer`."""
    members = {"declared": spec.parsed(rule), "__doc__": rule.__doc__}
    return type(rule.__name__, (FusedOptimizer,), members | {"__module__": "kernelgen.optim"})
