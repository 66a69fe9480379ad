"""A training adapter's weights and optimizer state, in the shapes and under the names of FBGEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm.bags import FlatBags, PackedBags
from kernelgen.fbgemm.enums import EmbeddingLocation
from kernelgen.fbgemm.flat_buffers import STATE_ORDER, Flat, flatten
from kernelgen.fbgemm.optimizers import COUNTER_SPECS
from kernelgen.optim import FusedOptimizer
from kernelgen.runtime.memory import mapped
from kernelgen.tables.table import HostTable

# The keys of what an update may depend on besides the rows' states, by the optimizer's names.
PROGRESS_KEYS = {
    "step": "iter",
    "seed": "rounding_seed",
    "swept": "last_sweep",
    "largest_counter": "largest_counter",
}


class DoesNotHavePrefix(Exception):
    """The optimizer has no state of that name."""


def latest_step(counts: Sequence[Tensor]) -> int:
    """Of `prev_iter`, it stands in for a step count that was not saved."""
    return max((int(each.max()) for each in counts if len(each)), default=0)


@dataclass
class Views:
    """Each method makes its views anew, since the tables may have moved or a cache be ahead."""

    bags: FlatBags | PackedBags
    fused: FusedOptimizer | None
    specs: Sequence[Any]  # FBGEMM's rows, dim, location and device of each table
    features: list[int]  # the table of each

    @property
    def has_counters(self) -> bool:
        return self.fused is not None and issubclass(self.fused.rule.rule, COUNTER_SPECS)

    def weights(self) -> list[Tensor]:
        bags = self.bags
        tables = bags.split_embedding_weights() if isinstance(bags, FlatBags) else bags.weights
        return self._trimmed(tables)

    def row_states(self) -> dict[str, list[Tensor]]:
        """Each table's view of the states that have a value for each row or weight."""
        if self.fused is None:
            return {}
        names = {state.name: state.name for state in self.fused.rule.states}
        if self.has_counters:  # FBGEMM keeps only the count that is in use, under one name
            faded = names.pop("faded_counter")
            if self.fused.defaults["counter_halflife"] >= 0:
                names["row_counter"] = faded
        tables = [self.fused.table_state(index) for index in range(len(self.specs))]
        return {
            name: self._trimmed([states[names[name]] for states in tables])
            for name in (*STATE_ORDER, *sorted(names.keys() - STATE_ORDER))
            if names.get(name) in tables[0]  # a virtual table's rows hold their own states
        }

    def table_states(self) -> dict[str, Tensor]:
        """The states that have one value for a table, each as a vector over the tables."""
        if self.fused is None:
            return {}
        numbers, settings = self.fused.updater.state.numbers, enumerate(self.fused.rule.settings)
        return {each.name: numbers[:, column] for column, each in settings if each.is_state}

    def progress(self) -> dict[str, Tensor]:
        """Those of `PROGRESS_KEYS` that the next update depends on."""
        needed = {} if self.fused is None else self.fused.updater.state.needed_progress()
        return {key: needed[name] for name, key in PROGRESS_KEYS.items() if name in needed}

    def flat(self, name: str) -> Flat:
        if (tables := self.weights() if name == "weights" else self.row_states().get(name)) is None:
            raise DoesNotHavePrefix(name)
        is_flat = isinstance(self.bags, FlatBags)  # its one parameter is always `weights_dev`
        locations = [EmbeddingLocation.DEVICE if is_flat else spec[2] for spec in self.specs]
        return flatten(tables, locations, is_weights=name == "weights")

    def on_device(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """Views of `weights` or a state as FBGEMM has them: only a HOST table's are the host's."""
        device = self.bags.device
        return [
            table if spec[2] == EmbeddingLocation.HOST else mapped(table, device)
            for table, spec in zip(tables, self.specs, strict=True)
        ]

    def states_on_device(self) -> dict[str, list[Tensor]]:
        return {name: self.on_device(tables) for name, tables in self.row_states().items()}

    def cached_tables(self) -> list[int]:
        """Those that keep some of their rows on the device."""
        tables = enumerate(self.bags.tables)
        return [at for at, table in tables if isinstance(table, HostTable) and table.cache_rows]

    def rows_fetched(self) -> int:
        """By the caches, so far. It waits for the device."""
        found = {} if isinstance(self.bags, FlatBags) else self.bags.statistics()
        return sum(found[str(self.bags.tables[at].name)].rows_read for at in self.cached_tables())

    def cache_counts(self) -> Tensor:
        """For each table, the ids that have been asked of its cache, and those that missed."""
        cached = {} if isinstance(self.bags, FlatBags) else self.bags.statistics()
        counts = (cached.get(str(table.name)) for table in self.bags.tables)
        return torch.tensor([(c.hits + c.misses, c.misses) if c else (0, 0) for c in counts])

    def _trimmed(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """A shard may have no rows, and its table then has one to spare."""
        return [table[: spec[0]] for table, spec in zip(tables, self.specs, strict=True)]
