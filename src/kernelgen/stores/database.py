"""Records in one RocksDB database: a writer's working rows, or a commit's."""

import ctypes
import errno
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import rocksdict
import torch
from torch import Tensor

from kernelgen.stores.base import CommitView
from kernelgen.stores.encoding import decode_ids, decode_records, encode_ids, encode_records
from kernelgen.stores.manifest import StoreError, StoreFull
from kernelgen.stores.records import RecordLayout
from kernelgen.stores.tensors import pieces

_ROWS_PER_CALL = 1024  # so that their Python objects stay in the processor's cache
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_libc = ctypes.CDLL(None)
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database(CommitView):
    """`readers` share large reads. `ids` gives chunks of `chunk_rows`."""

    def __init__(self, handle: Any, place: str, readers: Executor, chunk_rows: int) -> None:
        self._handle, self._place, self._readers = handle, place, readers
        self.chunk_rows = chunk_rows
        _databases.add(self)
        self.has_failed = False  # RocksDB then takes no more writes until it is reopened
        self._write_options = rocksdict.WriteOptions()
        self._write_options.disable_wal = True  # type: ignore[assignment,method-assign]

    def get(self, ids: Tensor, layout: RecordLayout) -> Tensor:
        records = torch.empty(len(ids), layout.words, dtype=torch.int64, device="cpu")
        parts = deque(_parts(ids, records))
        reads: list[Future[None]] = []
        with reporting("read", self._place):
            with suppress(RuntimeError):  # an executor takes no work once the interpreter is ending
                while len(parts) > 1 or (reads and parts):
                    reads.append(self._readers.submit(self._read, *parts[0], layout))
                    parts.popleft()
            for read in wait(reads).done if reads else ():
                read.result()
            for part in parts:
                self._read(*part, layout)
        return records

    def _read(self, ids: Tensor, records: Tensor, layout: RecordLayout) -> None:
        """rocksdict releases the GIL. NumPy copies, since torch would start threads of its own."""
        values = self._handle.get(encode_ids(ids))
        records.numpy()[:] = decode_records(values, layout, self._place).numpy()

    def put(self, ids: Tensor, records: Tensor) -> None:
        for part, values in _parts(ids, records):
            batch = rocksdict.WriteBatch(raw_mode=True)
            deque(map(batch.put, encode_ids(part), encode_records(values)), maxlen=0)
            with self._writing():
                self._handle.write(batch, self._write_options)

    def erase(self, ids: Tensor) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        deque(map(batch.delete, encode_ids(ids)), maxlen=0)
        with self._writing():
            self._handle.write(batch, self._write_options)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        start, end = encode_ids(torch.tensor([first, last], device="cpu"))
        while keys := self._keys(start, end):
            yield decode_ids(b"".join(keys))
            start = keys[-1] + b"\0"

    def _keys(self, start: bytes, end: bytes) -> list[bytes]:
        """A cursor keeps the database open, so none outlives this call."""
        keys: list[bytes] = []
        limit = self.chunk_rows
        with reporting("read", self._place):
            cursor = self._handle.iter()
            try:
                cursor.seek(start)
                while len(keys) < limit and cursor.valid() and (key := cursor.key()) <= end:
                    keys.append(key)
                    cursor.next()
                cursor.status()
            finally:
                del cursor
        return keys

    def write_checkpoint(self, path: Path) -> None:
        with self._writing():
            self._handle.flush()
        rocksdict.Checkpoint(self._handle).create_checkpoint(str(path))

    def total(self, *properties: str) -> int:
        return sum(self._handle.property_int_value(f"rocksdb.{name}") for name in properties)

    def close(self) -> None:
        with suppress(Exception):  # all that it can fail to write is about to be removed
            self._handle.close()

    def leave_to_parent(self) -> None:
        """In a forked child, freeing it would wait for threads that only the parent has."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._handle))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # RocksDB resumes by itself once a full disk has room.
            reason = str(error)
            self.has_failed = reason.startswith(("IO", "Corr")) and _NO_ROOM[0] not in reason
            raise


def _leave_to_parent() -> None:
    for database in _databases:
        database.leave_to_parent()
    # As a process ends, RocksDB joins its threads, and crashes for want of them. This comes first.
    if hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc["_exit"], None)


os.register_at_fork(after_in_child=_leave_to_parent)


def open_for_writing(path: Path, buffer_bytes: int) -> Any:
    options = _options()
    options.set_write_buffer_size(buffer_bytes)
    return rocksdict.Rdict(str(path), options)


def open_for_reading(files: Sequence[Path], holds_files: bool) -> Any:
    """rocksdict writes to any folder that it opens, so it is given one of links.

    With `holds_files` every file is opened and its index read, and then they may be removed.
    """
    options = _options()
    options.set_max_open_files(-1 if holds_files else 20)
    with TemporaryDirectory(prefix="kernelgen-") as links:
        for file in files:
            Path(links, file.name).symlink_to(file)
        if not files:  # a store that has had no commit
            rocksdict.Rdict(links, options).close()
        return rocksdict.Rdict(links, options, access_type=rocksdict.AccessType.read_only(False))


def _options() -> Any:
    """For point reads of values that do not compress."""
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_size(2048)
    blocks.set_data_block_index_type(rocksdict.DataBlockIndexType.binary_and_hash())
    blocks.set_index_block_restart_interval(16)  # shrinks the index, which stays in memory
    blocks.set_bloom_filter(10, False)
    blocks.disable_cache()  # the slab is the cache
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_target_file_size_base(256 << 20)
    options.set_max_file_opening_threads(1)  # each thread would keep freed memory of its own
    # Tiered merges rewrite a row far less often than levels do.
    merges = rocksdict.UniversalCompactOptions()
    merges.min_merge_width, merges.size_ratio = 4, 50
    options.set_universal_compaction_options(merges)
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_level_zero_slowdown_writes_trigger(24)
    options.set_level_zero_stop_writes_trigger(36)
    options.set_keep_log_file_num(1)
    return options


@contextmanager
def reporting(action: str, place: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:  # rocksdict raises the base class
        kind = StoreFull if any(text in str(error) for text in _NO_ROOM) else StoreError
        raise kind(f"cannot {action} {place}: {error}") from error


def _parts(ids: Tensor, records: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(pieces(ids, _ROWS_PER_CALL), pieces(records, _ROWS_PER_CALL), strict=True)
