"""Maps a table and an id to a slot. templates/common/virtual/directory.h.j2 has the format."""

from types import ModuleType

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import BUCKET_WORDS, DIRECTORY, IDS_PER_BUCKET
from kernelgen.runtime.memory import allocate
from kernelgen.stores.tensors import where


class Directory:
    """It keeps its size. A larger one takes over the tenants of a smaller, in their slots."""

    def __init__(
        self,
        capacity: int,
        kernels: ModuleType,
        device: torch.device,
        earlier: "Directory | None" = None,
    ) -> None:
        self.capacity, self._kernels, self._device = capacity, kernels, device
        buckets = capacity // IDS_PER_BUCKET + 1
        # One block, since the host gives huge pages only to large ones.
        sizes = [buckets * BUCKET_WORDS, 2 * capacity, capacity // 2 + 1]
        self._block = allocate((sum(sizes),), torch.int64, device).zero_()
        self._buckets, tenants, stack = torch.split(self._block, sizes)
        self.tenants, self._vacant = tenants.view(capacity, 2), stack.view(torch.int32)
        if earlier is not None:
            self.tenants[: earlier.capacity] = earlier.tenants[:capacity]
        vacant = where(self._owners == 0)
        self._vacant[: len(vacant)] = vacant.flip(0)  # so that the lowest slots are used first
        self._vacancies = torch.tensor([len(vacant)], device=device)
        self.row = DIRECTORY.row(
            tenants=self.tenants.data_ptr(),
            capacity=capacity,
            buckets=self._buckets.data_ptr(),
            bucket_count=buckets,
            vacant=self._vacant.data_ptr(),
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
