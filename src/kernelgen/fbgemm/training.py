"""FBGEMM's training module, as an `EmbeddingBags` whose fused optimizer updates in backward."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kernelgen.fbgemm import options
from kernelgen.fbgemm.bags import FlatBags, PackedBags
from kernelgen.fbgemm.base import Device, device_from, float_type, unsupported
from kernelgen.fbgemm.batches import scatter_blocks, with_feature_mask
from kernelgen.fbgemm.caches import CacheControls
from kernelgen.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from kernelgen.fbgemm.optimizers import Default, choose
from kernelgen.fbgemm.placement import tables_from
from kernelgen.tables.table import HostTable

_HYPER_PARAMETERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")
# FBGEMM's checkpoints have no step count for these specs.
_UNCOUNTED = (
    *("SGD", "Adagrad", "RowwiseAdagrad", "LARS"),
    *("CounterRowwiseAdagrad", "CowClipRowwiseAdagrad"),
)


class SplitTableBatchedEmbeddingBagsCodegen(CacheControls):
    """Takes FBGEMM's arguments; docs/fbgemm.md lists what becomes of each.

    `optimizer` may also be a spec, or a class of `kernelgen.optim`. Further keywords are then its
    fields. `bags` and `fused` are the module and the optimizer that do the work.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType | type = EmbOptimType.EXACT_SGD,
        record_cache_metrics: options.RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = Default(0.0),
        learning_rate: float = Default(0.01),
        eps: float = Default(1e-8),
        momentum: float = Default(0.9),
        weight_decay: float = Default(0.0),
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = Default(0.001),
        beta1: float = Default(0.9),
        beta2: float = Default(0.999),
        ensemble_mode: options.EnsembleModeDefinition | None = None,
        emainplace_mode: options.EmainplaceModeDefinition | None = None,
        counter_based_regularization: options.CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: options.CowClipDefinition | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: object = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: options.MultiPassPrefetchConfig | None = None,
        global_weight_decay: options.GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: options.UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: object = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: dict[str, Tensor] | None = None,
        *,
        ar_alpha: float = Default(0.0),
        ema_beta: float = Default(0.99),
        min_shrinkage: float = Default(0.1),
        **fields: Any,
    ) -> None:
        given = SimpleNamespace(**locals())
        nn.Module.__init__(self)  # by name, since a subclass may also derive from FBGEMM's class
        unsupported(
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            preallocated_host_buffers=preallocated_host_buffers,
            tbe_input_multiplexer_config=tbe_input_multiplexer_config,
        )
        self.embedding_specs, self.table_names = list(embedding_specs), table_names
        features = range(len(embedding_specs)) if feature_table_map is None else feature_table_map
        self.feature_table_map = list(features)
        self.optimizer = optimizer if isinstance(optimizer, type) else EmbOptimType(optimizer)
        self.pooling_mode, self.prefetch_pipeline = PoolingMode(pooling_mode), prefetch_pipeline
        self.weights_precision = SparseType(weights_precision)
        self.output_dtype = SparseType(output_dtype).as_int()
        self.stochastic_rounding = stochastic_rounding
        self._max_gradient = max_gradient if gradient_clipping else None

        computers = {ComputeDevice(spec[3]) for spec in embedding_specs}
        if len(computers) != 1 or ComputeDevice.MTIA in computers:
            raise ValueError(
                "embedding_specs must list tables that are all for CPU or all for CUDA"
            )
        device = device_from(device, ComputeDevice.CPU in computers)
        tables, pooling = self._tables(given, device), self.pooling_mode.name.lower()
        dtype = float_type("output_dtype", output_dtype)
        bad_ids = self._read_bounds_check_mode(bounds_check_mode)
        self.fused, self._saves_iter, self._shares_counter = None, False, False
        if self.optimizer is EmbOptimType.NONE:
            unsupported(gradient_clipping=gradient_clipping)
            if fields or any(isinstance(table, HostTable) for table in tables):
                raise ValueError(
                    "OptimType.NONE needs DEVICE tables, and takes no further keywords"
                )
            self.bags = FlatBags(
                tables,
                pooling,
                device,
                feature_tables=features,
                output_dtype=dtype,
                bad_ids=bad_ids,
                sparse=True,
            )
        else:
            kind, settings = choose(given, fields)
            self.bags = PackedBags(
                tables,
                pooling,
                device,
                feature_tables=features,
                output_dtype=dtype,
                bad_ids=bad_ids,
            )
            settings.setdefault("seed", torch.initial_seed())  # FBGEMM draws nothing here
            self.fused = kind(
                self.bags, in_backward=True, stochastic_rounding=stochastic_rounding, **settings
            )
            self._saves_iter = isinstance(optimizer, type) or kind.__name__ not in _UNCOUNTED
            self._shares_counter = len(self._table_wide_states().get("largest_counter", ())) > 1
        self.dims = [table.dim for table in tables]
        self.total_D, self.max_D = sum(self.dims[index] for index in features), max(self.dims)
        self._uncounted_lookups = torch.zeros(len(tables), 2, dtype=torch.int64, device="cpu")

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        bags: Any = self._modules["bags"]
        sizes, weights = batch_size_per_feature_per_rank, per_sample_weights
        if feature_requires_grad is not None and weights is not None:
            features = len(self.feature_table_map)
            weights = with_feature_mask(weights, feature_requires_grad, offsets, features, sizes)
        look_up = bags.forward
        output: Tensor = look_up(indices, offsets, weights, batch_sizes=sizes)
        if self._max_gradient is not None and weights is not None and weights.requires_grad:
            _clip_gradient(output, self._max_gradient)
        if self._shares_counter:
            self._share_largest_counter()
        if output.is_cpu and not is_compiling():
            self._warn_of_skipped_ids()
        if vbe_output is None and vbe_output_offsets is None:
            return output
        if vbe_output is None or vbe_output_offsets is None or sizes is None:
            raise ValueError(
                "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank go together"
            )
        dims = [self.dims[index] for index in self.feature_table_map]
        return scatter_blocks(output, sizes, dims, vbe_output, vbe_output_offsets)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weights in self.split_embedding_weights():
            weights.uniform_(min_val, max_val)

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """For each table, its states under the names that FBGEMM gives them here."""
        optimizer, states = self._require_optimizer(), self._states()
        names = {"momentum1": "sum", "momentum2": "sparse_ema"}
        if isinstance(self.optimizer, type):
            names, states = {}, states | self._table_wide_states()
        elif "beta1" in optimizer.defaults:
            names = {"momentum1": "exp_avg", "momentum2": "exp_avg_sq"}
        switches = {each.name: getattr(each.value, "name", "") for each in optimizer.rule.switches}
        counts = "prev_iter" in states and (
            self._saves_iter or switches.get("weight_decay_mode") == "ADAGRADW"
        )
        return [
            {names.get(n, n): torch.atleast_1d(v) for n, v in zip(states, views, strict=True)}  # type: ignore[no-untyped-call]
            | ({"iter": self.iter} if counts else {})
            for views in zip(*states.values(), strict=True)
        ]

    def get_learning_rate(self) -> float:
        return float(self._require_optimizer().param_groups[0].get("lr", 0.0))

    def set_learning_rate(self, lr: float) -> None:
        if lr != self.get_learning_rate():
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """FBGEMM's keys are accepted, as there, by an optimizer that has no use for them."""
        optimizer = self._require_optimizer()
        for name, value in params_dict.items():
            groups = [group for group in optimizer.param_groups if group.get(name) is not None]
            if not groups and (isinstance(self.optimizer, type) or name not in _HYPER_PARAMETERS):
                raise NotImplementedError(f"{optimizer.rule.name} has no hyper-parameter {name!r}")
            for group in groups:
                group[name] = value

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zero some rows and their momentum. `logical_table_ids` are numbers of features."""
        weights, states = self.split_embedding_weights(), self.split_optimizer_states()
        ends = pruned_indices_offsets.tolist()
        for feature, part in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            index, rows = (
                self.feature_table_map[feature],
                pruned_indices[ends[part] : ends[part + 1]],
            )
            for values in (weights[index], *(states[index] if states else ())):
                values.index_fill_(0, rows.to(values.device, torch.int64), 0)

    def _tables(self, given: SimpleNamespace, device: torch.device) -> list[Any]:
        return tables_from(given, device)

    def _share_largest_counter(self) -> None:
        """FBGEMM has one `max_counter` for all the tables, where the spec has one for each."""
        views = self._table_wide_states()["largest_counter"]
        torch._foreach_copy_(views, [torch.stack(views).max()] * len(views))


def _clip_gradient(output: Tensor, limit: float) -> None:
    """The optimizer clips for the tables only, and FBGEMM for the sample weights too."""
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.clamp(-limit, limit))  # type: ignore[no-untyped-call]
