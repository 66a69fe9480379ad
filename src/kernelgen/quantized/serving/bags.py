"""The serving module."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.genscript.row_formats import RowFormat
from kernelgen.quantized.module import QuantizedModule
from kernelgen.quantized.serving import sources
from kernelgen.quantized.serving.applying import change_rows, replace_rows
from kernelgen.quantized.serving.building import build, parts_of
from kernelgen.quantized.serving.changes import Delta, Spool
from kernelgen.quantized.serving.engine import ServingEngine
from kernelgen.quantized.serving.homes import File, Memory
from kernelgen.quantized.serving.image import HEADER_BYTES, Header, Image
from kernelgen.runtime.interrupts import finishing, uninterrupted
from kernelgen.stores.manifest import StoreError, UnknownCommit
from kernelgen.stores.tensors import host_ids
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.torch_compat.modules import Loading

_KEY = "weights"
_UNSET: Any = object()


class ServingBags(QuantizedModule):
    """Quantized tables, of which some take any int64 as an id. `quantize` makes them.

    Args:
        path: a file that `quantize` or `save` wrote. A CPU reads it in place, mapped into memory.
        device: an accelerator gets a copy.
        verify: read the file once, to check every byte. Only a file that is known to be sound
            may do without.
    """

    engine: ServingEngine
    weights = None  # `torch.distributed.checkpoint` looks every key up as an attribute

    def __init__(
        self,
        path: str | os.PathLike[str] | Memory,
        device: torch.device | str | None = None,
        *,
        verify: bool = True,
    ) -> None:
        super().__init__()
        self._start(path if isinstance(path, Memory) else File(path, verify), device)

    @property
    def current_commit(self) -> str | None:
        """The commit whose rows it serves, if it is known."""
        return self.engine.image.state.commit

    @property
    def path(self) -> Path | None:
        return self._home.path

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @property
    def formats(self) -> tuple[RowFormat, ...]:
        return tuple(each.format for each in self.engine.tables)

    @property
    def row_counts(self) -> dict[str, int]:
        return dict(zip(self._indices, self.engine.image.state.rows, strict=True))

    @property
    def nbytes(self) -> int:
        """Its size, with the room that it keeps for changes."""
        return self.engine.image.header.size

    def has_rows(self, table: int | str, ids: Tensor | Iterable[int]) -> Tensor:
        """Whether each id has a row in a keyed table. The result is on the host."""
        image, index = self.engine.image, self.table_index(table)
        image.keyed(index)
        return image.find(index, host_ids(ids))[1]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `ServingBags(path)` opens. Only that module's changes go to it."""
        file = File(path)
        if self.path is not None and file.path.resolve() == self.path.resolve():
            with self._writing() as image:
                return self._copy(image, self._home)
        with file.writing():
            self._copy(self.engine.image, file)

    def refresh(self) -> str | None:
        """Move to what the file has now, which another process may have changed.

        Returns the commit.
        """
        with self._turn, self._home.newest(self.engine.image) as image:
            if problems := _differences(self.engine.image, image):
                raise StoreError(f"{image.place} now holds another module: {problems[0]}")
            self.engine.serve(image, self.device)
            return self.current_commit

    def apply(
        self, changes: Any, *, since: str | None = _UNSET, until: str | None = _UNSET
    ) -> Self:
        """Write and delete rows, all or none.

        Args:
            changes: for each keyed table's name or index, what its `changes(since, until)` yields.
                A function in its place means `nn.Module.apply`.
            since: the commit that is being served. With None, `changes` replace all rows.
            until: the commit that they lead to.
        """
        if callable(changes):
            return super().apply(changes)
        for name, commit in (("since", since), ("until", until)):
            if not isinstance(commit, str | None):
                raise TypeError(f"apply needs {name}=, which is a commit's id or None")
        if not isinstance(changes, Mapping):
            raise TypeError(f"changes must map tables to theirs, got {type(changes).__name__}")
        by_index = {self.table_index(table): each for table, each in changes.items()}
        with self._writing() as image:
            if since is not None and since != image.state.commit:
                raise ValueError(
                    f"these changes follow commit {since!r}, but the tables are at "
                    f"{image.state.commit!r}"
                )
            for index, section in enumerate(image.sections):
                if section.is_keyed and index not in by_index:
                    raise ValueError(f"changes leave out table {section.name!r}; give [] for none")
            self._apply_to(image, by_index, since, until)
        return self

    def follow(self, source: EmbeddingBags) -> str | None:
        """Bring the keyed tables to the newest commit of a read-only module, and return it.

        Only the changes are read, or else every row if the commit being served is no longer kept.
        """
        with self._writing() as image:
            tables = sources.matching_tables(source, image)
            source.checkout()
            since, until = image.state.commit, sources.commit_of(source)
            sections = {at: sources.reseeded(image.keyed(at), rows) for at, rows in tables.items()}
            if since and until and all(sections[at] == image.sections[at] for at in sections):
                if since == until:
                    return until
                with suppress(UnknownCommit):
                    changes = {at: rows.changes(since, until) for at, rows in tables.items()}
                    self._apply_to(image, changes, since, until)
                    return until
            parts = parts_of(image)
            for index, rows in tables.items():
                parts[index] = sources.part_of(sections[index], rows)
            build(self._home, image.options, parts, until)
            return until

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """`convert` is shown an empty tensor, to learn where the tables go."""
        self.engine.convert_output(convert)
        super().convert_tensors(convert)  # what a subclass or a user has added
        device = convert(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        if device != self.device:
            self.check()
            with self._turn, self._home.newest(self.engine.image) as image:
                self.engine.serve(image, device)

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super().save_tensors(saved, prefix, keep_vars)
        saved[prefix + _KEY] = self._as_bytes()

    def further_keys(self) -> list[str]:
        return [_KEY]

    @uninterrupted
    def load_tensors(self, loading: Loading) -> None:
        key = loading.prefix + _KEY
        if key not in loading.saved:
            loading.missing.append(key)
        elif self.path is not None:
            raise RuntimeError(
                f"a ServingBags with a file cannot load a state dict, since other processes may "
                f"be serving {self.path}. Load it into one without, and save() that"
            )
        else:
            with _home_with(loading.saved.pop(key)).newest(None) as image:
                refuse_checkpoint(_differences(self.engine.image, image), RuntimeError)
            self.check()

            def change() -> None:
                self.engine.serve(image, self.device)
                self._home.data = image.data

            with self._turn:
                finishing(change)
        loading.load_rest()

    def extra_repr(self) -> str:
        formats = ", ".join(dict.fromkeys(each.name for each in self.formats))
        tables = f"{len(self.formats)} tables of {formats}"
        return f"{tables}, pooling={self.engine.pooling!r}, commit={self.current_commit!r}"

    def _start(self, home: Memory, device: torch.device | str | None) -> None:
        self._home, self._turn = home, threading.RLock()
        with home.newest(None) as image:
            self.engine = ServingEngine(image, torch.empty(0, device=device).device)
        self._indices = {each.name: index for index, each in enumerate(image.sections)}

    @contextmanager
    def _writing(self) -> Iterator[Image]:
        """Gives the newest image. Afterwards the module serves whatever its home then has."""
        with self._turn, self._home.writing():
            self.refresh()
            try:
                yield self.engine.image
            finally:
                self.refresh()

    def _apply_to(
        self, image: Image, changes: Mapping[int, Any], since: str | None, until: str | None
    ) -> None:
        spool = Spool(self.path and self.path.parent)
        with spool.file:
            deltas = {at: Delta(image.keyed(at), each, spool) for at, each in changes.items()}
            (replace_rows if since is None else change_rows)(self._home, image, deltas, until)

    @staticmethod
    def _copy(image: Image, home: Memory) -> None:
        build(home, image.options, parts_of(image), image.state.commit)

    def _as_bytes(self) -> Tensor:
        """A copy of the image, without its room for changes."""
        self.check()
        self._copy(self.engine.image, home := Memory())
        with home.newest(None) as image:
            return image.data[: image.header.end].clone()

    def __copy__(self) -> Self:
        """It shares the rows, and their changes."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the rows in memory, and no file."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_home"], state["_turn"]
        # `torch.load` may map the tensors to another device, and the empty one goes with them.
        like_output = torch.empty(0, dtype=self.engine.options.output_dtype, device=self.device)
        return state | {"engine": (self._as_bytes(), like_output)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        saved, like_output = state.pop("engine")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start(_home_with(saved), like_output.device)
        self.engine.set_output_dtype(like_output.dtype)


def _home_with(saved: object) -> Memory:
    if not isinstance(saved, Tensor) or (saved.dtype, saved.ndim) != (torch.uint8, 1):
        raise RuntimeError(f"{_KEY} must be a 1-D tensor of bytes")
    home = Memory()
    try:
        header = Header.unpacked(bytes(saved[:HEADER_BYTES].tolist()), _KEY)
        with home.replacing(max(header.size, len(saved))) as draft:
            draft.data[: len(saved)] = saved
            Image(draft.data, header, _KEY, verify=True)
    except StoreError as error:
        refuse_checkpoint([str(error)], RuntimeError)
    return home


def _differences(own: Image, other: Image) -> list[str]:
    """In what a module cannot change. Rows, formats and pruning may differ."""
    tables = [[(x.name, x.dim, x.is_keyed) for x in each.sections] for each in (own, other)]
    pairs: dict[str, list[Any]] = {
        "tables": tables,
        "options": [vars(own.options), vars(other.options)],
    }
    return [f"its {name} are {new}, not {old}" for name, (old, new) in pairs.items() if old != new]
