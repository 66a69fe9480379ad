"""All that a fused optimizer keeps on the tables' device."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import ReadScale, Sweep, state_argument
from kernelgen.genscript.rules.model import Optimizer, State
from kernelgen.genscript.rules.schedule import kernels_of, leaves_of
from kernelgen.runtime.loader import Kernel, bind, torch_dtype
from kernelgen.runtime.memory import allocate
from kernelgen.tables.layout import Group, Layout
from kernelgen.torch_compat.storage import sliceable


class Progress(TypedDict):
    """What a table needs, besides its rows and their states, to resume with the same bits."""

    step: int
    seed: int
    swept: int  # the step at which it was last swept
    states: dict[str, float]  # those that have one value for the whole table


class OptimizerState:
    """Until the tables move, these tensors only change in place: a CUDA graph may hold them."""

    clock: Tensor  # the step count and the rounding seed
    swept: Tensor  # the step at which each table was last swept
    numbers: Tensor  # for each table, its hyper-parameters and its table-wide states
    receipts: Tensor  # where each launch of a step leaves its ticket; at most two for each table

    def __init__(
        self, rule: Optimizer, layout: Layout, seed: int, stochastic_rounding: bool
    ) -> None:
        self.layout, self.stochastic_rounding, self._first_seed = layout, stochastic_rounding, seed
        self.configure(rule)
        self._start(layout)
        self.flats = [self._new_states(group) for group in layout.groups]

    def configure(self, rule: Optimizer) -> None:
        """A new rule must have the same states."""
        self.rule = rule
        self._names = list(map(state_argument, rule.states))
        self._kernels: dict[tuple[type, torch.dtype, torch.device], Kernel] = {}

    def kernel(self, kind: type[Sweep | ReadScale], weights: torch.dtype) -> Kernel:
        if (key := (kind, weights, self.layout.device)) not in self._kernels:
            self._kernels[key] = bind(kind(self.rule, DType.parse(weights)), self.layout.device)
        return self._kernels[key]

    def kernel_arguments(
        self, flats: Sequence[Tensor], per_row_only: bool = False
    ) -> dict[str, Tensor]:
        """What every kernel of the rule takes, given a tensor for each of its states."""
        named = zip(self._names, self.rule.states, flats, strict=True)
        states = {name: flat for name, state, flat in named if state.is_per_row or not per_row_only}
        return {**states, "settings": self.numbers, "clock": self.clock}

    @torch.inference_mode(False)
    def follow(self, layout: Layout) -> None:
        """Move beside the tables. A slab's states are its cache's to move, and start afresh."""
        old, device = self.layout, layout.device
        kept = {group.members: flats for group, flats in zip(old.groups, self.flats, strict=True)}
        flats = []
        for group in layout.groups:
            if device == old.device and group.members in kept:
                flats.append(kept[group.members])
                continue
            flats.append(self._new_states(group, device))
            for index, place in group.places.items():
                if not (group.holds_slabs or self.clock.is_meta):
                    earlier = self.of_rows(index)
                    for state, flat in zip(self.rule.states, flats[-1], strict=True):
                        view = place.rows(flat) if state.is_per_row else place.elements(flat)
                        view.copy_(earlier[state.name])
        if self.clock.is_meta:
            self._start(layout)
        self.clock, self.swept = self.clock.to(device), self.swept.to(device)
        self.receipts = self.receipts.to(device)
        if self.numbers.device != device:  # on Ascend, to() would round them to float32
            self.numbers = torch.empty_like(self.numbers, device=device).copy_(self.numbers)
        self.layout, self.flats = layout, flats

    def dtype_of(self, state: State, weights: torch.dtype) -> torch.dtype:
        return torch_dtype(state.dtype(DType.parse(weights)))

    def of_rows(self, index: int) -> dict[str, Tensor]:
        """Views of the states that have a value for each row or weight of a table, or its slab."""
        group, place = self.layout.locate(index)
        return {
            state.name: place.rows(flat) if state.is_per_row else place.elements(flat)
            for state, flat in zip(self.rule.states, self.flats[group], strict=True)
        }

    def table_wide(self, index: int) -> dict[str, Tensor]:
        """Views of the states that have one value for a table."""
        settings = enumerate(self.rule.settings)
        return {
            each.name: self.numbers[index, column] for column, each in settings if each.is_state
        }

    def progress(self) -> list[Progress]:
        """Of each table. It waits for the device."""
        if self.clock.is_meta:
            return [Progress(step=0, seed=self._first_seed, swept=0, states={})] * len(self.swept)
        step, seed = self.clock.tolist()
        columns = {each.name: at for at, each in enumerate(self.rule.settings) if each.is_state}
        return [
            Progress(
                step=step, seed=seed, swept=swept, states={n: row[c] for n, c in columns.items()}
            )
            for swept, row in zip(self.swept.tolist(), self.numbers.tolist(), strict=True)
        ]

    def needed_progress(self) -> dict[str, Tensor]:
        """Views of the parts of `progress` that an update of these tables depends on.

        "step" and "seed" have one value. "swept" and the table-wide states have one for each table.
        """
        read, types = leaves_of(self.rule), {group.dtype for group in self.layout.groups}
        types |= {self.dtype_of(state, each) for state in self.rule.states for each in types}
        rounds = self.stochastic_rounding and any(each.itemsize <= 2 for each in types)
        needed = {}
        if rounds or "step" in read:
            needed["step"] = self.clock[:1]
        if rounds:
            needed["seed"] = self.clock[1:]
        if "sweep" in kernels_of(self.rule):
            needed["swept"] = self.swept
        for column, setting in enumerate(self.rule.settings):
            if setting.is_state and setting.name in read:
                needed[setting.name] = self.numbers[:, column]
        return needed

    def resume(self, tables: Mapping[int, Progress]) -> None:
        """The step count and the seed become those of the table that is furthest on."""
        for index, progress in sorted(tables.items(), key=lambda item: item[1]["step"]):
            self.clock.copy_(torch.tensor([progress["step"], progress["seed"]], device="cpu"))
            self.host_step = progress["step"]
            self.swept[index] = progress["swept"]
            for name, view in self.table_wide(index).items():
                view.fill_(progress["states"].get(name, 0))

    def _start(self, layout: Layout) -> None:
        device, tables = layout.device, len(layout)
        self.clock = torch.tensor([0, self._first_seed], device=device)
        self.host_step = 0  # the step count as far as a cache knows it without waiting
        self.swept = torch.zeros(tables, dtype=torch.int64, device=device)
        shape = (tables, len(self.rule.settings))
        self.numbers = torch.zeros(shape, dtype=torch.float64, device=device)
        self.receipts = torch.zeros(2 * tables, 1, dtype=torch.int64, device=device)

    def _new_states(self, group: Group, device: torch.device | None = None) -> list[Tensor]:
        flats = []
        for state in self.rule.states:
            count = group.row_count if state.is_per_row else group.weight_count
            flat = allocate(
                (count,), self.dtype_of(state, group.dtype), device or self.layout.device
            )
            flats.append(sliceable(flat.fill_(state.start)))
        return flats
