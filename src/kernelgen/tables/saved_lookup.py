"""What a forward pass keeps for its gradient. `genscript/operators/embedding.py` has the format."""

from dataclasses import dataclass

from torch import Tensor

from kernelgen.runtime.faults import FaultRecord
from kernelgen.tables.layout import Layout

LOW_WORD = 2**32 - 1


@dataclass(slots=True, weakref_slot=True, eq=False)
class SavedLookup:
    """The kernel's own copy of the ids that it checked, so that the caller may reuse theirs."""

    layout: Layout  # that of the keys in `entries`
    faults: FaultRecord
    call: int
    entries: Tensor
    routes: Tensor | None = None
    winners: Tensor | None = None
    read_scales: Tensor | None = None  # by which a spec's `read_scale` multiplied each row
    ids: Tensor | None = None  # a cache's copy of the batch, with which it finds the rows again
    stamp: int = 0  # of the cache's turn, whose slots are in `entries`
    version: int = 0  # of the weights that were read

    @property
    def is_rejected(self) -> bool:
        return bool(self.faults.rejected) and self.faults.is_rejected(self.call)

    def bag_shares(self) -> Tensor:
        """For each id, 1 over the number of ids present in its bag."""
        assert self.routes is not None
        starts = keys_of(self.routes)
        bags = (starts != starts.roll(1)).cumsum(0)
        *_, is_present = self.layout.rows_of(keys_of(self.entries))
        sizes = bags.new_zeros(len(bags) + 1).scatter_add_(0, bags, is_present.long())
        return sizes[bags].clamp_(min=1).float().reciprocal_()


def keys_of(entries: Tensor) -> Tensor:
    return entries >> 32 & LOW_WORD


def with_keys(entries: Tensor, keys: Tensor) -> Tensor:
    return keys << 32 | entries & LOW_WORD
