"""Tables whose rows live in a store, behind a resident slab that the kernels work on.

A lookup goes down this list:

    row_cache.py   for a whole module; placement.py keeps its cache on the module's device
    cache.py       runs the kernels that find rows and move them; room.py makes room for them
    slabs.py       sizes the slabs (slab.py, directory.py), and describes them to the kernels
    arena.py       the rows of DRAM tables that are not resident; transfers.py reaches ../stores/

Users reach one table's rows through rows/, which sees the cache as a store (table_cache.py).
A table is saved by commits.py, snapshots.py or state_dicts.py.
"""
