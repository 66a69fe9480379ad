"""What a cache knows of one table. It outlives the cache, which is made anew for each device."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from kernelgen.genscript.operators.virtual import Home
from kernelgen.stores.base import Store
from kernelgen.stores.dense import DenseStore
from kernelgen.stores.records import RecordLayout
from kernelgen.tables.first_weights import FirstWeights


@dataclass(eq=False)
class Member:
    layout: RecordLayout
    behind: Store | None  # with none, its rows are in memory alone
    limit: int | None = None  # of the rows that stay resident between steps
    is_limit_given: bool = True  # otherwise it is a default, which may be lowered
    padding_id: int | None = None
    first_weights: FirstWeights = field(default_factory=lambda: FirstWeights(0, 0.0, 0.0, True))
    reads_zeros: bool = False
    admit_after: int = 1
    sightings: Tensor | None = None  # the counters by which ids are admitted
    earlier_tallies: Counter[str] = field(default_factory=Counter)
    # Ids and records that have left an earlier cache, and have yet to enter the present one.
    unplaced: list[tuple[Tensor, Tensor, RecordLayout]] = field(default_factory=list)

    @property
    def home(self) -> Home:
        if self.behind is None:
            return Home.NONE if self.limit is None else Home.ARENA
        return Home.DENSE if isinstance(self.behind, DenseStore) else Home.STORE

    @property
    def id_limit(self) -> int:
        """The rows of a host table, or else 0."""
        return self.behind.rows if isinstance(self.behind, DenseStore) else 0
