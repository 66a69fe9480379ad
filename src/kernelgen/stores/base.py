"""What every place that holds rows can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType

from torch import Tensor

from kernelgen.stores.manifest import Manifest, find_commit
from kernelgen.stores.records import RecordLayout

CHUNK_BYTES = 4 << 20  # of records, in one step of a long operation


def rows_per_chunk(layout: RecordLayout) -> int:
    return max(1, CHUNK_BYTES // layout.bytes)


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

    def wait_for_room(self) -> None:  # noqa: B027
        """Of a store that queues its writes: wait until it can take more, or raise why not."""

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
        return rows_per_chunk(self.layout)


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


class CommitView(ABC):
    """The rows of one commit, whatever the writer does meanwhile.

    If the writer drops the commit, a view goes on working or raises `UnknownCommit`. It never
    gives another commit's rows.
    """

    @abstractmethod
    def get(self, ids: Tensor, layout: RecordLayout) -> Tensor:
        """As `Store.get`. `layout` is the commit's, or adds states to one that had none."""

    @abstractmethod
    def ids(self, first: int, last: int) -> Iterator[Tensor]:
        """As `Store.ids`."""

    def close(self) -> None:  # noqa: B027
        """Release what the view holds."""


class DurableStore(Store):
    """Working rows, which `get` and `put` use, and a line of commits behind them.

    The line never branches. To roll back is to make the working rows those of an earlier commit,
    and then to commit them at the end of the line. Which commits stay, and what several stores do
    together, is the caller's to decide. A `commit` argument is a `Manifest.commit` of `history`;
    any other raises `UnknownCommit`. All calls, a view's too, come from one thread at a time.

    Constructing a writer locks the store and reads its manifests. Nothing changes until `open`.

    A reader takes no lock and changes nothing. Constructing one raises `StoreError` if there is no
    store. Its working rows are a view of `current`, and it is never asked to `put`, `erase`,
    `prepare`, `publish` or `drop`.
    """

    place: str
    # Published commits, oldest first, without their sightings. It is empty until a new store is
    # opened, and then holds the manifest that `open` was given, whose `commit` is "".
    history: list[Manifest]
    prepared: Manifest | None  # a reader has none
    # What the working rows were last opened at, checked out from or published as. It has sightings.
    current: Manifest

    def find(self, commit: str) -> Manifest:
        return find_commit(self.history, commit, self.place)

    @abstractmethod
    def open(self, manifest: Manifest, commit: str | None = None) -> None:
        """Discard what was written or prepared since the last commit, and `checkout` a commit.

        That is the last by default. `layout` becomes its layout. A new store records `manifest`.
        """

    @abstractmethod
    def prepare(self, manifest: Manifest) -> None:
        """Make the working rows and `manifest.sightings` durable, and leave `history` as it is.

        Raises unless the result could be opened. If it is never published, writes may go on, and
        the next call replaces it.
        """

    @abstractmethod
    def publish(self) -> None:
        """Add what was prepared to `history`, in one atomic step. It may come before `open`.

        It drops no commit. After a failure it is called again, even if it did get that far.
        """

    @abstractmethod
    def drop(self, commits: Collection[str]) -> None:
        """Take commits out of `history`, and free their room. They may be any but the last.

        The others can still be viewed, checked out and compared. After a failure or a crash, each
        of these is either whole or gone.
        """

    @abstractmethod
    def verify(self, commit: str) -> None:
        """Raise `StoreError` if the commit is damaged, as far as is known without reading its rows.

        It changes nothing, and may come before `open`.
        """

    @abstractmethod
    def checkout(self, commit: str) -> None:
        """Make the working rows those of a commit, and set `current`. `layout` is left as it is.

        `history` does not change, so a crash still leads back to the last commit. After a failure
        a reader is where it was, and a writer's working rows are undefined until a call succeeds.
        """

    def refresh(self) -> None:
        """Read a reader's `history` again. Its working rows stay, even if their commit is gone."""

    @abstractmethod
    def view(self, commit: str) -> CommitView: ...

    @abstractmethod
    def changed_ids(self, since: str, until: str) -> Iterator[Tensor]:
        """Every id whose record differs between two commits, either of which may be the earlier.

        Others that were written in between may come too. Each id comes once, in ascending chunks of
        which none is empty. Memory is bounded, and time follows the number of ids. A commit or a
        drop between two chunks leaves the result right, or raises `UnknownCommit`.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the lock, without a commit."""

    @property
    def is_lost(self) -> bool:
        """Whether a failure has cost the working rows, so that no later commit can succeed."""
        return False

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
