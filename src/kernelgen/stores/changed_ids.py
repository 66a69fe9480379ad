"""Sets of ids of any size, on disk. A set is the union of some runs: files of ascending ids."""

import os
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelgen.stores.manifest import StoreError
from kernelgen.stores.records import WORD

Ids = NDArray[np.int64]
_BLOCK_IDS = 1 << 14  # read from each run at a time
_BUFFER_IDS = 1 << 17
_MERGE_WIDTH = 4


class Run(NamedTuple):
    name: str
    size: int
    checksum: int


class RunFolder:
    """Runs never change, so any number of sets can share one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, blocks: Iterable[Ids]) -> Run:
        name, size, checksum = f"{uuid.uuid4().hex[:16]}.ids", 0, 0
        try:
            with open(self.path / name, "wb") as file:
                for block in blocks:
                    size += file.write(block.data) // WORD
                    checksum = zlib.crc32(block.data, checksum)
        except BaseException:
            (self.path / name).unlink(missing_ok=True)
            raise
        return Run(name, size, checksum)

    def union(self, runs: Iterable[Run]) -> Iterator[Ids]:
        """In ascending blocks. The first call opens every file, which may be removed from then."""
        with ExitStack() as stack:
            sources = [
                _blocks(stack.enter_context(open(self.path / run.name, "rb")), run)
                for run in set(runs)
            ]
            heads = {each: block for each in sources if (block := next(each, None)) is not None}
            while heads:
                last, parts = min(block[-1] for block in heads.values()), []
                for source, block in list(heads.items()):
                    taken = block.searchsorted(last, "right")
                    parts.append(block[:taken])
                    rest = block[taken:] if taken < len(block) else next(source, None)
                    if rest is None:
                        del heads[source]
                    else:
                        heads[source] = rest
                yield _distinct(np.concatenate(parts))

    def compact(self, runs: Iterable[Run]) -> list[Run]:
        """The same set in few runs. Only those of like size are merged, so an id seldom moves."""
        tiers = defaultdict(list)
        for run in sorted(set(runs)):
            tiers[run.size.bit_length() // 2].append(run)
        for tier in tiers.values():
            if len(tier) >= _MERGE_WIDTH:
                with suppress(OSError):  # they serve as they are, and damage must not stop training
                    tier[:] = [self.write(self.union(tier))]
        return [run for tier in tiers.values() for run in tier]

    def remove_others(self, runs: Iterable[Run]) -> None:
        for name in set(os.listdir(self.path)) - {run.name for run in runs}:
            with suppress(OSError):
                (self.path / name).unlink()


class ChangedIds:
    """A set that grows, with the newest ids in a buffer of fixed size."""

    def __init__(self, folder: RunFolder, runs: Sequence[Run] = ()) -> None:
        self.runs, self._folder = list(runs), folder
        self._buffer, self._count = np.empty(_BUFFER_IDS, np.int64), 0

    def add(self, ids: Ids) -> bool:
        """Returns whether `runs` has changed."""
        earlier = self.runs
        for start in range(0, len(ids), _BUFFER_IDS):
            part = ids[start : start + _BUFFER_IDS]
            if self._count + len(part) > _BUFFER_IDS:
                self.spill()
            self._buffer[self._count : self._count + len(part)] = part
            self._count += len(part)
        return self.runs is not earlier

    def spill(self) -> None:
        """Afterwards `runs` is the whole set."""
        if self._count:
            run = self._folder.write([_distinct(self._buffer[: self._count])])
            self.runs = self._folder.compact([*self.runs, run])
            self._count = 0


def _blocks(file: BinaryIO, run: Run) -> Iterator[Ids]:
    """The whole file is checked first, so that no wrong id is given out."""
    checksum = 0
    while data := file.read(_BLOCK_IDS * WORD):
        checksum = zlib.crc32(data, checksum)
    if (file.tell(), checksum) != (run.size * WORD, run.checksum):
        raise StoreError(f"{file.name} is damaged")
    file.seek(0)
    while data := file.read(_BLOCK_IDS * WORD):
        yield np.frombuffer(data, np.int64)


def _distinct(ids: Ids) -> Ids:
    """`np.unique` hashes before it sorts, which takes many times as long."""
    ids = np.sort(ids)
    return ids.compress(np.concatenate([[True], ids[1:] != ids[:-1]]))
