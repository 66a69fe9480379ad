"""What declares an operator whose kernels you write yourself. See docs/own-operator.md."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from kernelgen.genscript.arguments import Access, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.backends import ASCEND, BACKENDS, CPU, CUDA, HIP, Backend
from kernelgen.genscript.dtypes import (
    BF16,
    BOOL,
    FLOATS,
    FP16,
    FP32,
    FP64,
    INDICES,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
)
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.hand_written import EntriesOf, HandWritten
from kernelgen.genscript.rules.watching import mistake_in
from kernelgen.genscript.signatures import Choice, Option, SizeOf, TypeOf
from kernelgen.genscript.variant import Implementation
from kernelgen.genscript.versions import Requirement
from kernelgen.runtime.hand_written import check, hand_written_function

__all__ = [
    "ASCEND",
    "BF16",
    "BOOL",
    "CPU",
    "CUDA",
    "FAULT_ARGUMENT",
    "FLOATS",
    "FP16",
    "FP32",
    "FP64",
    "HIP",
    "INDICES",
    "INT8",
    "INT32",
    "INT64",
    "UINT8",
    "Access",
    "DType",
    "Entry",
    "FaultCodes",
    "Implementation",
    "Limit",
    "Option",
    "Requirement",
    "Scalar",
    "SizeOf",
    "Tensor",
    "TypeOf",
    "check",
    "define",
]


def define(
    *,
    backends: Iterable[Backend] = BACKENDS.values(),
    faults: type[FaultCodes] | None = None,
    implementations: Iterable[Implementation] = (),
    requirements: Iterable[Requirement] = (),
    **choices: Choice,
) -> Callable[[EntriesOf], Callable[..., Any]]:
    """Decorates a function from the `choices` to the argument lists, and gives a torch function.

    Its kernels are the templates of its name, in `templates/` beside its file.
    """

    def decorate(function: EntriesOf) -> Callable[..., Any]:
        if not inspect.isfunction(function):
            raise SpecError(f"@operators.define takes a plain function, got {function!r}")
        listed = tuple(backends)
        try:
            if not listed or not all(isinstance(each, Backend) for each in listed):
                raise SpecError("its backends must be some of operators.CPU, CUDA, HIP and ASCEND")
            if inspect.signature(function).parameters.keys() != choices.keys():
                raise SpecError(f"its parameters must be its choices: ({', '.join(choices)})")
            declared = HandWritten(
                function, choices, listed, faults, tuple(implementations), tuple(requirements)
            )
            return hand_written_function(declared)
        except SpecError as error:
            raise mistake_in(function.__code__, function.__name__, error) from None

    return decorate
