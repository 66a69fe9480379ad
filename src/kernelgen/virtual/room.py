"""Makes sure that the slabs have room for a call's rows: after it has missed them, or before.

A host that does not wait must allow for every id being new. The kernels tell it, through the
outlook, how far that lets it go.
"""

import ctypes
import time

import torch

from kernelgen.genscript.operators.virtual import DEMAND, OUTLOOK, PLENTY, Home
from kernelgen.runtime.devices import synchronize
from kernelgen.runtime.memory import total_memory
from kernelgen.virtual.slabs import Slabs

# Room is made for this many batches, once less than half of that is left. It may take this part of
# the device's memory; where it would need more, the host waits.
_BATCHES, _MEMORY_SHARE = 4, 8


class Outlook(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in OUTLOOK.fields]


class Room:
    def __init__(self, slabs: Slabs, can_run_ahead: bool) -> None:
        self._slabs, self._device, self.can_run_ahead = slabs, slabs.device, can_run_ahead
        self.outlook = Outlook.from_address(slabs.outlook.data_ptr())
        self.sent = 0  # the ids of all calls so far
        self._is_gpu, self._memory = slabs.device.type == "cuda", total_memory(slabs.device)
        self._affordable_ids: int | None = None

    def wait(self) -> Outlook:
        if self._is_gpu:
            torch.cuda.current_stream(self._device).synchronize()
        return self.outlook

    def forget(self) -> None:
        """The slabs are about to change."""
        synchronize(self._device)
        self.outlook.horizon = self.outlook.room = 0
        self._affordable_ids = None

    def is_certain(self, entering: int, together: int) -> bool:
        """Whether so many more ids can enter, and so many be resident at once, whichever."""
        if together > self._slabs.assured:
            return False
        outlook = self.outlook
        # If there is room, but the host is too many batches ahead to count on it, it falls back.
        while self.sent + entering > outlook.horizon and 2 * outlook.room >= _BATCHES * entering:
            if not self._is_gpu or torch.cuda.current_stream(self._device).query():
                break
            time.sleep(0)
        return bool(self.sent + entering <= outlook.horizon)

    def can_afford(self, entering: int, together: int) -> bool:
        slabs = self._slabs.all
        if self._slabs.was_captured and together > self._slabs.assured:
            return False  # a larger slab would be the end of the graph, and may not be needed
        if self._affordable_ids is None:
            sizes = (s.layout.bytes * (1 if s.home is Home.DENSE else _BATCHES) for s in slabs)
            limits = [slab.most // _BATCHES for slab in slabs if slab.most < slab.all_rows]
            self._affordable_ids = min([self._memory // _MEMORY_SHARE // sum(sizes), *limits])
        return entering <= self._affordable_ids

    def make_ahead(self, entering: int, together: int) -> None:
        synchronize(self._device)
        slabs, room = self._slabs.all, _BATCHES * entering
        self._slabs.make_room([room] * len(slabs), [together] * len(slabs))
        self.outlook.room = PLENTY if all(slab.home is Home.DENSE for slab in slabs) else room
        self.outlook.horizon = self.sent + self.outlook.room

    def make_for_moves(self, must_all_fit: bool) -> None:
        """For those that have just been listed."""
        demands = dict(zip(DEMAND.fields, self._slabs.demands.T.tolist(), strict=True))
        together = map(sum, zip(demands["moves"], demands["pinned"], strict=True))
        self._slabs.make_room(demands["moves"], [count * must_all_fit for count in together])


def unprepared_graph() -> RuntimeError:
    return RuntimeError(
        "a CUDA graph needs a cache with a slot for every id of its step. Run one step of that "
        "size before the capture, or give the host tables more cache_rows"
    )
