"""Hand-written operators, declared as a user would. Their kernels are in templates/."""

from enum import IntEnum

from kernelgen import operators
from kernelgen.operators import (
    CPU,
    CUDA,
    FAULT_ARGUMENT,
    FP32,
    HIP,
    INDICES,
    Access,
    Entry,
    FaultCodes,
    Implementation,
    Limit,
    Option,
    Scalar,
    SizeOf,
    Tensor,
)

X = Tensor("x", FP32, ("rows", "width"))
Y = Tensor("y", FP32, ("rows",), Access.OUTPUT)


class Flaw(IntEnum):
    """In the order of templates/common/flaws.h."""

    NONE = 0
    SKIPS_THE_LAST_ROW = 1
    WRITES_PAST_THE_END = 2
    READS_PAST_THE_END = 3
    CHANGES_ITS_INPUT = 4
    IS_SLIGHTLY_OFF = 5
    HAS_A_WRONG_GRADIENT = 6
    ASSUMES_32_LANES = 7
    LACKS_A_BARRIER = 8


@operators.define(backends=(CPU, CUDA, HIP))
def flawed_sum():
    """Adds up each row, with the mistake that `flaw` names."""
    flaw, d_y = Scalar("flaw"), Tensor("d_y", FP32, ("rows",))
    d_x = Tensor("d_x", FP32, X.shape, Access.OUTPUT)
    return Entry("forward", "Sum.", (X, flaw, Y)), Entry("backward", "Spread.", (X, flaw, d_y, d_x))


class PickFault(FaultCodes):
    BAD_COLUMN = 1, IndexError, "row {position} has no column {value}"


@operators.define(faults=PickFault, negated=Option("negated"))
def pick(negated):
    """One element of each row, plus any bias."""
    columns, bias = Tensor("columns", INDICES, ("rows",)), Tensor("bias", FP32, (1,), optional=True)
    limits = (Limit("width > 0", "x has no columns"),)
    return Entry("forward", "Pick.", (X, columns, bias, Y, FAULT_ARGUMENT), limits=limits)


@operators.define(
    backends=(CPU,),
    implementations=[Implementation("tuned/bump/bump.cpp.j2", (CPU,), targets=("avx2",))],
    width=SizeOf("x", 1, 64, "width"),
)
def bump(width):
    """Adds 1 in place, and gives what the first column held."""
    return Entry("forward", "Bump.", (Tensor("x", FP32, ("rows", width), Access.MUTATE), Y))
