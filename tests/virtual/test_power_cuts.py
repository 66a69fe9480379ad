"""A power cut loses any of the writes that were not synced. The store must still open."""

import os
import random
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from kernelgen import BackendType
from tests.virtual.rig import assert_same, contents, expected_after, train, trained


class Disk:
    """Knows what a folder tree held at each `os.fsync`. RocksDB's own syncs do not count."""

    def __init__(self, root, seed):
        self.root, self._draw = root, random.Random(seed)
        self._handles = {}  # by inode. They keep a removed file readable, and its number its own
        self._synced = {}

    def note_sync(self, handle):
        inode = self._hold(handle)
        self._synced[inode] = self._now(inode)

    def write_after_cut(self, target, loss):
        """Each name and each file's data is as it was last synced, with probability `loss`."""
        handle = os.open(self.root, os.O_RDONLY)
        self._write(self._hold(handle), target, loss)
        os.close(handle)

    def close(self):
        for handle in self._handles.values():
            os.close(handle)

    def _write(self, inode, target, loss):
        now = self._now(inode)
        synced = self._synced.get(inode, type(now)())
        if isinstance(now, bytes):
            torn = self._draw.choice([synced, now[: len(now) // 2]])
            target.write_bytes(torn if now != synced and self._draw.random() < loss else now)
            return
        target.mkdir()
        # A rename within a folder is atomic, so the names of one inode are kept or lost together.
        is_lost = {}
        for name in sorted(now.keys() | synced.keys()):
            lost = is_lost.get(now.get(name), is_lost.get(synced.get(name)))
            lost = self._draw.random() < loss if lost is None else lost
            is_lost |= {each[name]: lost for each in (now, synced) if name in each}
            if (child := (synced if lost else now).get(name)) is not None:
                self._write(child, target / name, loss)

    def _now(self, inode):
        handle = self._handles[inode]
        if not stat.S_ISDIR((status := os.fstat(handle)).st_mode):
            return os.pread(handle, status.st_size, 0)
        entries = {}
        for name in set(os.listdir(handle)) - {"work"}:
            child = os.open(name, os.O_RDONLY, dir_fd=handle)
            entries[name] = self._hold(child)
            os.close(child)
        return entries

    def _hold(self, handle):
        if (inode := os.fstat(handle).st_ino) not in self._handles:
            self._handles[inode] = os.dup(handle)
        return inode


@pytest.mark.parametrize("loss", [1, 0.5])
def test_a_cut_at_each_sync_of_opening_committing_and_rolling_back(places, monkeypatch, loss):
    def cut():
        image = places.folder / f"cut {len(cuts)}"
        disk.write_after_cut(image, loss)
        cuts.append((image, set(allowed)))

    def fsync(handle):
        cut()
        disk.note_sync(handle)

    def change_to(step, call, *arguments):
        allowed.append(step)
        call(*arguments)
        del allowed[:-1]
        cut()

    tables = [places.table(BackendType.SSD, name=name, keep_commits=2) for name in "ab"]
    (root := places.folder / "main").mkdir()
    disk, cuts, allowed = Disk(root, seed=0), [], [0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        bags, optimizer = trained(tables)
        for step in (1, 2, 3):
            train(bags, optimizer, [step - 1])
            change_to(step, bags.commit, f"step {step}")
        change_to(2, bags.checkout, "step 2")
        bags.close()
    disk.close()

    expected = {step: expected_after(range(step), "ab") for step in range(4)}
    assert len(cuts) > 60
    for image, steps in cuts:
        moved = [replace(t, path=image / Path(t.path).relative_to(root)) for t in tables]
        bags, optimizer = trained(moved)
        assert optimizer.step_count in steps, image
        assert_same(contents(bags), expected[optimizer.step_count])
        for commit in bags.commits():
            list(bags.virtual_table("a").changes(since=commit.id))
        bags.close(commit=False)
