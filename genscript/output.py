"""Keeps a folder in step with rendered files, touching nothing that kernelgen did not write."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.render import BANNER_START, Files


def stale_files(files: Files, folder: Path) -> list[str]:
    """Those that are missing from `folder` or differ there."""
    return [
        name
        for name, text in files.items()
        if not (folder / name).is_file() or (folder / name).read_bytes() != text.encode()
    ]


def leftover_files(files: Files, folder: Path, subfolders: Iterable[str]) -> list[str]:
    """Files of an earlier rendering, under `subfolders`, that this one does not have."""
    paths = (path for subfolder in subfolders for path in (folder / subfolder).glob("*"))
    names = (path.relative_to(folder).as_posix() for path in paths if _is_generated(path))
    return sorted(name for name in names if name not in files)


def write_files(files: Files, folder: Path) -> list[str]:
    """Write the stale files, each by rename, so that a reader never sees half of one."""
    stale = stale_files(files, folder)
    for path in (folder / name for name in stale):
        if path.is_file() and path.stat().st_size and not _is_generated(path):
            raise KernelgenError(f"{path} was not written by kernelgen; choose another folder")
    for name in stale:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_bytes(files[name].encode())
        os.replace(draft, path)
    return stale


def _is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return BANNER_START.encode() in file.read(40)
