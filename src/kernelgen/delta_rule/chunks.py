"""Counts the chunks of packed sequences, on which the shape of the state pass's h depends."""

from itertools import pairwise

from torch import Tensor

from kernelgen.genscript.operators.delta_rule.rule import MAX_STATES
from kernelgen.genscript.operators.delta_rule.sequences import FaultCode
from kernelgen.runtime.host_reads import until_changed

# Up to so many sequences, it is quicker for each task to count the chunks before its own.
_FEW_SEQUENCES = 256


@until_changed  # Every layer of a model passes the same tensor, and only the first should wait.
def count_chunks(cu_seqlens: Tensor, tokens: int, chunk_size: int) -> int:
    if cu_seqlens.is_floating_point():
        raise TypeError(f"cu_seqlens must hold integers, got {cu_seqlens.dtype}")
    if len(cu_seqlens) > MAX_STATES + 1:
        raise ValueError(f"cu_seqlens can have up to {MAX_STATES:,} sequences")
    offsets: list[int] = cu_seqlens.tolist()
    if offsets[:1] != [0] or offsets[-1] > tokens or offsets != sorted(offsets):
        for position, offset in enumerate(offsets):
            lowest = offsets[max(position - 1, 0)]
            if not lowest <= offset <= (tokens if position else 0) or offset < 0:
                fault = FaultCode.BAD_OFFSET
                raise fault.error(
                    fault.message.format(subject=tokens, position=position, value=offset)
                )
    return -sum((start - end) // chunk_size for start, end in pairwise(offsets))


def chunk_ends(cu_seqlens: Tensor | None, chunk_size: int) -> Tensor | None:
    """The running count of chunks, computed on the device, if the kernel should be given it."""
    if cu_seqlens is None or not _FEW_SEQUENCES < cu_seqlens.numel() - 1 <= MAX_STATES:
        return None
    return ((cu_seqlens.diff() + (chunk_size - 1)) // chunk_size).cumsum(0)
