"""How gradients and fused optimizers differ for a module that has cached tables."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kernelgen.embedding.batch import Batch, Trail
from kernelgen.embedding.gradients import Gradients
from kernelgen.embedding.lookup import Reader
from kernelgen.embedding.trainer import Trainer
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.rules.schedule import kernels_of
from kernelgen.runtime.loader import torch_dtype
from kernelgen.virtual import state_dicts
from kernelgen.virtual.guards import uninterrupted
from kernelgen.virtual.records import Columns, Field, state_column
from kernelgen.virtual.residence.parameters import keep_current
from kernelgen.virtual.residence.sweeps import sweep_where_due
from kernelgen.virtual.rows.host import HostRows
from kernelgen.virtual.rows.virtual import VirtualRows

if TYPE_CHECKING:
    from kernelgen.virtual.residence import Residence


class CachedGradients(Gradients):
    """Only the module's ordinary tables have ordinary gradients."""

    residence: "Residence"

    def dense(self, batch: Batch, wanted: tuple[int, ...]) -> list[Tensor]:
        self._begin(batch.trail, wanted)
        return super().dense(batch, wanted)

    def sparse(self, batch: Batch, wanted: tuple[int, ...]) -> list[Tensor]:
        self._begin(batch.trail, wanted)
        return super().sparse(batch, wanted)

    def of_sample_weights(self, trail: Trail, gradient: Tensor) -> Tensor:
        self._begin(trail, ())
        return super().of_sample_weights(trail, gradient)

    def _begin(self, trail: Trail, wanted: tuple[int, ...]) -> None:
        if cached := self.residence.tables.keys() & wanted:
            raise RuntimeError(
                f"table {self.residence.tables[min(cached)].name!r} has no gradient tensor, so "
                "only a fused optimizer can train it. Attach one from kernelgen.optim, or freeze "
                "the table with requires_grad_(False)"
            )
        self.residence.pinning.reach_backward(trail)


class CachedTrainer(Trainer):
    residence: "Residence"

    def claim(self, parameters: Sequence[nn.Parameter]) -> None:
        super().claim(parameters)
        for index, rows in self.residence.host.items():
            keep_current(parameters[index], rows)

    def state_fields(self, index: int) -> list[Field]:
        table = self.lookups.layout.tables[index]
        return [
            Field(
                state_column(state.name),
                torch_dtype(state.dtype(DType.parse(table.dtype))),
                () if state.is_per_row else (table.dim,),
            )
            for state in self.rule.states
        ]

    def slab_states(self, index: int) -> Columns:
        views = self.states.of_rows(self.rule, self.lookups.layout, index)
        return {state_column(name): view for name, view in views.items()}

    def table_state(self, index: int) -> dict[str, Tensor]:
        rows, own = self.residence.tables.get(index), super().table_state(index)
        if isinstance(rows, HostRows):
            columns = rows.expose()
            return {s.name: columns[state_column(s.name)] for s in self.rule.states} | own
        return own if rows is None else _TableWide(own)

    def before_lookup(self, trains: bool) -> Reader | None:
        if trains and "sweep" in kernels_of(self.rule):
            self._ready_kernels()  # which brings the numbers up to date
            tables = self.residence.tables
            sweep_where_due(self, {at: rows for at, rows in tables.items() if at in self.trained})
        return super().before_lookup(trains)

    def record(self, batch: Batch) -> None:
        self.residence.pinning.reach_backward(batch.trail)
        super().record(batch)

    def discard(self) -> None:
        super().discard()
        self.residence.release()

    def _apply(self, batch: Batch) -> Tensor:
        residence = self.residence
        residence.make_ready()
        entries = super()._apply(batch)
        residence.resolver.mark(entries, self.trained, self.lookups.monitor.tensor)
        residence.count_step()
        return entries

    @uninterrupted
    def update(self) -> None:
        has_batches = bool(self.batches)
        super().update()
        if has_batches and self.residence.evicting:
            step = int(self.states.clock[0])
            for rows, every in self.residence.evicting:
                if step % every == 0:
                    rows.evict()

    def save_rows(self) -> dict[str, Any]:
        tables = self.residence.virtual.values()
        return {rows.name: state_dicts.save_states(rows) for rows in tables}

    def load_rows(self, saved: Mapping[str, Any]) -> None:
        tables = list(self.residence.virtual.values())
        state_dicts.check_states(tables, saved)
        for rows in tables:
            state_dicts.load_states(rows, saved[rows.name])

    def store_progress(self) -> None:
        """Give each virtual table what it takes, besides its rows, to resume."""
        (step, seed), swept = self.states.clock.tolist(), self.states.swept.tolist()
        for index, rows in self.residence.virtual.items():
            wide = {name: view.item() for name, view in self.states.by_table[index].items()}
            progress = {"step": step, "seed": seed, "swept": swept[index], "states": wide}
            rows.has_changed |= rows.progress not in (None, progress)
            rows.progress = progress

    def resume(self, tables: Mapping[int, VirtualRows]) -> None:
        found = {index: rows.progress for index, rows in tables.items() if rows.progress}
        for index, progress in sorted(found.items(), key=lambda item: item[1]["step"]):
            self.states.clock.copy_(torch.tensor([progress["step"], progress["seed"]]))
            self.states.swept[index] = progress["swept"]
            for name, view in self.states.by_table[index].items():
                view.fill_(progress["states"].get(name, 0))


class _TableWide(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise KeyError(
            f"a virtual table has no view of {name!r}. Each row holds its own states: use "
            "bags.virtual_table(name).read(ids).states"
        )
