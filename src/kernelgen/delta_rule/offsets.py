"""Reads `cu_seqlens` on the host, for the two callers that must know the lengths."""

from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kernelgen.delta_rule.faults import bad_offset

# Every layer of a model passes the same tensor, and only the first should wait for the device.
_known: Any = WeakTensorKeyDictionary()


def lengths_of(cu_seqlens: Tensor, tokens: int) -> list[int]:
    if cu_seqlens.dim() != 1 or cu_seqlens.is_floating_point():
        raise ValueError(
            f"cu_seqlens must be 1-D integers, got {cu_seqlens.dtype} {list(cu_seqlens.shape)}"
        )
    offsets = _read(cu_seqlens)
    for position, offset in enumerate(offsets):
        lowest = tokens if position + 1 == len(offsets) else offsets[max(position - 1, 0)]
        if not lowest <= offset <= (tokens if position else 0) or offset < 0:
            raise bad_offset(tokens, position, offset)
    return [end - start for start, end in pairwise(offsets)]


def _read(tensor: Tensor) -> list[int]:
    if tensor.is_cpu or tensor.is_inference():  # the latter does not count its changes
        return tensor.tolist()
    version, offsets = _known.get(tensor, (None, []))
    if version != tensor._version:
        offsets = tensor.tolist()
        _known[tensor] = tensor._version, offsets
    return list(offsets)
