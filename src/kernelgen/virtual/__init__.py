"""Tables whose rows live in a store, behind a resident slab that the kernels work on.

A lookup goes down this list, as far as its rows are:

    row_cache.py   for a whole module: finds each id's slot (resolver.py), and pins it (pinning.py)
    rows/          for one table: creates, reads, writes and evicts rows
    cache.py       chooses the rows that stay in the slab (slab.py), and writes the others back
    ../stores/     RocksDB, a server, or dense tensors

A table is saved by commits.py, snapshots.py or state_dicts.py.
"""
