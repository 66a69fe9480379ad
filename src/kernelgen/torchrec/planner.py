"""TorchRec's planner, with the memory and the costs of our kernels and tiers."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torchrec.distributed.planner.types import ParameterConstraints, Storage
from torchrec.distributed.utils import convert_to_fbgemm_types, merge_fused_params
from torchrec.modules.embedding_configs import data_type_to_sparse_type
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from kernelgen.embedding.estimates import Estimate, Traffic
from kernelgen.fbgemm.placement import ROWS_PER_CACHE_SET
from kernelgen.runtime.checks import integer
from kernelgen.tables.options import AnyTable
from kernelgen.tables.table import HostTable, Table
from kernelgen.tables.virtual_table import VirtualTable
from kernelgen.torchrec.kernels import FusedTables
from kernelgen.torchrec.plans import check_shards, is_virtual, virtual_table
from kernelgen.torchrec.rebind import find
from kernelgen.torchrec.sharders import TableSharder, configs_of

_Enumerator = find("planner.enumerators:EmbeddingEnumerator")
_Planner = find("planner.planners:EmbeddingShardingPlanner")
_StorageEstimator = find("planner.shard_estimators:EmbeddingStorageEstimator")
_DEFAULT_CACHED_SHARE = find("planner.constants:UVM_CACHING_RATIO")
_optimizer_type_of = find("utils:optimizer_type_to_emb_opt_type")
_HOST_KERNELS = ("fused_uvm", "fused_uvm_caching")


class _Planned:
    """A table of one of our sharders, in any of the ways that the planner may shard it."""

    def __init__(self, option: Any, sharder: TableSharder, constraints: Any) -> None:
        self._sharder, self._tensor, self._constraints = sharder, option.tensor, constraints
        kinds = EmbeddingBagCollection | EmbeddingCollection
        collections = (each for each in option.module[1].modules() if isinstance(each, kinds))
        self._config = next(c for c in configs_of(next(collections)) if c.name == option.name)

    def refusal(self, option: Any) -> Exception | None:
        """What sharding it so would raise."""
        table, is_host = self._virtual(option), option.compute_kernel in _HOST_KERNELS
        if table is None:
            if is_host and len({shard.offset[1] for shard in option.shards}) > 1:
                return NotImplementedError(
                    f"table {option.name!r} is in host memory, so a rank can have only one of its "
                    "column-wise shards, and the planner cannot promise that"
                )
            return None
        rows = [shard.size[0] for shard in option.shards]
        try:
            check_shards(table, self._config, option.sharding_type, rows)
        except (NotImplementedError, ValueError) as error:
            return error
        return None

    def estimate(self, option: Any, shard: Any, topology: Any, expected: int | None) -> Estimate:
        rows, dim = shard.size
        share = rows / self._config.num_embeddings
        table: AnyTable | None = self._virtual(option)
        if isinstance(table, VirtualTable):
            bounds = [expected and math.ceil(expected * share)]
            bounds.append(table.eviction and table.eviction.max_rows)
            bounds.append(None if self._config.use_virtual_table else rows)
            rows = min((each for each in bounds if each is not None), default=None)
        else:
            table = self._dense(option, max(rows, 1), dim)
        fused, device = self._sample.fused, torch.device(topology.compute_device)
        traffic = self._traffic(option, share, topology.world_size)
        return Estimate(table, rows, None if fused is None else fused.rule, traffic, device)

    def _virtual(self, option: Any) -> VirtualTable | None:
        options, saves_rows = self._sharder.virtual_tables, self._sharder.save_virtual_rows
        if not is_virtual(self._config, option.compute_kernel, options):
            return None
        own = options.get(option.name, {})
        return virtual_table(self._config, option.compute_kernel, own, saves_rows)

    def _dense(self, option: Any, rows: int, dim: int) -> Table:
        dtype, given = self._sample.bags.tables[0].dtype, self._fused_params
        on_device = given.get("enforce_hbm") if option.enforce_hbm is None else option.enforce_hbm
        if option.compute_kernel not in _HOST_KERNELS or on_device:
            return Table(rows, dim, dtype=dtype)
        share = option.cache_load_factor
        if share is None:
            share = given.get("cache_load_factor", _DEFAULT_CACHED_SHARE)
        if (sets := given.get("cache_sets", 0)) > 0:  # at most, since a module's tables share them
            share = min(1, sets * ROWS_PER_CACHE_SET / rows)
        is_cached = option.compute_kernel == "fused_uvm_caching"
        return HostTable(rows, dim, dtype=dtype, cache_rows=math.ceil(rows * share * is_cached))

    def _traffic(self, option: Any, share: float, ranks: int) -> Traffic:
        """A shard gets every rank's bags, and the ids that fall in its `share` of the rows."""
        features = len(option.input_lengths)
        sizes = self._constraints.batch_sizes or [option.batch_size] * features
        poolings = find("planner.shard_estimators:get_num_poolings")(
            {option.name: self._constraints}, option
        )
        bags = [ranks * size * count for size, count in zip(sizes, poolings, strict=True)]
        ids = share * sum(map(math.prod, zip(bags, option.input_lengths, strict=True)))
        traffic = Traffic(ids, sum(bags) if option.is_pooled else ids)
        if stats := option.cache_params and option.cache_params.stats:
            distinct = min(share * stats.expected_lookups, ids)
            return replace(traffic, distinct=distinct, miss_rate=stats.expected_miss_rate)
        return traffic

    @cached_property
    def _fused_params(self) -> dict[str, Any]:
        """The sharder's, with those that `apply_optimizer_in_backward` left on the table."""
        own = dict(getattr(self._tensor, "_optimizer_kwargs", [{}])[0])
        if kind := getattr(self._tensor, "_optimizer_classes", [None])[0]:
            own.setdefault("optimizer", _optimizer_type_of(kind))
        shared = getattr(self._sharder, "fused_params", None)
        return dict(convert_to_fbgemm_types(merge_fused_params(shared, own)))

    @cached_property
    def _sample(self) -> FusedTables:
        """A module with no memory, which says what those parameters make of a row."""
        precision = data_type_to_sparse_type(self._config.data_type)
        options = {**self._fused_params, "weights_precision": precision, "device": "meta"}
        return FusedTables([(1, 4, "DEVICE", "CPU")], **options)  # type: ignore[list-item]


