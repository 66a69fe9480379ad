"""Opens the store that a virtual table names. Each is imported only if it is used."""

from pathlib import Path

from kernelgen.stores.base import DurableStore
from kernelgen.tables.tiers import DEFAULT_CACHE_BYTES
from kernelgen.tables.virtual_table import VirtualTable


def connect(table: VirtualTable) -> DurableStore | None:
    if table.url is not None:
        from kernelgen.stores.server import ServerStore

        if table.read_only:
            return ServerStore(table.url, str(table.name), read_only=True)
        return ServerStore(table.url, str(table.name))
    if table.path is not None:
        from kernelgen.stores.rocks import RocksStore

        # RocksDB keeps two write buffers, and they must not dwarf the cache.
        budget = (table.cache_rows or 0) * table.tier.row_bytes or 8 * DEFAULT_CACHE_BYTES
        return RocksStore(Path(table.path), min(max(budget // 16, 16 << 20), 256 << 20))
    return None
