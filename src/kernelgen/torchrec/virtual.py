"""Virtual tables as shards. Rows keep their global ids, so they do not depend on the sharding."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule

from kernelgen.fbgemm.batches import features_of_ids
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.tables.optimizer_state import Progress
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torchrec.kernels import FusedTables
from kernelgen.torchrec.optimizer import ModuleOptimizer
from kernelgen.torchrec.rebind import find
from kernelgen.virtual import commit_dicts, state_dicts
from kernelgen.virtual.slab import IDS
from kernelgen.virtual.state_dicts import SIGHTINGS

Commits = dict[str, dict[str, str]]  # the id of a commit by table, then by the name of a shard


@dataclass(frozen=True)
class Shard:
    """Ids `first` to `stop` of a table whose `total` ids are checkpointed in equal buckets."""

    table: VirtualTable
    first: int
    stop: int
    total: int
    buckets: int

    @property
    def name(self) -> str:
        return f"ids-{self.first}-{self.stop}"

    @property
    def own_buckets(self) -> range:
        return range(
            self.first * self.buckets // self.total, self.stop * self.buckets // self.total
        )

    @property
    def bucket_keys(self) -> list[str]:
        return [f"bucket{bucket}" for bucket in self.own_buckets]

    def buckets_of(self, ids: Tensor) -> Tensor:
        """A whole table takes any id, and keeps those past its ends in the outer buckets."""
        return (ids // -(-self.total // self.buckets)).clamp(0, self.buckets - 1)

    def placed_table(self) -> VirtualTable:
        """Each shard has a folder of its own, named after its ids."""
        if self.table.path is None:
            return self.table
        own = Path(self.table.path, self.name)
        for folder in own.parent.glob("ids-*"):
            ends = re.fullmatch(r"ids-(\d+)-(\d+)", folder.name)
            if ends and folder != own and int(ends[1]) < self.stop and self.first < int(ends[2]):
                raise ValueError(
                    f"{folder} was written under another sharding. Give the table a new path, and "
                    "move its rows with a state dict"
                )
        return replace(self.table, path=own)


class VirtualTables(FusedTables):
    def __init__(self, shards: Sequence[Shard], **options: Any) -> None:
        self.shards = shards
        super().__init__([(0, each.table.dim, "DEVICE", "CPU") for each in shards], **options)  # type: ignore[misc]
        firsts = [shards[index].first for index in self.feature_table_map]
        self._first_ids = torch.tensor(firsts, device=self.current_device) if any(firsts) else None

    def _tables(self, *arguments: object) -> list[Any]:
        return [shard.placed_table() for shard in self.shards]

    def _global_ids(self, indices: Tensor, offsets: Tensor, options: Mapping[str, Any]) -> Tensor:
        if self._first_ids is None:
            return indices
        sizes = options.get("batch_size_per_feature_per_rank")
        features = features_of_ids(len(indices), offsets, len(self._first_ids), sizes)
        return indices + self._first_ids[features]

    def forward(self, indices: Tensor, offsets: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        output = super().forward(self._global_ids(indices, offsets, options), offsets, **options)
        # A rank whose tables are all read-only must still join the others' backward pass.
        return output.requires_grad_() if torch.is_grad_enabled() else output

    def prefetch(self, indices: Tensor, offsets: Tensor, **options: Any) -> None:  # type: ignore[override]
        super().prefetch(self._global_ids(indices, offsets, options), offsets, **options)

    def save_commits(self) -> Commits:
        """Of the tables with `checkpoint="commit"`, which commit first if they have changed."""
        self.bags.check()
        entries = commit_dicts.save(self.bags.engine.cache)
        return {
            name: {self._shard_of(name).name: bytes(entry.tolist()).decode()}
            for name, entry in entries.items()
        }

    def checked_checkout(self, commits: Commits) -> Callable[[], None]:
        """Raises unless those of these shards open. Nothing changes until the result is called."""
        entries = {}
        for name in commits.keys() & {str(shard.table.name) for shard in self.shards}:
            if (own := self._shard_of(name).name) not in commits[name]:
                problem = (
                    f"it names commits of table {name!r} under another sharding, with the shards "
                    f'{list(commits[name])} and not {own}. To reshard, save with checkpoint="rows"'
                )
                refuse_checkpoint([problem], RuntimeError)
            commit = list(commits[name][own].encode())
            entries[name] = torch.tensor(commit, dtype=torch.uint8, device="cpu")
        return commit_dicts.checked_load(self.bags.engine.cache, entries, self.bags.drop_gradients)

    def _shard_of(self, table: str) -> Shard:
        return next(shard for shard in self.shards if shard.table.name == table)

    def save_buckets(self, index: int) -> dict[str, bytes]:
        """Rows with their optimizer state. As bytes, since a loader cannot know their number."""
        self.bags.check()
        shard, rows = self.shards[index], self.bags.virtual_table(index)
        columns = state_dicts.save_rows([rows], "")
        columns = {key.rpartition(".")[2]: values for key, values in columns.items()}
        shared = {
            "seed": columns.pop("seed"),
            "progress": self._require_optimizer().updater.state.progress()[index],
            "buckets": [shard.total, shard.buckets],
        }
        # A sketch cannot be split by id, so the first bucket has it all, under the shard's name.
        counters = columns.pop(SIGHTINGS, None)
        sketch = {} if counters is None else {SIGHTINGS: {shard.name: counters}}
        states, buckets = state_dicts.save_states(rows), shard.buckets_of(columns[IDS])
        strays = columns[IDS][(buckets < shard.own_buckets[0]) | (buckets > shard.own_buckets[-1])]
        if len(strays):
            raise ValueError(
                f"the shard of table {rows.name!r} for ids [{shard.first}, {shard.stop}) has "
                f"{len(strays)} rows of other ids, such as {int(strays[0])}, which no lookup "
                "reaches and no bucket of its own can hold. Erase them, or write them on their rank"
            )
        saved: dict[str, bytes] = {}
        for key, bucket in zip(shard.bucket_keys, shard.own_buckets, strict=True):
            chosen, file = buckets == bucket, io.BytesIO()
            own = {"rows": _select(columns, chosen), "states": _select(states, chosen)}
            torch.save(shared | own | ({} if saved else sketch), file)
            saved[key] = file.getvalue()
        return saved

    def read_bucket(self, index: int, saved: bytes) -> dict[str, Any]:
        shard = self.shards[index]
        bucket: dict[str, Any] = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
        if (found := bucket["buckets"]) != [shard.total, shard.buckets]:
            problem = f"was saved with num_embeddings and total_num_buckets {found}"
            refuse_checkpoint([f"{shard.table.name!r} {problem}"], RuntimeError)
        return bucket

    def checked_load(self, index: int, saved: Mapping[str, bytes]) -> Callable[[], None]:
        """Raises unless these buckets fit. Nothing changes until the result is called."""
        shard, rows = self.shards[index], self.bags.virtual_table(index)
        rows.check_writable()
        state = self._require_optimizer().updater.state
        parts = [self.read_bucket(index, saved[key]) for key in shard.bucket_keys]
        columns, states = (_join([part[kind] for part in parts]) for kind in ("rows", "states"))
        columns["seed"] = parts[0]["seed"]
        if shard.name in parts[0].get(SIGHTINGS, {}):
            columns[SIGHTINGS] = parts[0][SIGHTINGS][shard.name]
        named = {f"{rows.name}.{part}": values for part, values in columns.items()}
        state_dicts.take_rows([rows], named, "", [])
        state_dicts.check_states([rows], {rows.name: states})
        seed = state.progress()[index]["seed"]
        progress = max((_progress(part, seed) for part in parts), key=itemgetter("step"))

        def load_rows() -> None:
            state_dicts.load_rows(rows, columns)
            state_dicts.load_states(rows, states)

        def load() -> None:
            with self.bags.engine.lock:
                state_dicts.load_together(
                    [rows], load_rows, lambda: state.resume({index: progress})
                )

        return load


def _progress(bucket: Mapping[str, Any], seed: int) -> Progress:
    """A bucket of 0.2.0 has only the step and the table-wide states."""
    states = {name: float(value) for name, value in bucket.get("wide", {}).items()}
    return bucket.get("progress") or Progress(
        step=bucket["step"], seed=seed, swept=0, states=states
    )


def _select(columns: Mapping[str, Tensor], chosen: Tensor) -> dict[str, Tensor]:
    return {name: values[chosen] for name, values in columns.items()}


def _join(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class _Optimizer(ModuleOptimizer):
    """Passes the rate on. The rows carry their own state."""

    def __init__(self, module: VirtualTables) -> None:
        self._emb_module = module
        FusedOptimizer.__init__(self, {}, {}, [{"params": [], "lr": module.get_learning_rate()}])


class _VirtualKernel(FusedOptimizerModule):
    def __init__(self, tables: Mapping[str, Shard], config: Any, *rest: Any) -> None:
        super().__init__(config, *rest)
        shards = [
            replace(tables[t.name], first=first, stop=first + t.local_rows)
            for t, first in zip(config.embedding_tables, self._row_offset, strict=True)
        ]
        self._emb_module = VirtualTables(
            shards,
            feature_table_map=self._feature_table_map,
            pooling_mode=getattr(self, "_pooling", "NONE"),
            device=rest[1] or "cpu",
            **config.fused_params or {},
        )
        self._optimizer = _Optimizer(self._emb_module)

    @property
    def emb_module(self) -> VirtualTables:
        return self._emb_module

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        return self._optimizer

    def state_dict(self, destination: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """The sharded module saves the rows."""
        return {} if destination is None else destination

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Any:
        return iter(())

    named_buffers = named_parameters


class VirtualEmbeddingBag(_VirtualKernel, find("batched_embedding_kernel:BaseBatchedEmbeddingBag")):  # type: ignore[misc]
    pass


class VirtualEmbedding(_VirtualKernel, find("batched_embedding_kernel:BaseBatchedEmbedding")):  # type: ignore[misc]
    pass
