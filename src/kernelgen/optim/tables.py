"""The tables of one module, as a part of a fused optimizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.embedding.recorder import Recorder
from kernelgen.embedding.updater import Updater
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim import checkpoint, passing_over
from kernelgen.optim.groups import Group
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names, wrong_shapes
from kernelgen.tables.optimizer_state import OptimizerState
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torch_compat.storage import with_own_storage
from kernelgen.virtual import commit_dicts, state_dicts
from kernelgen.virtual.rows.virtual import VirtualRows

# By the id of its parameter, a table's module and its index there.
Found = dict[int, tuple[EmbeddingBags, int]]


def find_tables(parameters: Iterable[Tensor], preferred: Sequence[EmbeddingBags] = ()) -> Found:
    """Of two modules that share a table, a `preferred` one gets it, or else the one made last."""
    wanted = set(map(id, parameters))
    return {
        id(parameter): (bags, index)
        for bags in [*EmbeddingBags.instances.values(), *preferred]
        for index, parameter in enumerate(bags.engine.store.parameters())
        if id(parameter) in wanted
    }


def trains_itself(bags: EmbeddingBags) -> bool:
    """As an FBGEMM or TorchRec module does, which has an optimizer inside."""
    return (updater := bags.engine.updater) is not None and updater.recorder.only_lookups


class _Mirror(ParamGroup):
    """Some tables of a group. It keeps the group's list right when a table is replaced."""

    def __init__(self, group: Group, rule: Optimizer, tables: Mapping[int, Tensor]) -> None:
        super().__init__(group.numbers | {"params": list(tables.values())}, rule, list(tables))
        self._listed: list[Tensor] = group["params"]
        group.mirrors.append(self)

    def bind(self, matrix: Tensor, parameters: Sequence[Tensor]) -> None:
        before = self["params"]
        super().bind(matrix, parameters)
        successors = dict(zip(map(id, before), self["params"], strict=True))
        self._listed[:] = [successors.get(id(each), each) for each in self._listed]


