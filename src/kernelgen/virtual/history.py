"""Chooses among the commits of several tables: those to show, to open and to drop.

An id can occur more than once in a history, since a rollback repeats a commit at its end.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelgen.stores.manifest import Manifest, StoreError, UnknownCommit, describe

Histories = Mapping[str, Sequence[Manifest]]  # by table
_FEWEST_CHECKPOINTS = 2  # the last one that was saved, and the one that is being saved
_MOST_REPEATS = 3  # a reader may still be on an earlier one


class Commit(NamedTuple):
    id: str
    tag: str | None
    step: int  # of the optimizer
    time: float  # in seconds since 1970


def listed(histories: Histories) -> list[Commit]:
    """Those that every table keeps, oldest first."""
    found = [
        {each.id: each for each in complete(histories, table) if each.id} for table in histories
    ]
    shared = (each for each in found[0].values() if all(each.id in other for other in found))
    return [
        Commit(each.id, each.tag, each.progress["step"] if each.progress else 0, each.time)
        for each in _by_time(shared)
    ]


def complete(histories: Histories, table: str) -> list[Manifest]:
    """A table's commits, but for those that one of its peers has dropped or not yet published."""
    held = {name: {each.commit for each in history} for name, history in histories.items()}
    return [
        each
        for each in histories[table]
        if all(each.commit in held[peer] for peer in each.peers if peer in held)
    ]


def named(histories: Histories, table: str, name: str) -> Manifest:
    """The commit with this id, or else the newest with this tag."""
    kept = [each for each in complete(histories, table) if each.id]
    found = [each for each in kept if each.id == name.lower()]
    if found := found or _by_time(each for each in kept if each.tag == name):
        return found[-1]
    raise UnknownCommit(
        f"table {table!r} has no commit {name!r}, or no longer keeps it. It has "
        f"{describe(kept) or 'none'}"
    )


def choose(
    histories: Histories, wanted: Mapping[str, str | None], is_live: bool
) -> dict[str, Manifest]:
    """For each table the commit that it wants, or that a peer wants, or else its last.

    `is_live` says that a writer may be half way through publishing one.
    """
    chosen = {table: named(histories, table, name) for table, name in wanted.items() if name}
    for manifest in list(chosen.values()):
        for peer in (histories.keys() & manifest.peers) - chosen.keys():
            chosen[peer] = named(histories, peer, manifest.id)
    for table, history in histories.items():
        if history and table not in chosen:
            chosen[table] = ((is_live and complete(histories, table)) or history)[-1]
    for table, manifest in chosen.items():
        for peer in histories.keys() & manifest.peers:
            if peer in chosen and chosen[peer].id == manifest.id:
                continue
            if wanted.get(table) and wanted.get(peer):
                raise ValueError(
                    f"tables {table!r} and {peer!r} were committed together, so they cannot open "
                    f"different commits, {wanted[table]!r} and {wanted[peer]!r}"
                )
            advice = f"To accept this, open {table!r} alone and commit it"
            if is_live:  # formats 1 and 2 keep no earlier commit to read meanwhile
                advice = "If a crash cut it short, opening them together to write completes it"
            raise StoreError(
                f"tables {table!r} and {peer!r} were last committed together, but {peer!r} is not "
                f"at that commit now. {advice}"
            )
    return chosen


def expired(history: Sequence[Manifest], keep: int, replaces_checkpoint: bool) -> set[str]:
    """Commits that state dicts name are counted apart, so plain ones never push them out."""
    newest_first = list(dict.fromkeys(each.id for each in reversed(history) if each.id))
    in_checkpoints = {each.id for each in history if each.in_checkpoint}
    checkpoints = [each for each in newest_first if each in in_checkpoints]
    if replaces_checkpoint:
        del checkpoints[max(keep, _FEWEST_CHECKPOINTS) :]
    gone = {each.commit for each in history}
    for kept in {*newest_first[:keep], *checkpoints}:
        gone -= set([each.commit for each in history if each.id == kept][-_MOST_REPEATS:])
    return gone


def _by_time(commits: Iterable[Manifest]) -> list[Manifest]:
    return sorted(commits, key=lambda each: each.time)
