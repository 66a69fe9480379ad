"""All that a fused optimizer keeps on the tables' device."""

import torch
from torch import Tensor

from kernelgen.embedding.layout import Group, Layout
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.rules.model import Optimizer, State
from kernelgen.runtime.loader import torch_dtype
from kernelgen.runtime.memory import allocate


class States:
    """These tensors are only ever changed in place, since a CUDA graph holds their addresses."""

    def __init__(self, rule: Optimizer, layout: Layout, device: torch.device, seed: int) -> None:
        self._first_seed = seed
        self.clock = torch.tensor([0, seed], device=device)  # the step count and rounding seed
        self.swept = torch.zeros(len(layout), dtype=torch.int64, device=device)
        shape = (len(layout), len(rule.settings))
        self.numbers = torch.zeros(shape, dtype=torch.float64, device=device)
        self.flats = [
            [_zeros(state, group, device) for state in rule.states] for group in layout.groups
        ]
        # A slab's states are its cache's to move and save.
        self.by_table: list[dict[str, Tensor]] = []
        for group, place in map(layout.locate, range(len(layout))):
            is_slab = layout.groups[group].holds_slabs
            views = {} if is_slab else self.of_rows(rule, layout, place.index)
            for column, setting in enumerate(rule.settings):
                if setting.is_state:
                    views[setting.name] = self.numbers[place.index, column]
            self.by_table.append(views)

    def of_rows(self, rule: Optimizer, layout: Layout, index: int) -> dict[str, Tensor]:
        group, place = layout.locate(index)
        return {
            state.name: place.rows(flat) if state.is_per_row else place.elements(flat)
            for state, flat in zip(rule.states, self.flats[group], strict=True)
        }

    def resize(self, rule: Optimizer, old: Layout, new: Layout) -> None:
        """Give new, empty tensors to the groups whose slabs change size."""
        device = self.clock.device
        self.flats = [
            flats
            if group.has_sizes_of(earlier)
            else [_zeros(s, group, device) for s in rule.states]
            for earlier, group, flats in zip(old.groups, new.groups, self.flats, strict=True)
        ]

    def moved(self, rule: Optimizer, layout: Layout, device: torch.device) -> "States":
        """A copy beside other tables. From the meta device, it starts afresh."""
        new = States(rule, layout, device, self._first_seed)
        if not self.clock.is_meta:
            new.clock.copy_(self.clock)
            new.swept.copy_(self.swept)
            for views, earlier in zip(new.by_table, self.by_table, strict=True):
                for name, view in views.items():
                    view.copy_(earlier[name])
        return new


def _zeros(state: State, group: Group, device: torch.device) -> Tensor:
    count = group.row_count if state.is_per_row else group.weight_count
    return allocate((count,), torch_dtype(state.dtype(DType.parse(group.dtype))), device).zero_()
