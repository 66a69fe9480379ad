"""The cache of variants that are rendered and compiled on first use.

Nothing in it is trusted. A source is compared with its text, and a library ends in a checksum,
which the dynamic loader ignores. Whatever fails those checks is made again.
"""

import errno
import fcntl
import glob
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit, digest
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.output import Files, replace_files, stale_files

logger = logging.getLogger("kernelgen")

EMULATED = "emulated"  # starts the name of a target that is the emulator's, and no device's
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNELGEN_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgen")


def cached_sources(files: Files) -> Path:
    """A folder that holds exactly these files."""
    folder = cache_folder() / "sources" / digest(files)
    with _explaining_storage_errors():
        replace_files({name: files[name] for name in stale_files(files, folder)}, folder)
    return folder


def cached_library(unit: Unit) -> Path:
    """The unit's library. Of several processes that want it at once, one compiles it."""
    compiler = digest(TOOLCHAINS[unit.backend.name].identity())
    library = cache_folder() / "libraries" / f"{_prefix(unit)}.{compiler}.so"
    if _is_whole(library):
        return library
    from kernelgen.build.compile import compile_units, write_whole  # slow to import

    with _explaining_storage_errors():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # Where there are no locks, each process compiles its own.
                fcntl.flock(lock, fcntl.LOCK_EX)  # the OS releases it, however the holder dies
            if not _is_whole(library):
                logger.info("compiling %s for %s", unit.source.name, unit.target.name)
                [(_, code)] = compile_units([unit])
                if not _is_whole(library):  # NFS cannot replace a file that another host has loaded
                    write_whole(library, code + _checksum(library, code))
    return library


def any_cached_library(units: Iterable[Unit]) -> Path | None:
    """That of the first unit which has one, from whichever compiler."""
    libraries = (library for unit in units for library in _libraries_named(_prefix(unit)))
    return next(filter(_is_whole, libraries), None)


def holds_libraries(backend: str, operator: str) -> bool:
    libraries = _libraries_named(f"{backend}.{operator}")
    return any(f".{EMULATED}" not in library.name for library in libraries)


def _prefix(unit: Unit) -> str:
    return f"{unit.backend.name}.{unit.operator}.{unit.name}"


def _libraries_named(prefix: str) -> list[Path]:
    return sorted(cache_folder().glob(f"libraries/{glob.escape(prefix)}.*.so"))


def _checksum(library: Path, code: bytes) -> bytes:
    return hashlib.sha256(library.name.encode() + code).digest()


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short would kill the process."""
    try:
        contents = library.read_bytes()
    except OSError:
        return False
    return contents[-_CHECKSUM_BYTES:] == _checksum(library, contents[:-_CHECKSUM_BYTES])


@contextmanager
def _explaining_storage_errors() -> Iterator[None]:
    advice = "Set KERNELGEN_CACHE_DIR to a writable folder with free space"
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot write to the cache {cache_folder()}: {error}. {advice}") from None
    except BuildError as error:
        if os.strerror(errno.ENOSPC) in str(error):
            raise BuildError(
                f"{error}\nThe folder for temporary files is full. Set TMPDIR to another"
            ) from None
        raise
