"""Ids and records as the byte strings of a key-value database."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelgen.stores.manifest import StoreError
from kernelgen.stores.records import RecordLayout
from kernelgen.tables.table import FIRST_ID


def key_words(ids: Tensor) -> Tensor:
    """Big-endian with the sign flipped, so that keys sort as their ids do."""
    return torch.from_numpy((ids ^ FIRST_ID).numpy().byteswap()).view(-1, 1)


def encode_ids(ids: Tensor) -> list[bytes]:
    return encode_records(key_words(ids))


def decode_ids(keys: bytes) -> Tensor:
    swapped = torch.frombuffer(bytearray(keys), dtype=torch.int64).numpy().byteswap()
    return torch.from_numpy(swapped) ^ FIRST_ID


def encode_records(records: Tensor) -> list[bytes]:
    matrix = records.contiguous().numpy()
    values: list[bytes] = matrix.view(f"V{matrix.shape[1] * matrix.itemsize}")[:, 0].tolist()
    return values


def decode_records(values: Sequence[bytes | None], layout: RecordLayout, place: str) -> Tensor:
    if not values:
        return layout.blank(0)
    size, blank = layout.bytes, bytes(layout.bytes)
    present = [blank if value is None else value for value in values]
    if (sizes := set(map(len, present))) != {size}:
        # A row that was written before the table had an optimizer ends after its weights.
        if wrong := sizes - {size, RecordLayout(layout.weights).bytes}:
            raise StoreError(f"{place} is damaged: a row has {min(wrong)} bytes, not {size}")
        present = [value.ljust(size, b"\0") for value in present]
    return torch.frombuffer(bytearray().join(present), dtype=torch.int64).view(-1, layout.words)
