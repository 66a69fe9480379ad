"""What every place that holds rows can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType

from torch import Tensor

from kernelgen.stores.manifest import Manifest
from kernelgen.stores.records import RecordLayout

CHUNK_BYTES = 4 << 20  # of records, in one step of a long operation


class Store(ABC):
    """Records by id. Ids are distinct and ascending, and all tensors are on the host."""

    layout: RecordLayout

    @abstractmethod
    def get(self, ids: Tensor) -> Tensor:
        """The record of each id: a blank one if it has none."""

    def fetch(self, ids: Tensor) -> Tensor:
        """`get`, for rows that are likely to be needed again."""
        return self.get(ids)

    def start_fetch(self, ids: Tensor) -> Callable[[], Tensor]:
        """The result waits for the records. Until then, only other ids may be written."""
        return partial(self.fetch, ids)

    @abstractmethod
    def put(self, ids: Tensor, records: Tensor) -> None: ...

    @abstractmethod
    def erase(self, ids: Tensor) -> None: ...

    @abstractmethod
    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        """The ids from `first` to `last`, in ascending chunks of which none is empty."""

    def flush(self) -> None:  # noqa: B027
        """Pass every changed row down to the last store."""

    def forget(self) -> None:  # noqa: B027
        """Drop what is held in front of the last store, changed or not."""

    def set_layout(self, layout: RecordLayout) -> None:
        """States that the records lacked so far read as zeros."""
        self.layout = layout

    @property
    def memory_bytes(self) -> int:
        return 0

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_BYTES // self.layout.bytes)


class NoStore(Store):
    """Lies behind a cache that never lets a row go."""

    def __init__(self, layout: RecordLayout) -> None:
        self.layout = layout

    def get(self, ids: Tensor) -> Tensor:
        return self.layout.blank(len(ids))

    def put(self, ids: Tensor, records: Tensor) -> None:
        raise AssertionError("a cache with no store behind it must keep its rows")

    def erase(self, ids: Tensor) -> None:
        pass

    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        return iter(())


class DurableStore(Store):
    """Constructing one locks it and reads its manifests. Nothing changes until `open`."""

    place: str
    committed: Manifest | None
    prepared: Manifest | None

    @abstractmethod
    def open(self, manifest: Manifest) -> None:
        """Discard what was written since the last commit. A new store records `manifest`."""

    @abstractmethod
    def prepare(self, manifest: Manifest) -> None:
        """Make the present rows durable, and leave the last commit as it is."""

    @abstractmethod
    def publish(self) -> None:
        """Make what was prepared the last commit, in one atomic step."""

    @abstractmethod
    def close(self) -> None:
        """Release the lock, without a commit."""

    @property
    @abstractmethod
    def stored_bytes(self) -> int: ...


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        import_module("numpy")
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {error.name or module}: pip install 'kernelgen[{extra}]'"
        ) from None
