"""The saved forms of the sketch in which a table counts its sightings of ids that have no row."""

import zlib

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import MOST_SKETCH_BYTES
from kernelgen.stores.records import WORD


def compress(counts: bytes) -> bytes:
    return zlib.compress(counts, 1) if counts else b""


def decompress(data: bytes) -> bytes:
    """Raises ValueError unless it is one whole sketch, or empty."""
    if not data:
        return b""
    stream = zlib.decompressobj()
    try:
        counts = stream.decompress(data, MOST_SKETCH_BYTES + 1)
    except zlib.error as error:
        raise ValueError(f"the sightings do not decompress ({error})") from error
    _check_size(len(counts))
    if not stream.eof or stream.unused_data:
        raise ValueError("the sightings do not end where they should")
    return counts


def to_tensor(counts: bytes) -> Tensor:
    return torch.frombuffer(bytearray(counts), dtype=torch.uint8).clone()


def from_tensor(counters: Tensor) -> bytes:
    counts = bytearray(len(counters))
    torch.frombuffer(counts, dtype=torch.uint8).copy_(counters)
    return bytes(counts)


def check_tensor(counters: object) -> None:
    if not isinstance(counters, Tensor) or (
        (counters.dtype, counters.ndim, counters.layout, counters.is_meta)
        != (torch.uint8, 1, torch.strided, False)
    ):
        raise ValueError("the sightings are not a dense vector of uint8 values")
    _check_size(len(counters))


def _check_size(size: int) -> None:
    """The kernels count in whole words."""
    if size > MOST_SKETCH_BYTES:
        raise ValueError(f"the sightings have more than {MOST_SKETCH_BYTES:,} bytes")
    if not size or size % WORD:
        raise ValueError(f"the sightings have {size:,} bytes, not a positive multiple of {WORD}")
