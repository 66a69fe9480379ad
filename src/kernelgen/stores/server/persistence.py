"""Gets a server's data onto its disk."""

import time
from contextlib import suppress

from kernelgen.stores.manifest import StoreError, StoreFull
from kernelgen.stores.server.connection import Connection, Refused

_SYNC_MILLISECONDS = 3000  # the server syncs once a second
_RUNNING = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
_OUTCOMES = {"BGSAVE": "rdb_last_bgsave_status", "BGREWRITEAOF": "aof_last_bgrewrite_status"}


def check(server: Connection) -> None:
    """Raise now if a commit would have no way to persist."""
    ways = _ways(server)
    if ways and not any(server.allows(*way) for way in ways):
        names = " or ".join(str(way[0]) for way in ways)
        raise StoreError(
            f"{server.place} could never commit, since the server refuses {names}. Allow that, or "
            "add ?persist=no to the url if the service keeps its data safe by itself"
        )


def persist(server: Connection) -> None:
    """Wait until all of this connection's writes are on the server's disk."""
    try:
        for way in _ways(server):
            if way[0] != "WAITAOF":
                _save(server, str(way[0]))
            elif server.allows(*way) and server.call(*way)[0]:
                return
    except Refused as error:
        raise StoreFull(f"cannot commit {server.place}: {error.reason}") from None


def resume_writes(server: Connection) -> None:
    """After a failed save, a server may refuse every write until another save has worked."""
    if server.url.persist and server.info("persistence")[_OUTCOMES["BGSAVE"]] != "ok":
        with suppress(Refused):
            _save(server, "BGSAVE")


def _ways(server: Connection) -> list[tuple[object, ...]]:
    """The commands that would do, best first. There are none if nothing is needed."""
    if not server.url.persist:
        return []
    if server.info("persistence")["aof_enabled"] == "0":
        return [("BGSAVE",)]
    syncs = _sync_policy(server)
    if syncs == "always":  # before each reply
        return []
    if syncs != "no" and _reports_syncs_truly(server):
        timeout = min(_SYNC_MILLISECONDS, int(500 * server.timeout_seconds) + 1)
        return [("WAITAOF", 1, 0, timeout), ("BGREWRITEAOF",)]
    return [("BGREWRITEAOF",)]


def _sync_policy(server: Connection) -> str | None:
    with suppress(Refused):
        names = ("appendfsync", "no-appendfsync-on-rewrite")
        policy, pauses = server.pipeline([("CONFIG", "GET", name) for name in names])
        if pauses[1:] == [b"no"]:
            return str(policy[1].decode())
    return None


def _reports_syncs_truly(server: Connection) -> bool:
    """In Redis 7 and Valkey, which gives its version as 7, WAITAOF can return before the sync."""
    info = server.info("server")
    return "valkey_version" not in info and int(info["redis_version"].split(".")[0]) >= 8


def _save(server: Connection, command: str) -> None:
    while True:  # a save that is under way began too early to count
        _wait_for_saves(server)
        try:
            server.call(command)
            break
        except Refused as error:
            if "in progress" not in error.reason and "is active" not in error.reason:
                raise
    if _wait_for_saves(server)[_OUTCOMES[command]] != "ok":
        raise StoreFull(
            f"the server of {server.place} failed to write to its disk; make room and call again"
        )


def _wait_for_saves(server: Connection) -> dict[str, str]:
    while "1" in map((info := server.info("persistence")).get, _RUNNING):
        time.sleep(0.002)
    return info
