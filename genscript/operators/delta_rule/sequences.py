"""What every kernel of the layer shares: packed sequences, pools of states, and their faults."""

from dataclasses import dataclass

from kernelgen.genscript.arguments import Limit, Tensor
from kernelgen.genscript.dtypes import INDICES, DType
from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.variant import Variant

MAX_INDICES = 2**16  # on an accelerator, every pair of them is compared
PADDING_SLOT = -1


class FaultCode(FaultCodes):
    """A fault's subject is the count that the bad value does not fit."""

    BAD_OFFSET = (
        1,
        ValueError,
        "cu_seqlens[{position}] is {value}, but cu_seqlens must start at 0, never decrease, and "
        "stay within the number of tokens, {subject}",
    )
    BAD_SLOT = (
        2,
        IndexError,
        "state_indices[{position}] is {value}, but the pool has {subject} slots, and only "
        f"{PADDING_SLOT} marks padding",
    )
    BAD_CHUNK_COUNT = (
        3,
        ValueError,
        "cu_seqlens has {value} chunks by the end of sequence {position}, but cu_seqlens_cpu or "
        "chunk_indices gave {subject} in all",
    )
    REPEATED_SLOT = (
        4,
        ValueError,
        "state_indices[{position}] is {value}, and so is an earlier one: two sequences cannot "
        f"update one slot. Use {PADDING_SLOT} for padding",
    )
    BAD_SNAPSHOT = (
        5,
        IndexError,
        "snapshot_indices has {value} for token {position}, but the pool has {subject} slots, and "
        f"only {PADDING_SLOT} stores nothing",
    )
    REPEATED_SNAPSHOT = (
        6,
        ValueError,
        "snapshot_indices has {value} for token {position}, but another sequence reads or writes "
        "that slot",
    )


CU_SEQLENS = Tensor("cu_seqlens", INDICES, ("offset_count",), optional=True)
STATE_INDICES = Tensor("state_indices", INDICES, ("sequences",), optional=True, doc="into the pool")
SEQUENCES = {"sequences": "offset_count - 1 if offset_count else batch"}

PACKING_LIMITS = (
    Limit(
        "cu_seqlens is None or batch == 1",
        "cu_seqlens needs a batch of 1 that holds all tokens, got {batch}",
    ),
    Limit(
        "cu_seqlens is None or offset_count >= 2",
        "cu_seqlens must have 2 or more offsets: one more than sequences",
    ),
)


def pool_limits(pool: str) -> tuple[Limit, ...]:
    return (
        Limit(
            f"{pool} is None or state_indices is not None or slot_count >= sequences",
            f"{pool} has {{slot_count}} slots for {{sequences}} sequences",
        ),
        Limit(
            f"state_indices is None or sequences <= {MAX_INDICES}",
            f"state_indices can name up to {MAX_INDICES:,} slots, got {{sequences:,}}",
        ),
    )


@dataclass(frozen=True)
class OverSequences(Variant):
    operator = "delta_rule"

    dtype: DType

    padding_slot = PADDING_SLOT
    fault_codes = FaultCode
