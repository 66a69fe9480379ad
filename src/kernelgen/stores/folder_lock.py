"""Keeps a folder to one writer."""

import fcntl
import os
from pathlib import Path

from kernelgen.stores.manifest import StoreInUse

LOCK_FILE = "lock"
_held: set["FolderLock"] = set()


class FolderLock:
    """Locks the folder itself, as every version has done, which reaches no further than this host.

    These are `flock`s, since a POSIX lock ends when the process closes any handle of its file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._handles: list[int] = []
        _held.add(self)
        self._take(path, os.O_RDONLY | os.O_DIRECTORY)

    def exclude_other_hosts(self) -> None:
        """NFS passes on only the locks of regular files. This adds one to the folder."""
        self._take(self._path / LOCK_FILE, os.O_RDWR | os.O_CREAT)

    def release(self) -> None:
        for handle in self._handles:
            fcntl.flock(handle, fcntl.LOCK_UN)  # a child that is just being forked shares it
        self.let_go()

    def _take(self, path: Path, flags: int) -> None:
        try:
            self._handles.append(os.open(path, flags, 0o666))
            fcntl.flock(self._handles[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException as error:
            self.let_go()
            if not isinstance(error, BlockingIOError):
                raise
            raise StoreInUse(
                f"{self._path} is in use by another table or process. Each table needs its own "
                "folder: close() the module that has this one, or read beside it with "
                "read_only=True"
            ) from None

    def let_go(self) -> None:
        """Close the handles. The lock stays while another process has copies of them."""
        _held.discard(self)
        while self._handles:
            os.close(self._handles.pop())


def _leave_to_parent() -> None:
    """A loader's worker can outlive a parent that is killed, and would keep its locks."""
    for lock in tuple(_held):
        lock.let_go()


os.register_at_fork(after_in_child=_leave_to_parent)
