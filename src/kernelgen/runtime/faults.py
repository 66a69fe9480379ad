"""The host's side of `genscript/faults.py`: learns of bad data that a kernel found."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.genscript.faults import FAULT

# A kernel in flight may write to a mailbox after its owner is gone, so none is ever freed.
_mailboxes: list[Tensor] = []
_mailbox_at: dict[tuple[torch.device, int], Tensor] = {}  # by the address of its `fault`


def copy_to_mailbox(fault: Tensor) -> None:
    """For a chip whose kernels cannot write to host memory. It does not wait for the device."""
    if (mailbox := _mailbox_at.get((fault.device, fault.data_ptr()))) is not None:
        mailbox.copy_(fault[:1], non_blocking=True)


class Fault(NamedTuple):
    code: int
    call: int
    subject: int
    position: int
    value: int


class FaultMonitor:
    """Owns the `fault` argument of kernels on one device."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            pinned = device.type not in ("cpu", "meta")
            mailbox = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=pinned)
            fields = dict.fromkeys(FAULT.fields, 0) | {"mailbox": mailbox.data_ptr()}
            self.tensor = torch.tensor(FAULT.row(**fields), device=device)
        _mailboxes.append(mailbox)
        _mailbox_at[self.tensor.device, self.tensor.data_ptr()] = mailbox
        # Nonzero once a kernel has reported. Reading it does not wait for the device.
        self.mailbox = ctypes.c_int64.from_address(mailbox.data_ptr())

    def take(self) -> Fault | None:
        """Wait for the device, then return and clear its fault."""
        fields = dict(zip(FAULT.fields, self.tensor.tolist(), strict=True))
        if not fields["code"]:
            return None
        self.mailbox.value = 0
        self.tensor[FAULT.fields.index("code")] = 0
        return Fault(*(fields[name] for name in Fault._fields))

    @property
    def skipped(self) -> int:
        return int(self.tensor[FAULT.fields.index("skipped")])
