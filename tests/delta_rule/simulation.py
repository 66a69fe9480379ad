"""Two more ways to run GPU kernels on the host: the Hopper kernels, and HIP's Triton kernels."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import digest
from kernelgen.genscript.backends import HIP
from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.operators.delta_rule.rule import HOPPER, TRITON, WithHopperKernel
from kernelgen.genscript.operators.delta_rule.sequences import FaultCode
from kernelgen.runtime import loader
from kernelgen.runtime.devices import RUNTIMES
from kernelgen.runtime.dispatch import monitor_for
from tests.ascend import interpreter, toolkit
from tests.hip.emulation import EmulatedRuntime, HostToolchain
from tests.simulation import standing_in

STAND_IN = Path(__file__).with_name("stand_in")


class HopperToolchain(HostToolchain):
    def identity(self):
        return super().identity() + digest([path.read_text() for path in STAND_IN.rglob("*.h")])

    def command(self, *arguments):
        compiler, *rest = super().command(*arguments)
        return [compiler, f"-I{STAND_IN}", "-Wl,-Bsymbolic", *rest]


@contextmanager
def emulated_hopper():
    """The emulator takes HIP's spelling, so the HIP backend is given the Hopper kernels."""
    on_hip = replace(HOPPER, backends=(HIP,), targets=None)
    with (
        patch.dict(TOOLCHAINS, hip=HopperToolchain()),
        patch.object(WithHopperKernel, "implementations", (on_hip, TRITON)),
        patch.object(loader, "load_for", loader.load_for.__wrapped__),
        standing_in(EmulatedRuntime(32, ("-O1",))) as device,
    ):
        yield device


class _WithMailbox(list):
    """The memory that the interpreter lets a kernel touch. A GPU's also writes to its mailbox."""

    def __setitem__(self, where, extents):
        monitors = map(monitor_for, (FaultCode, FaultCodes))  # Backward reports to the second.
        mailboxes = [each.record(torch.device("cpu")).mailbox.data_ptr() for each in monitors]
        super().__setitem__(where, sorted([*extents, *((at, at + 7) for at in mailboxes)]))


@contextmanager
def interpreted_hip():
    """Inside an emulated HIP device, sends its Triton kernels to the interpreter."""
    toolkit.require(toolkit.TRITON)
    with (
        patch.object(RUNTIMES["hip"], "selecting", lambda device: interpreter.visible()),
        patch.object(interpreter, "CORES", 2**22),
        patch.object(interpreter, "_extents", _WithMailbox()),
    ):
        yield