class EmbeddingEnumerator(_Enumerator):  # type: ignore[misc, valid-type]
    """Takes the arguments of TorchRec's enumerator, whose estimates of communication it keeps.

    Args:
        expected_rows: for the name of a virtual table, how many rows it will come to have.
    """

    def __init__(
        self,
        topology: Any,
        batch_size: int,
        constraints: Mapping[str, Any] | None = None,
        *arguments: Any,
        expected_rows: Mapping[str, int] | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(topology, batch_size, constraints, *arguments, **keywords)
        self.topology, self.constraints = topology, constraints or {}
        self.expected_rows = {
            name: integer(f"expected_rows[{name!r}]", rows, least=1)
            for name, rows in (expected_rows or {}).items()
        }
        self._planned: dict[str, _Planned | None] = {}

    def enumerate(self, module: Any, sharders: Sequence[Any]) -> list[Any]:
        """Only the options that our sharders can carry out."""
        self._planned.clear()
        by_table = defaultdict(list)
        for option in super().enumerate(module, sharders):
            by_table[option.fqn].append(option)
        names = {options[0].name for options in by_table.values()}
        if unknown := sorted(self.expected_rows.keys() - names):
            raise ValueError(f"expected_rows names {unknown}, but the tables are {sorted(names)}")
        kept = []
        for options in by_table.values():
            table = self._table_of(options[0])
            refusals = [table.refusal(each) if table else None for each in options]
            if None not in refusals:
                raise next(filter(None, refusals))
            kept += [each for each, error in zip(options, refusals, strict=True) if not error]
        return kept

    def populate_estimates(self, sharding_options: list[Any]) -> None:
        super().populate_estimates(sharding_options)
        for option in sharding_options:
            table = self._table_of(option)
            if table and option.compute_kernel != "dense" and not table.refusal(option):
                self._estimate_buffers(option)
                for shard in option.shards:
                    rows = self.expected_rows.get(option.name)
                    self._add(table.estimate(option, shard, self.topology, rows), shard)

    def _table_of(self, option: Any) -> _Planned | None:
        if option.fqn not in self._planned:
            sharder = self.sharder_map[option.module_type_key]
            sharder = getattr(sharder, "inner", sharder)
            constraints = self.constraints.get(option.name) or ParameterConstraints()
            is_ours = isinstance(sharder, TableSharder)
            self._planned[option.fqn] = _Planned(option, sharder, constraints) if is_ours else None
        return self._planned[option.fqn]

    def _estimate_buffers(self, option: Any) -> None:
        """For a table that it takes for virtual, TorchRec counts only the ids and the outputs."""
        own = self.constraints.get(option.name) or ParameterConstraints()
        constraints = {option.name: replace(own, use_virtual_table=True)}
        theirs = (each for each in self._estimators if isinstance(each, _StorageEstimator))
        estimator = copy.copy(next(theirs, None) or _StorageEstimator(self.topology))
        estimator._constraints = constraints
        estimator.estimate([option], self._sharder_data_map)

    def _add(self, estimate: Estimate, shard: Any) -> None:
        """TorchRec counts in milliseconds."""
        topology, memory = self.topology, estimate.memory()
        if topology.compute_device == "cpu":
            shard.storage += Storage(0, memory.device + memory.host, memory.disk)
            seconds = estimate.seconds(1e3 * topology.ddr_mem_bw, 1e3 * topology.ddr_mem_bw)
        else:
            shard.storage += Storage(memory.device, memory.host, memory.disk)
            seconds = estimate.seconds(1e3 * topology.hbm_mem_bw, 1e3 * topology.hbm_to_ddr_mem_bw)
        lookup, update, misses = (1e3 * each for each in seconds)
        shard.perf = replace(
            shard.perf, fwd_compute=lookup, bwd_compute=update, prefetch_compute=misses
        )


class EmbeddingShardingPlanner(_Planner):  # type: ignore[misc, valid-type]
    """Takes the arguments of TorchRec's planner, and the `expected_rows` of our enumerator."""

    def __init__(
        self, *arguments: Any, expected_rows: Mapping[str, int] | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        if given.get("enumerator") is None:
            self._enumerator = EmbeddingEnumerator(
                self._topology, self._batch_size, self._constraints, expected_rows=expected_rows
            )
        elif expected_rows is not None:
            raise TypeError("give expected_rows to the enumerator, since the planner has one")
