"""Where an image lies: in this process's memory, or in a file that many processes map."""

import errno
import fcntl
import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from kernelgen.quantized.serving.image import HEADER_BYTES, MAGIC, Header, Image, as_tensor
from kernelgen.runtime.memory import zeros_in_own_pages
from kernelgen.stores.manifest import StoreError, StoreFull


class Draft(NamedTuple):
    """An image that can be written to."""

    data: Tensor
    set_header: Callable[[Header], None]  # durably, and after all that was written before
    excluding_readers: Callable[[], AbstractContextManager[object]] = nullcontext


class Memory:
    path: Path | None = None
    place = "the state of a ServingBags"
    data: Tensor

    def writing(self) -> AbstractContextManager[object]:
        """Keeps other processes from writing."""
        return nullcontext()

    @contextmanager
    def newest(self, known: Image | None) -> Iterator[Image]:
        """No link changes within this context."""
        header = Header.unpacked(bytes(self.data[:HEADER_BYTES].tolist()), self.place)
        if known is None or known.data is not self.data or known.header != header:
            known = Image(self.data, header, self.place)
        yield known

    @contextmanager
    def replacing(self, size: int) -> Iterator[Draft]:
        """Gives zeros, which become the image if the context ends well."""
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            data = zeros_in_own_pages((size,), torch.uint8)
        yield _draft_in_memory(data)
        self.data = data

    @contextmanager
    def changing(self) -> Iterator[Draft]:
        yield _draft_in_memory(self.data)


class File(Memory):
    path: Path

    def __init__(self, path: str | os.PathLike[str], verify: bool = True) -> None:
        if not os.fspath(path):
            raise ValueError("path must name a file, got an empty string")
        self.path, self.verify = Path(path).expanduser().absolute(), verify
        self.place = str(self.path)
        self._written: int | None = None  # the edition that was made here, and needs no check

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The lock has a file of its own, since the image's is replaced from time to time."""
        with self._naming_errors():
            self._refuse_other_file()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._beside(".lock").open("ab") as file, _locked(file, fcntl.LOCK_EX):
                yield

    @contextmanager
    def newest(self, known: Image | None) -> Iterator[Image]:
        with self._naming_errors(), self.path.open("rb") as file, _locked(file, fcntl.LOCK_SH):
            header = Header.unpacked(file.read(HEADER_BYTES), self.place)
            status = os.fstat(file.fileno())
            identity = status.st_dev, status.st_ino, status.st_size, header.edition
            if known is None or identity != known.identity:
                data = _mapped(file, mmap.ACCESS_READ)
                verify = self.verify and header.edition != self._written
                known, self._written = Image(data, header, self.place, verify), None
            elif known.header != header:
                known = Image(known.data, header, self.place)
            known.identity = identity
            yield known

    @contextmanager
    def replacing(self, size: int) -> Iterator[Draft]:
        new = self._beside(".new")
        try:
            with new.open("wb+") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS
                with suppress(FileNotFoundError):
                    os.fchmod(file.fileno(), self.path.stat().st_mode)
                yield _draft_in(file)
                file.seek(0)
                self._written = Header.unpacked(file.read(HEADER_BYTES), self.place).edition
            new.replace(self.path.resolve())
        finally:
            new.unlink(missing_ok=True)
        folder = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    @contextmanager
    def changing(self) -> Iterator[Draft]:
        with self.path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)  # a sparse copy
            yield _draft_in(file)

    def _beside(self, suffix: str) -> Path:
        target = self.path.resolve()
        return target.with_name(target.name + suffix)

    def _refuse_other_file(self) -> None:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if file.read(len(MAGIC)) not in (b"", MAGIC):
                raise StoreError(f"{self.place} is not a serving file, so it is not replaced")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            if error.errno is None:
                raise
            kind = StoreFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise kind(f"cannot use the serving file {self.place}: {error}") from error


@contextmanager
def _locked(file: IO[bytes], how: int) -> Iterator[None]:
    """Closing would not unlock it, since a map keeps the file open."""
    try:
        fcntl.flock(file, how)
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def _mapped(file: IO[bytes], access: int) -> Tensor:
    memory = mmap.mmap(file.fileno(), 0, access=access)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(memory, dtype=torch.uint8)


def _draft_in(file: IO[bytes]) -> Draft:
    def set_header(header: Header) -> None:
        """One write within one sector, so neither a kill nor a power cut can split it."""
        os.fdatasync(file.fileno())
        os.pwrite(file.fileno(), header.packed(), 0)
        os.fdatasync(file.fileno())

    return Draft(_mapped(file, mmap.ACCESS_WRITE), set_header, lambda: _locked(file, fcntl.LOCK_EX))


def _draft_in_memory(data: Tensor) -> Draft:
    def set_header(header: Header) -> None:
        data[:HEADER_BYTES] = as_tensor(header.packed())

    return Draft(data, set_header)
