"""Decides which tables share a slab.

A host that does not wait for its GPU knows how many ids a batch has, but not how many of them are
each table's. So each slab must be able to take them all, and tables share slabs to make that cheap.
"""

from collections.abc import Hashable, Mapping

from kernelgen.genscript.operators.embedding import MAX_KEYS
from kernelgen.genscript.operators.virtual import Home
from kernelgen.tables.table import MAX_SLOTS
from kernelgen.virtual.member import Member

# Each table that shares a slab has a key for every slot of it, and a module's keys have 32 bits.
# So tables that give no limit, and may grow large, share in groups of this many.
_SHARERS_BY_DEFAULT = 64

# The tables of a slab, and the most slots that it may have.
Group = tuple[tuple[int, ...], int]


def share_slabs(
    members: Mapping[int, Member], other_keys: int, is_asynchronous: bool
) -> list[Group]:
    """`other_keys` are those of the module's ordinary tables."""
    if not is_asynchronous or any(member.home is Home.STORE for member in members.values()):
        return [((table,), MAX_SLOTS) for table in members]
    share = min((MAX_KEYS - other_keys) // len(members) - 1, MAX_SLOTS)
    groups: list[list[int]] = []
    unfilled: dict[Hashable, tuple[list[int], int]] = {}  # with the rows that were asked of each
    for table, member in members.items():
        kind = (member.layout, member.home) if member.limit is not None else table
        asked = (member.limit or 0) if member.is_limit_given else share // _SHARERS_BY_DEFAULT
        group, rows = unfilled.get(kind, ([], 0))
        if not group or rows + asked > share:
            group, rows = [], 0
            groups.append(group)
        group.append(table)
        unfilled[kind] = group, rows + asked
    return [(tuple(group), share if len(group) > 1 else MAX_SLOTS) for group in groups]
