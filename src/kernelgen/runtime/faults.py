"""The host's side of `genscript/faults.py`: raises an error for bad data that a kernel found.

A kernel writes its first fault to a record on the device, and sets a word of host memory, the
mailbox. The host reads the mailbox without waiting, and fetches the record only once that is set.
Each thread has its own record, so an error reaches the thread that caused it and blocks no other.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.faults import FAULT, FaultCodes
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.graph_pools import outside_graph_pools

# Gives the words that messages use for a fault's `subject`, such as the name of a table.
Details = Callable[[int], Mapping[str, object]]

_REMEMBERED_FAULTS = 16
_SKIPPED = FAULT.fields.index("skipped")
# A kernel in flight may write to a mailbox whose record is gone, so pinned ones are reused and
# never freed. The next owner then finds no fault behind the flag, and clears it.
_retired_mailboxes: list[Tensor] = []
_records: "weakref.WeakValueDictionary[tuple[torch.device, int], FaultRecord]" = (
    weakref.WeakValueDictionary()
)

_monitors: "weakref.WeakValueDictionary[int, FaultMonitor]" = weakref.WeakValueDictionary()


class FaultRecord:
    """The `fault` argument of one thread's kernels on one device."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device, codes: type[FaultCodes], details: Details) -> None:
        self.device, self._codes, self._details = device, codes, details
        self.mailbox = torch.zeros(1, dtype=torch.int64, device="cpu")
        if device.type not in ("cpu", "meta"):
            try:
                self.mailbox = _retired_mailboxes.pop().zero_()
            except IndexError:
                self.mailbox = self.mailbox.pin_memory()
            weakref.finalize(self, _retired_mailboxes.append, self.mailbox)
        self._flag = ctypes.c_int64.from_address(self.mailbox.data_ptr())
        fields = dict.fromkeys(FAULT.fields, 0) | {"mailbox": self.mailbox.data_ptr()}
        self.tensor = torch.tensor(FAULT.row(**fields), device=device)
        self.address = self.tensor.data_ptr()
        _records[device, self.address] = self
        self.calls = 0
        self.rejected: list[range] = []  # the latest calls that were made while a fault was held

    @staticmethod
    def at(device: torch.device, address: int) -> "FaultRecord":
        """The record whose `address` this is, for code that can only pass numbers."""
        return _records[device, address]

    def begin_call(self) -> int:
        """Raise any fault that has arrived. Otherwise return a number for the coming call."""
        if self._flag.value:
            self._raise_fault()
        self.calls = call = self.calls + 1
        return call

    def poll(self) -> None:
        """Raise any fault that has arrived, without waiting for the device."""
        if self._flag.value:
            self._raise_fault()

    def check(self) -> None:
        """Wait for the device, and raise any fault."""
        synchronize(self.device)
        self.poll()

    def is_clear(self) -> bool:
        """Waits for the device, unless no call has ever used this record."""
        if self.calls:
            synchronize(self.device)
        return not self._flag.value

    def is_rejected(self, call: int) -> bool:
        """Whether a fault was held during that call, so that its results mean nothing."""
        return any(call in calls for calls in self.rejected)

    @property
    def skipped(self) -> int:
        if self.tensor.is_cpu:  # the FBGEMM adapters ask after every call, and indexing is slow
            return ctypes.c_int64.from_address(self.address + 8 * _SKIPPED).value
        synchronize(self.device)
        return 0 if self.tensor.is_meta else int(self.tensor[_SKIPPED])

    def _raise_fault(self) -> None:
        synchronize(self.device)
        fault = dict(zip(FAULT.fields, self.tensor.tolist(), strict=True))
        if fault["code"]:
            calls = range(fault["call"], self.calls + 1)
            self.rejected = [*self.rejected, calls][-_REMEMBERED_FAULTS:]
            self.tensor[FAULT.fields.index("code")] = 0
            synchronize(self.device)  # or a kernel on another stream could still see the code
        self._flag.value = 0
        if fault["code"]:
            kind = self._codes(fault["code"])  # type: ignore[call-arg]
            raise kind.error(kind.describe({**fault, **self._details(fault["subject"])}))


