"""The names of a table's keys, and which of them holds an id."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgen.stores.encoding import decode_ids, key_words
from kernelgen.stores.server.connection import Arguments
from kernelgen.stores.tensors import distinct
from kernelgen.tables.table import FIRST_ID

BUCKETS = range(64)
ROWS_PER_COMMAND = 1024  # Lua can pass a command at most 8,000 arguments
_BUCKET_SHIFT = 58


@dataclass(frozen=True)
class Keys:
    table: str

    def __call__(self, *parts: object) -> str:
        return ":".join(map(str, ("kernelgen", self.table, *parts)))

    def rows(self, bucket: int) -> str:
        return f"kernelgen:{self.table}:rows:{bucket}"

    def log(self, log: int, bucket: int) -> str:
        """Log 0 has the name of the only log of formats 1 and 2."""
        return f"kernelgen:{self.table}:undo:{bucket}" + (f".{log}" if log else "")

    def all_rows(self) -> list[str]:
        return [self.rows(bucket) for bucket in BUCKETS]

    def all_logs(self, logs: Iterable[int]) -> list[str]:
        return [self.log(log, bucket) for log in logs for bucket in BUCKETS]


def buckets_between(first: int, last: int) -> range:
    return BUCKETS[_bucket_of(first) : _bucket_of(last) + 1]


def runs(ids: Tensor, *columns: Tensor) -> Iterator[tuple[int, Arguments]]:
    """Cuts ascending ids, each followed by its row of `columns`, into commands within a bucket."""
    if not len(ids):
        return
    arguments = Arguments.of(key_words(ids), *columns)
    buckets, counts = torch.unique_consecutive(ids >> _BUCKET_SHIFT, return_counts=True)
    start = 0
    for bucket, count in zip(buckets.tolist(), counts.tolist(), strict=True):
        for first in range(start, start + count, ROWS_PER_COMMAND):
            last = min(first + ROWS_PER_COMMAND, start + count)
            yield _bucket_of(bucket << _BUCKET_SHIFT), arguments.rows(slice(first, last))
        start += count


def ids_of(fields: bytes) -> Tensor:
    """Distinct and ascending, given the joined fields of some hashes."""
    return (
        distinct(decode_ids(fields)) if fields else torch.empty(0, dtype=torch.int64, device="cpu")
    )


def _bucket_of(id_: int) -> int:
    return (id_ - FIRST_ID) >> _BUCKET_SHIFT
