"""A sharded collection's virtual tables in its state dict: their rows, or their shards' commits."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.torchrec.in_place import LoadedInPlace
from kernelgen.torchrec.lookups import local_modules
from kernelgen.torchrec.ranks import on_every_rank
from kernelgen.torchrec.virtual import Commits, Shard, VirtualTables

# Every rank has this entry, with every shard's commit, so that all of them take part in a load.
_COMMITS, _SHARDS = "virtual_commits", "shards"

_Buckets = Mapping[str, Mapping[str, bytes]]  # by table, then by key


class SavesVirtualTables:
    """A base of the sharded collections."""

    tables_attribute: ClassVar[str]
    _virtual: Mapping[str, Shard]
    _env: Any

    def save_virtual_tables(self, saved: dict[str, Any], prefix: str) -> None:
        tables = f"{prefix}{self.tables_attribute}."
        for name in self._virtual:
            saved.pop(f"{tables}{name}.weight", None)
        if self._tables_in_commits():
            entry = {_SHARDS: json.dumps(self._commit_every_shard())}
            saved[prefix + _COMMITS] = LoadedInPlace(entry, _COMMITS, self._receive_commits)
        for name, (module, index) in self._local_shards().items():
            if name not in self._tables_in_commits():
                buckets = module.save_buckets(index)
                saved[tables + name] = LoadedInPlace(buckets, name, self._receive_buckets)

    def load_virtual_tables(self, saved: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """Removes their entries. A table loads rows or a commit, whichever of the two it saves."""
        tables = f"{prefix}{self.tables_attribute}."
        entry = saved.pop(prefix + _COMMITS, None) if self._virtual else None
        commits: Commits = json.loads(entry[_SHARDS]) if entry else {}
        buckets = {name: _take_buckets(saved, tables + name) for name in self._virtual}
        whole = {}
        for name, (module, index) in self._local_shards().items():
            keys = module.shards[index].bucket_keys
            if name in commits:
                continue
            if buckets[name].keys() >= set(keys):
                whole[name] = buckets[name]
            elif buckets[name] or name not in self._tables_in_commits():
                missing += [f"{tables}{name}.{key}" for key in keys if key not in buckets[name]]
            elif entry or f"{tables}{name}.weight" in saved:
                missing.append(f"{prefix}{_COMMITS}.{name}")
            else:
                warnings.warn(
                    f"the checkpoint names no commit of table {name!r}, as none did before "
                    "kernelgen 0.4.0, so the table keeps the rows that it has",
                    stacklevel=2,
                )
        if entry or self._tables_in_commits():
            self._load_on_every_rank(commits, whole)
        else:
            self._checked_load({}, whole)()
        # TorchRec expects a weight for every table.
        saved.update({f"{tables}{name}.weight": torch.empty(0) for name in self._virtual})

    def _commit_every_shard(self) -> Commits:
        def commit_own() -> list[Commits]:
            return [module.save_commits() for module in self._virtual_modules()]

        commits: Commits = {name: {} for name in self._tables_in_commits()}
        for of_rank in on_every_rank(commit_own, self._env.process_group):
            for of_module in of_rank:
                for name, shards in of_module.items():
                    commits[name] |= shards
        return commits

    def _receive_commits(self, _: str, entry: dict[str, str]) -> bool:
        commits = json.loads(entry[_SHARDS])
        absent = [name for name in self._tables_in_commits() if name not in commits]
        refuse_checkpoint([f"it names no commit of {name!r}" for name in absent], RuntimeError)
        self._load_on_every_rank(commits, {})
        return True

    def _receive_buckets(self, name: str, buckets: dict[str, bytes]) -> bool:
        module, index = self._local_shards()[name]
        if is_whole := buckets.keys() >= set(module.shards[index].bucket_keys):
            self._checked_load({}, {name: buckets})()
        elif len(buckets) == 1:  # the others may never come, if the table was saved in fewer
            module.read_bucket(index, *buckets.values())
        return is_whole

    def _load_on_every_rank(self, commits: Commits, buckets: _Buckets) -> None:
        """No rank changes until all have found their commits."""
        group, checked = self._env.process_group, []

        def check() -> Commits:
            checked.append(self._checked_load(commits, buckets))
            return commits

        if any(theirs != commits for theirs in on_every_rank(check, group)):
            refuse_checkpoint(["the ranks were given state dicts of different saves"], RuntimeError)
        on_every_rank(checked[0], group)

    def _checked_load(self, commits: Commits, buckets: _Buckets) -> Callable[[], None]:
        loads = [module.checked_checkout(commits) for module in self._virtual_modules()]
        for name, (module, index) in self._local_shards().items():
            if name in buckets:
                loads.append(module.checked_load(index, buckets[name]))

        @uninterrupted
        def load_all() -> None:
            for load in loads:
                load()

        return load_all

    def _tables_in_commits(self) -> list[str]:
        return [name for name, each in self._virtual.items() if each.table.checkpoint == "commit"]

    def _virtual_modules(self) -> list[VirtualTables]:
        modules = local_modules(self)  # type: ignore[arg-type]
        return [module for module in modules if isinstance(module, VirtualTables)]

    def _local_shards(self) -> dict[str, tuple[VirtualTables, int]]:
        """The module and index of each virtual table that has a shard on this rank."""
        return {
            str(shard.table.name): (module, index)
            for module in self._virtual_modules()
            for index, shard in enumerate(module.shards)
        }


def _take_buckets(saved: dict[str, Any], table: str) -> dict[str, bytes]:
    """Up to 0.3.0, each bucket had a key of the state dict itself."""
    flat = [key for key in saved if key.startswith(f"{table}.bucket")]
    return {**saved.pop(table, {}), **{key.rpartition(".")[2]: saved.pop(key) for key in flat}}