class _Lease(dict[torch.device, FaultRecord]):
    """The records of one thread. It is dropped when the thread ends."""


class FaultMonitor:
    """Owns the fault records of one module, or of one family of functions."""

    def __init__(self, codes: type[FaultCodes], details: Details = lambda subject: {}) -> None:
        self._codes, self._details = codes, details
        self._local = threading.local()
        self._lock = threading.Lock()
        self._leases: dict[FaultRecord, Callable[[], _Lease | None]] = {}
        _monitors[id(self)] = self

    def record(self, device: torch.device) -> FaultRecord:
        """The calling thread's record."""
        try:
            record: FaultRecord = self._local.lease[device]
        except (AttributeError, KeyError):
            record = self._lease(device)
        return record

    def reserve(self, device: torch.device) -> None:
        """Make a record ahead of its use, since none can be made while a graph is captured."""
        with self._lock:
            if not any(record.device == device for record in self._leases):
                self._leases[self._new_record(device)] = lambda: None

    def poll(self) -> None:
        """Raise any fault of this thread that has arrived, without waiting."""
        for record in self.own_records():
            record.poll()

    def own_records(self) -> list[FaultRecord]:
        return list(getattr(self._local, "lease", {}).values())

    def check(self) -> None:
        """Wait, and raise a fault of this thread or of one that has ended.

        A thread that has made no call, such as one that saves checkpoints, is told of any fault.
        """
        own = getattr(self._local, "lease", None)
        for record, lease in list(self._leases.items()):
            if own is None or lease() is own or lease() is None:
                record.check()

    @property
    def skipped(self) -> int:
        """How many ids the kernels have left out. Waits for the devices."""
        return sum(record.skipped for record in list(self._leases))

    def _lease(self, device: torch.device) -> FaultRecord:
        with self._lock:
            here = [each for each in self._leases if each.device == device]
            free = [each for each in here if self._leases[each]() is None]
            # During a capture nothing may wait or be allocated, so the graph may have to share one.
            if here and is_capturing(device):
                free = [each for each in free if not each.calls]
                if not free:
                    return here[0]
            lease: Any = vars(self._local).setdefault("lease", _Lease())
            record = next((each for each in free if each.is_clear()), None)
            record = record or self._new_record(device)
            self._leases[record], lease[device] = weakref.ref(lease), record
        return record

    def _new_record(self, device: torch.device) -> FaultRecord:
        return outside_graph_pools(device, partial(FaultRecord, device, self._codes, self._details))


def check_every_record() -> None:
    """Wait, and raise a fault of this thread, whichever module or operator owns the record."""
    monitors = filter(None, (reference() for reference in _monitors.valuerefs()))
    records = [record for monitor in monitors for record in monitor.own_records()]
    for device in {record.device for record in records}:
        synchronize(device)
    for record in records:
        record.poll()


def report_first(
    fault: Tensor, codes: Tensor, subject: int, positions: Tensor, values: Tensor
) -> None:
    """A kernel's `report` in plain torch, for the first code that is not 0. It does not wait."""
    if not len(codes):
        return
    first = (codes != 0).byte().argmax(0, keepdim=True)
    found = {"code": codes[first], "position": positions[first], "value": values[first]}
    found["subject"] = torch.full_like(first, subject)
    is_clear = fault[FAULT.fields.index("code")] == 0
    for name, number in found.items():
        field = fault.narrow(0, FAULT.fields.index(name), 1)
        field.copy_(number.where(is_clear, field))
    copy_to_mailbox(fault)


def copy_to_mailbox(fault: Tensor) -> None:
    """For a chip whose kernels cannot write to host memory. It does not wait for the device."""
    if (record := _records.get((fault.device, fault.data_ptr()))) is not None:
        record.mailbox.copy_(fault[:1], non_blocking=True)
