"""Raises what the kernels found. Plain draws, chains and each processor have a record each."""

from torch import Tensor

from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.operators.sampling.chain import ChainFault
from kernelgen.genscript.operators.sampling.plain import FaultCode
from kernelgen.runtime.dispatch import monitor_for
from kernelgen.sampling.processors import processors_fault_codes


def check() -> None:
    """Wait for the devices, and raise if one of this thread's draws had bad input."""
    kinds: list[type[FaultCodes]] = [FaultCode, ChainFault]
    for codes in kinds + processors_fault_codes():
        monitor_for(codes).check()


def refuse_nan(name: str, values: Tensor, codes: type[FaultCodes]) -> None:
    """This allocates, so it follows a draw, which checks the limits."""
    if values.isnan().any():
        monitor_for(codes).poll()  # or the next call would raise the kernel's report of it
        raise ValueError(f"{name} contains NaN")
