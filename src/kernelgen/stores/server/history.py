"""A table's commits, and the undo logs that lead back to them.

Rows are changed in place. The first change to a row saves its record in the newest log, or an empty
string if it had none, and each commit starts a log. So a commit's record of a row is in the oldest
log that has the row, among its own log and the later ones. If none has it, it is the working row.
"""

import json
from dataclasses import dataclass, replace

from kernelgen.stores.manifest import Manifest, StoreError


def log_of(manifest: Manifest) -> int:
    return int(manifest.contents["log"])


def starting(log: int, manifest: Manifest) -> Manifest:
    return replace(manifest.without_sightings(), contents={"log": log})


@dataclass(frozen=True)
class History:
    commits: tuple[Manifest, ...] = ()
    prepared: Manifest | None = None
    # Ascending. One whose commit was dropped stays until it has been merged into the one before.
    logs: tuple[int, ...] = (0,)
    # Changes whenever logs are played back and deleted, which a reader must not overlook.
    epoch: str = ""
    is_stored: bool = False  # formats 1 and 2 have only manifests

    @property
    def manifests(self) -> tuple[Manifest, ...]:
        return self.commits if self.prepared is None else (*self.commits, self.prepared)

    def logs_from(self, manifest: Manifest) -> list[int]:
        """Newest first. Merges move entries the same way, so none slips past a reader."""
        return [log for log in reversed(self.logs) if log >= log_of(manifest)]

    def encode(self) -> bytes:
        commits = [manifest.encode().decode() for manifest in self.commits]
        prepared = self.prepared and self.prepared.encode().decode()
        body = {"commits": commits, "prepared": prepared, "logs": self.logs, "epoch": self.epoch}
        return json.dumps(body).encode()

    @classmethod
    def decode(cls, text: bytes, place: str) -> "History":
        try:
            body = json.loads(text)
            commits = tuple(Manifest.decode(each.encode(), place) for each in body["commits"])
            prepared = body["prepared"] and Manifest.decode(body["prepared"].encode(), place)
            history = cls(commits, prepared, tuple(body["logs"]), body["epoch"], is_stored=True)
            if not commits or not set(map(log_of, history.manifests)) <= set(history.logs):
                raise ValueError("it lacks a commit or a log")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"the history of {place} is damaged: {error}") from None
        return history

    @classmethod
    def of_older_format(cls, last: Manifest, prepared: Manifest | None, epoch: str) -> "History":
        """Nothing was written after a manifest was prepared, unless it was given up."""
        logs = (0,) if prepared is None else (0, 1)
        return cls((starting(0, last),), prepared and starting(1, prepared), logs, epoch)
