"""Opens the store that a virtual table names. Each is imported only if it is used."""

from pathlib import Path

from kernelgen.stores.base import DurableStore, import_extra
from kernelgen.tables.tiers import DEFAULT_CACHE_BYTES
from kernelgen.tables.virtual_table import VirtualTable


def connect(table: VirtualTable) -> DurableStore | None:
    if table.url is not None:
        from kernelgen.stores.server import ServerStore

        return ServerStore(table.url, str(table.name), read_only=table.read_only)
    if table.path is not None:
        import_extra("rocksdict", "ssd", "a virtual table with a path")
        from kernelgen.stores.rocks import RocksReader, RocksWriter

        path, may_use_spare = Path(table.path), table.commit is not None
        if table.read_only:
            return RocksReader(path, may_use_spare)
        return RocksWriter(path, may_use_spare, write_buffer_bytes(table))
    return None


def write_buffer_bytes(table: VirtualTable) -> int:
    """RocksDB keeps two write buffers, and they must not dwarf the cache."""
    budget = (table.cache_rows or 0) * table.tier.row_bytes or 16 * DEFAULT_CACHE_BYTES
    return min(max(budget // 32, 16 << 20), 256 << 20)
