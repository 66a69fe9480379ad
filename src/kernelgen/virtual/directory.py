"""Maps a table and an id to a slot. templates/common/virtual/directory.h.j2 has the format."""

from types import ModuleType

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import BUCKET_WORDS, DIRECTORY, IDS_PER_BUCKET
from kernelgen.runtime.devices import synchronize
from kernelgen.runtime.memory import allocate, reach, zeros_in_own_pages
from kernelgen.stores.records import WORD
from kernelgen.stores.tensors import where

SLOT_BYTES = 20 + WORD * BUCKET_WORDS // IDS_PER_BUCKET


class Directory:
    """It keeps its size. A larger one takes over the tenants of a smaller, in their slots.

    One that is `on_host` lies in pinned memory. Wait for the device before looking at its tensors.
    """

    def __init__(
        self,
        capacity: int,
        kernels: ModuleType,
        device: torch.device,
        earlier: "Directory | None" = None,
        on_host: bool = False,
    ) -> None:
        self.capacity, self._kernels, self._device = capacity, kernels, device
        bucket_count = capacity // IDS_PER_BUCKET + 1
        # One block, since the host gives huge pages only to large ones.
        sizes = [bucket_count * BUCKET_WORDS, 2 * capacity, capacity // 2 + 1]
        if on_host:
            synchronize(device)
            self._block = zeros_in_own_pages((sum(sizes),), torch.int64)
            buckets = reach(self._block, device)
        else:
            self._block = allocate((sum(sizes),), torch.int64, device).zero_()
            buckets = self._block.data_ptr()
        _, tenants, stack = torch.split(self._block, sizes)
        self.tenants = tenants.view(capacity, 2)
        if earlier is not None:
            self.tenants[: earlier.capacity] = earlier.tenants[:capacity]
        vacant = where(self._owners == 0)
        stack.view(torch.int32)[: len(vacant)] = vacant.flip(0)  # the lowest slots are used first
        self._vacancies = torch.tensor([len(vacant)], device=device)
        self.row = DIRECTORY.row(
            tenants=buckets + WORD * sizes[0],
            capacity=capacity,
            buckets=buckets,
            bucket_count=bucket_count,
            vacant=buckets + WORD * (sizes[0] + sizes[1]),
            vacancies=self._vacancies.data_ptr(),
        )
        self._record = torch.tensor([self.row], device=device)
        if len(vacant) < capacity and earlier is not None:
            kernels.reindex(self._record, min(capacity, earlier.capacity))

    def __len__(self) -> int:
        """Waits for the device."""
        return self.capacity - int(self._vacancies)

    @property
    def ids(self) -> Tensor:
        return self.tenants[:, 0]

    @property
    def stamps(self) -> Tensor:
        return self.tenants.view(torch.int32)[:, 2]

    @property
    def dirty(self) -> Tensor:
        """A writable view: whether each row's home is behind."""
        return self.tenants.view(torch.bool)[:, 15]

    @property
    def occupied(self) -> Tensor:
        return self._owners != 0

    @property
    def bytes(self) -> int:
        return self._block.nbytes

    def owned_by(self, table: int) -> Tensor:
        return self._owners == table + 1

    def locate(self, table: int, ids: Tensor) -> Tensor:
        """The slot of each id, or -1."""
        slots: Tensor = self._kernels.locate(self._record, ids.to(self._device).contiguous(), table)
        return slots

    def vacate(self, slots: Tensor) -> None:
        self._kernels.vacate(self._record, slots)

    @property
    def _owners(self) -> Tensor:
        return self.tenants.view(torch.uint16)[:, 6].int()
