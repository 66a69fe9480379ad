"""Rows in an embedded RocksDB. A commit is a checkpoint, so there is no write-ahead log."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelgen.stores.base import DurableStore, import_extra
from kernelgen.stores.encoding import decode_ids, decode_records, encode_ids, encode_records
from kernelgen.stores.folder import Folder
from kernelgen.stores.manifest import Manifest, StoreError, StoreFull
from kernelgen.stores.tensors import pieces

_ROWS_PER_CALL = 1024  # so that their Python objects stay in the processor's cache
_MOST_READERS = 8
_first_process: dict[str, int] = {}


class RocksStore(DurableStore):
    def __init__(self, path: Path, buffer_bytes: int) -> None:
        self._rocks = import_extra("rocksdict", "ssd", "a virtual table with a path")
        if _first_process.setdefault("id", os.getpid()) != os.getpid():
            raise StoreError(
                f"cannot open {path} in a fork of a process that has used RocksDB, whose threads "
                'do not survive a fork. Start this process with the "spawn" method'
            )
        self.place = str(path)
        self._buffer_bytes = buffer_bytes
        self._db: Any = None
        self._readers = ThreadPoolExecutor(
            min(_MOST_READERS, os.cpu_count() or 1), "kernelgen-read"
        )
        self._write_options = self._rocks.WriteOptions()
        self._write_options.disable_wal = True
        with self._reporting("open"):
            self._folder = Folder(path)
        try:
            self.committed, self.prepared = self._folder.manifests()
            if self.committed is not None:
                self._folder.verify(self.committed)
        except BaseException:
            self._folder.unlock()
            raise

    def open(self, manifest: Manifest) -> None:
        with self._reporting("open"):
            if self.committed is None:
                self._folder.create(manifest)
                self.committed = manifest
            self.layout, self.prepared = self.committed.layout, None
            self._folder.restart_work(self.committed)
            self._db = self._rocks.Rdict(str(self._folder.work), self._options())

    def _options(self) -> Any:
        """For point reads of values that do not compress."""
        rocks = self._rocks
        blocks = rocks.BlockBasedOptions()
        blocks.set_block_size(2048)
        blocks.set_data_block_index_type(rocks.DataBlockIndexType.binary_and_hash())
        blocks.set_index_block_restart_interval(16)  # shrinks the index, which stays in memory
        blocks.set_bloom_filter(10, False)
        blocks.disable_cache()  # the slab is the cache
        options = rocks.Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocks.DBCompressionType.none())
        options.set_write_buffer_size(self._buffer_bytes)
        options.set_memtable_prefix_bloom_ratio(0.02)
        options.set_memtable_whole_key_filtering(True)
        options.set_target_file_size_base(256 << 20)
        # Tiered merges rewrite a row far less often than levels do.
        merges = rocks.UniversalCompactOptions()
        merges.min_merge_width, merges.size_ratio = 4, 50
        options.set_universal_compaction_options(merges)
        options.set_compaction_style(rocks.DBCompactionStyle.universal())
        options.set_level_zero_file_num_compaction_trigger(8)
        options.set_level_zero_slowdown_writes_trigger(24)
        options.set_level_zero_stop_writes_trigger(36)
        options.set_keep_log_file_num(1)
        return options

    def get(self, ids: Tensor) -> Tensor:
        records = torch.empty(len(ids), self.layout.words, dtype=torch.int64, device="cpu")
        parts = list(_parts(ids, records))
        with self._reporting("read"):
            if len(parts) == 1:
                self._read(*parts[0])
            else:
                for read in wait([self._readers.submit(self._read, *part) for part in parts]).done:
                    read.result()
        return records

    def _read(self, ids: Tensor, records: Tensor) -> None:
        """rocksdict releases the GIL. NumPy copies, since torch would start threads of its own."""
        values = self._db.get(encode_ids(ids))
        records.numpy()[:] = decode_records(values, self.layout, self.place).numpy()

    def put(self, ids: Tensor, records: Tensor) -> None:
        with self._reporting("write"):
            self._check_room(len(ids))
            for part, values in _parts(ids, records):
                batch = self._rocks.WriteBatch(raw_mode=True)
                deque(map(batch.put, encode_ids(part), encode_records(values)), maxlen=0)
                self._db.write(batch, self._write_options)

    def erase(self, ids: Tensor) -> None:
        with self._reporting("write"):
            self._check_room(len(ids))
            batch = self._rocks.WriteBatch(raw_mode=True)
            deque(map(batch.delete, encode_ids(ids)), maxlen=0)
            self._db.write(batch, self._write_options)

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        start, end = encode_ids(torch.tensor([first, last], device="cpu"))
        while keys := self._keys(start, end):
            yield decode_ids(b"".join(keys))
            start = keys[-1] + b"\0"

    def _keys(self, start: bytes, end: bytes) -> list[bytes]:
        """A cursor keeps the database open, so none outlives this call."""
        keys: list[bytes] = []
        limit = self.chunk_rows
        with self._reporting("read"):
            cursor = self._db.iter()
            try:
                cursor.seek(start)
                while len(keys) < limit and cursor.valid() and (key := cursor.key()) <= end:
                    keys.append(key)
                    cursor.next()
                cursor.status()
            finally:
                del cursor
        return keys

    def prepare(self, manifest: Manifest) -> None:
        assert self.committed is not None
        with self._reporting("commit to"):
            self._folder.remove_other_commits(self.committed)
            self._check_room(0)
            self._db.flush()
            checkpoint = self._folder.checkpoint_of(manifest)
            self._rocks.Checkpoint(self._db).create_checkpoint(str(checkpoint))
            self.prepared = self._folder.prepare(manifest)

    def _check_room(self, more_rows: int) -> None:
        """Once RocksDB itself has met a full disk, it takes no more writes until it is reopened."""
        rows = more_rows + self._total("num-entries-active-mem-table", "num-entries-imm-mem-tables")
        needed = rows * (self.layout.bytes + 64) + (256 << 10)
        if shutil.disk_usage(self._folder.work).free < needed:
            raise StoreFull(f"cannot write {self.place}: No space left on device")

    def publish(self) -> None:
        assert self.prepared is not None
        with self._reporting("commit to"):
            self._folder.verify(self.prepared)
            self._folder.publish(self.prepared)
        self.committed, self.prepared = self.prepared, None

    def close(self) -> None:
        self._readers.shutdown(wait=False)
        if self._db is not None:
            with suppress(Exception):  # all that it can fail to write is about to be removed
                self._db.close()
            self._db = None
            shutil.rmtree(self._folder.work, ignore_errors=True)
        self._folder.unlock()

    @property
    def memory_bytes(self) -> int:
        return self._total("size-all-mem-tables", "estimate-table-readers-mem")

    @property
    def stored_bytes(self) -> int:
        return self._total("total-sst-files-size")

    def _total(self, *properties: str) -> int:
        return sum(self._db.property_int_value(f"rocksdb.{name}") for name in properties)

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:  # rocksdict raises the base class
            raise StoreError(f"cannot {action} {self.place}: {error}") from error


def _parts(ids: Tensor, records: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(pieces(ids, _ROWS_PER_CALL), pieces(records, _ROWS_PER_CALL), strict=True)