class TrainedTables:
    def __init__(
        self,
        bags: EmbeddingBags,
        rule: Optimizer,
        seed: int,
        stochastic_rounding: bool,
        in_backward: bool,
        max_batches: int | None,
    ) -> None:
        """Nothing changes in the module until `attach`."""
        self.bags, engine = bags, bags.engine
        started = [state.name for state in rule.states if state.start]
        for table in bags.tables:
            if started and isinstance(table, VirtualTable):
                raise ValueError(
                    f"state {started[0]!r} cannot start from a value in the virtual table "
                    f"{table.name!r}, whose new rows have states of zero"
                )
        engine.refuse_sharding()
        engine.refresh()
        with torch.inference_mode(False):
            state = OptimizerState(rule, engine.store.storage.layout, seed, stochastic_rounding)
        recorder = Recorder(engine.kernels, engine.lock, rule.name, max_batches)
        self.updater = Updater(recorder, state, engine.cache, in_backward)
        self._unlisted: list[int] = []  # frozen tables that no group holds

    def attach(self) -> None:
        self.bags.engine.attach(self.updater)
        passing_over.install()
        cache, started = (
            self.bags.engine.cache,
            [s for s in self.updater.state.rule.states if s.start],
        )
        for index in cache.host if started and cache is not None else ():
            for state in started:
                self.states_of(index)[state.name].fill_(state.start)

    @property
    def is_attached(self) -> bool:
        return self.bags.engine.updater is self.updater

    def configure(self, rule: Optimizer, groups: Sequence[Group], found: Found) -> None:
        mirrors, listed = [], set[int]()
        for group in groups:
            places = ((found.get(id(each)), each) for each in group["params"])
            if own := {place[1]: each for place, each in places if place and place[0] is self.bags}:
                mirrors.append(_Mirror(group, rule, own))
                listed.update(own)
        self._unlisted = [index for index in range(len(self.bags.tables)) if index not in listed]
        self.updater.configure(rule, mirrors)

    def get_ready(self) -> None:
        """Raises what would keep a step from being made."""
        engine = self.bags.engine
        if engine.updater is not self.updater:
            raise RuntimeError("another optimizer has been attached to these tables since this one")
        if engine.store.may_have_changed:
            engine.refresh()
        if self._unlisted:
            refuse_unlisted(self.bags, self._unlisted)
        if not engine.store.storage.is_on_host:  # there a lookup raises its own faults
            engine.forward_pass.faults.poll()

    def fault_code(self) -> Tensor:
        """Unless it is 0, a lookup has met a bad id that the host has yet to hear of."""
        engine = self.bags.engine
        return engine.forward_pass.faults.record(engine.store.device).tensor[:1]

    def states_of(self, index: int) -> dict[str, Tensor]:
        self._finish_owed()
        state, cache = self.updater.state, self.bags.engine.cache
        if cache is None or index not in cache.tables:
            return state.of_rows(index) | state.table_wide(index)
        if index in cache.host:
            return cache.row_states(index) | state.table_wide(index)
        return _TableWideStates(state.table_wide(index))

    def states(self) -> dict[Tensor, dict[str, Any]]:
        self._finish_owed()
        parameters, progress = self.bags.engine.store.parameters(), self.updater.state.progress()
        return {
            parameter: {**self.states_of(index), **checkpoint.progress_entries(progress[index])}
            for index, parameter in enumerate(parameters)
            if index not in self._unlisted
        }

    def saved_states(self) -> dict[Tensor, dict[str, Any]]:
        self.bags.check()
        engine = self.bags.engine
        with engine.lock:
            states, virtual = self.states(), self._virtual_tables()
            commits = commit_dicts.save(engine.cache)
            for table, parameter in zip(self.bags.tables, engine.store.parameters(), strict=True):
                if (own := states.get(parameter)) is None:
                    continue
                own.update({field: with_own_storage(value) for field, value in own.items()})
                if table.name in commits:
                    own[checkpoint.COMMIT] = commits[str(table.name)]
                elif table.name in virtual:
                    own[checkpoint.ROWS] = state_dicts.save_states(virtual[str(table.name)])
        return states

    def checked_load(
        self, saved: checkpoint.Checkpoint, drop_gradients: Callable[[], None]
    ) -> Callable[[Callable[[], None]], None]:
        """`saved` has these tables alone. The result loads them, along with what it is given."""
        self.bags.check()
        state, names = self.updater.state, [str(table.name) for table in self.bags.tables]
        # torch's checkpoint tools leave out the state of a parameter that is frozen.
        trained = self.updater.recorder.trained
        loaded = [name for at, name in enumerate(names) if name in saved.states or at in trained]
        for listed in (saved.states, saved.progress):
            if sorted(listed) != sorted(loaded):
                refuse_checkpoint([f"it has the tables {sorted(listed)}, not {sorted(loaded)}"])
        views = checkpoint.flat({name: self.states_of(names.index(name)) for name in loaded})
        values = checkpoint.flat(saved.states)
        shapes = {key: tuple(view.shape) for key, view in views.items()}
        refuse_checkpoint(wrong_names(views, values) + wrong_shapes(shapes, values))
        virtual = [rows for name, rows in self._virtual_tables().items() if name in loaded]
        virtual = [rows for rows in virtual if rows.name not in saved.commits]
        state_dicts.check_states(virtual, saved.rows)
        for rows in virtual:
            rows.check_writable()
        check_out = commit_dicts.checked_load(self.bags.engine.cache, saved.commits, drop_gradients)
        for name, progress in saved.progress.items():
            wide = state.table_wide(self.bags.table_index(name))
            progress["states"] = {each: float(saved.states[name][each]) for each in wide}

        def load_rows() -> None:
            for rows in virtual:
                state_dicts.load_states(rows, saved.rows[rows.name])

        def load(load_rest: Callable[[], None]) -> None:
            def load_tensors() -> None:
                for key, view in views.items():
                    view.copy_(values[key])
                state.resume({self.bags.table_index(name): p for name, p in saved.progress.items()})
                state.stochastic_rounding = bool(saved.rule["stochastic_rounding"])
                load_rest()

            with self.bags.engine.lock:
                check_out()
                state_dicts.load_together(virtual, load_rows, load_tensors)

        return load

    def _finish_owed(self) -> None:
        """A sweep that was cut short has yet to set its states."""
        if (cache := self.bags.engine.cache) is not None and cache.turns.owed:
            cache.make_ready()

    def _virtual_tables(self) -> dict[str, VirtualRows]:
        cache = self.bags.engine.cache
        return {rows.name: rows for rows in cache.virtual.values()} if cache else {}


def refuse_unlisted(bags: EmbeddingBags, indices: Iterable[int]) -> None:
    parameters = bags.engine.store.parameters()
    if names := [bags.tables[at].name for at in indices if parameters[at].requires_grad]:
        raise ValueError(
            f"the optimizer has some tables of an EmbeddingBags, but not {names[0]!r}. One "
            "optimizer trains all the tables of a module: put it in a param group, or freeze it"
        )


class _TableWideStates(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise KeyError(
            f"a virtual table has no view of {name!r}. Each row holds its own states: use "
            "bags.virtual_table(name).read(ids).states"
        )
