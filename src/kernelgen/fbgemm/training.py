"""FBGEMM's training module, as an `EmbeddingBags` whose fused optimizer updates in backward."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling

from kernelgen.fbgemm import averaging, flat_buffers, options
from kernelgen.fbgemm.bags import FlatBags, PackedBags
from kernelgen.fbgemm.base import (
    LAYOUT_KEYS,
    BoundsChecked,
    Device,
    Logged,
    device_from,
    flat_member,
    float_type,
    unsupported,
)
from kernelgen.fbgemm.batches import clip_gradient, scatter_blocks, with_feature_mask
from kernelgen.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)
from kernelgen.fbgemm.foreign_tools import refuse_foreign_tools
from kernelgen.fbgemm.optimizers import (
    SPECS_SAVED_WITHOUT_STEP,
    Default,
    built_in_optimizer,
    own_optimizer,
    settings_of,
)
from kernelgen.fbgemm.placement import tables_from
from kernelgen.fbgemm.state_dict import (
    OPTIONAL_KEYS,
    check_entries,
    checked_load,
    entries,
    max_counter_of,
    may_be_key,
    table_layout,
)
from kernelgen.fbgemm.views import PROGRESS_KEYS, DoesNotHavePrefix, Views
from kernelgen.genscript.optimizers import Adam, CounterDecay
from kernelgen.optim import FusedOptimizer
from kernelgen.runtime.interrupts import uninterrupted
from kernelgen.runtime.memory import mapped
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names
from kernelgen.tables.filling import fill
from kernelgen.tables.table import FP8, HostTable, Table
from kernelgen.torch_compat.modules import Loading, StoringModule, has_load_hooks, submodules_of
from kernelgen.torch_compat.walks import KEY_LISTER, walker

_HYPER_PARAMETERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")
_NO_RATE_TENSOR = "there is no learning_rate_tensor; use get_learning_rate and set_learning_rate"


class SplitTableBatchedEmbeddingBagsCodegen(BoundsChecked, StoringModule, Logged):
    """Takes FBGEMM's arguments; docs/fbgemm.md lists what becomes of each.

    `optimizer` may also be a spec, or a class of `kernelgen.optim`. Further keywords are then its
    fields. `bags` and `fused` are the module and the optimizer that do the work. `scaler` is the
    `GradScaler` that scales the loss, if one does.
    """

    fused: FusedOptimizer | None  # None under OptimType.NONE
    _tables = staticmethod(tables_from)  # a subclass may bring tables of another kind
    _rounding_seed = staticmethod(torch.initial_seed)  # FBGEMM draws nothing when it is built

    step = 0  # the calls of forward, outside a compiled graph
    use_mtia = enable_raw_embedding_streaming = use_writeback_bwd_prehook = False
    record_cache_metrics = options.RecordCacheMetrics(False, False)
    _misses = (0, 0)  # the calls that fetched rows into a cache, and those rows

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
        scaler: GradScaler | None = None,
        **fields: Any,
    ) -> None:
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
        self.output_dtype = SparseType(output_dtype).as_int()
        self.stochastic_rounding = stochastic_rounding
        self._max_gradient = max_gradient if gradient_clipping else None
        self.record_cache_metrics = record_cache_metrics or self.record_cache_metrics
        # These have no effect, and are kept for code that reads them back.
        self.cache_algorithm = CacheAlgorithm(cache_algorithm)
        self.uvm_host_mapped = uvm_host_mapped
        self.gather_uvm_cache_stats, self.is_qr_tbe = gather_uvm_cache_stats, is_qr_tbe
        self.multipass_prefetch_config = multipass_prefetch_config
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type

        computers = {ComputeDevice(spec[3]) for spec in embedding_specs}
        if len(computers) != 1 or ComputeDevice.MTIA in computers:
            raise ValueError(
                "embedding_specs must list tables that are all for CPU or all for CUDA"
            )
        device = device_from(device, ComputeDevice.CPU in computers)
        cache = cache_precision, cache_load_factor, cache_sets
        tables = self._tables(
            embedding_specs, table_names, device, SparseType(weights_precision), *cache, enforce_hbm
        )
        has_optimizer = self.optimizer != EmbOptimType.NONE
        if not has_optimizer:
            unsupported(gradient_clipping=gradient_clipping)
            if fields or any(isinstance(each, HostTable) or each.dtype is FP8 for each in tables):
                raise ValueError(
                    "OptimType.NONE needs DEVICE tables that are not NFP8, and no further keywords"
                )
        empty = [index for index, spec in enumerate(embedding_specs) if not spec[0]]
        self.bags = (PackedBags if has_optimizer else partial(FlatBags, empty=empty))(
            tables,
            self.pooling_mode.name.lower(),
            device,
            feature_tables=features,
            output_dtype=float_type("output_dtype", output_dtype),
            bad_ids=self._read_bounds_check_mode(bounds_check_mode),
            sparse=not has_optimizer,
        )
        self.fused, self._saves_iter = None, False
        if has_optimizer:
            numbers = {"lr": learning_rate, "eps": eps, "momentum": momentum, "eta": eta}
            numbers |= {"beta1": beta1, "beta2": beta2, "weight_decay": weight_decay}
            numbers |= {"max_norm": max_norm, "ar_alpha": ar_alpha, "ema_beta": ema_beta}
            numbers |= {"min_shrinkage": min_shrinkage}
            mode = WeightDecayMode(weight_decay_mode)
            if isinstance(self.optimizer, type):
                kind, settings = own_optimizer(self.optimizer, numbers, mode)
            elif fields:
                raise TypeError(f"got an unexpected keyword argument {next(iter(fields))!r}")
            else:
                kind, settings = built_in_optimizer(
                    self.optimizer,
                    numbers,
                    mode,
                    counter_based_regularization=counter_based_regularization,
                    cowclip_regularization=cowclip_regularization,
                    global_weight_decay=global_weight_decay,
                    emainplace_mode=emainplace_mode,
                    ensemble_mode=ensemble_mode,
                    extra_optimizer_config=extra_optimizer_config,
                )
            if gradient_clipping:
                settings["max_gradient"] = max_gradient
            dtypes = (optimizer_state_dtypes or {}).items()
            settings["state_dtypes"] = {
                name: float_type("optimizer_state_dtypes", each) for name, each in dtypes
            }
            settings |= fields
            settings.setdefault("seed", self._rounding_seed())
            self.fused = kind(
                self.bags, in_backward=True, stochastic_rounding=stochastic_rounding, **settings
            )
            self._follow_fbgemm()
            is_own = isinstance(optimizer, type)
            self._saves_iter = is_own or kind.declared.rule not in SPECS_SAVED_WITHOUT_STEP
        self.scaler = scaler
        self._shares_counter = len(self.views.table_states().get("largest_counter", ())) > 1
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
        sizes, weights = batch_size_per_feature_per_rank, per_sample_weights
        if feature_requires_grad is not None and weights is not None:
            features = len(self.feature_table_map)
            weights = with_feature_mask(weights, feature_requires_grad, offsets, features, sizes)
        bags = submodules_of(self)["bags"]
        output: Tensor = bags.forward(indices, offsets, weights, batch_sizes=sizes)
        if self._max_gradient is not None and weights is not None and weights.requires_grad:
            clip_gradient(output, self._max_gradient, self.scaler)
        if self._shares_counter:  # FBGEMM has one for all the tables, and the spec one for each
            largest = self.views.table_states()["largest_counter"]
            largest.copy_(largest.max())
        if not is_compiling():
            vars(self)["step"] = self.step + 1  # a module's own __setattr__ takes microseconds
            if self._is_to_warn and output.is_cpu:
                self._warn_of_skipped_ids()
            if self.record_cache_metrics.record_cache_miss_counter:
                (calls, earlier), rows = self._misses, self.views.rows_fetched()
                self._misses = calls + (rows > earlier), rows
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
            fill(weights, lambda values: values.uniform_(min_val, max_val))

    def split_embedding_weights(self) -> list[Tensor]:
        """A writable [rows, dim] view of each table."""
        return self.views.on_device(self.views.weights())

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of those it has of momentum1, momentum2, prev_iter, row_counter."""
        self._require_optimizer()
        states = self.views.states_on_device()
        return [list(views) for views in zip(*states.values(), strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """For each table, its states under the names that FBGEMM gives them here."""
        rule, states = self._require_optimizer().rule, self.views.states_on_device()
        names = {"momentum1": "sum", "momentum2": "sparse_ema"}
        if isinstance(self.optimizer, type):
            names = {}
            states |= {name: list(own[:, None]) for name, own in self.views.table_states().items()}
        elif issubclass(rule.rule, Adam):
            names = {"momentum1": "exp_avg", "momentum2": "exp_avg_sq"}
        is_adagradw = any(each.value is CounterDecay.ADAGRADW for each in rule.switches)
        has_step = "prev_iter" in states and (self._saves_iter or is_adagradw)
        return [
            {names.get(name, name): view for name, view in zip(states, views, strict=True)}
            | ({"iter": self.iter} if has_step else {})
            for views in zip(*states.values(), strict=True)
        ]

    def get_states(self, prefix: str) -> flat_buffers.Flat:
        flat, device = self.views.flat(prefix), self.current_device
        return flat._replace(dev=mapped(flat.dev, device), uvm=mapped(flat.uvm, device))

    def get_all_states(self) -> list[flat_buffers.Flat]:
        return [self.get_states(name) for name in ("weights", *self.views.row_states())]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._require_optimizer()
        if (buffer := self._entries().get(state)) is None:
            raise ValueError(f"there is no optimizer buffer {state!r}")
        return buffer if flat_member(state) is None else getattr(self, state)

    def __getattr__(self, name: str) -> Any:
        """Serves `weights_dev`, `D_offsets` and every other key of the state dict."""
        if name in LAYOUT_KEYS:
            values = table_layout(self.embedding_specs, self.feature_table_map)[name]
            return values if name == "feature_dims" else values.to(self.current_device)
        if name == "learning_rate_tensor":
            raise AttributeError(_NO_RATE_TENSOR)
        if (prefix := flat_member(name)) is None:
            is_key = may_be_key(name, vars(self).get("fused"))
            found = self._entries().get(name) if is_key else None
            return super().__getattr__(name) if found is None else found
        if name == "weights_dev" and self.fused is None:
            return self.bags.weights
        try:
            flat = self.views.flat(prefix)
        except DoesNotHavePrefix:
            raise AttributeError(f"this optimizer has no {prefix}") from None
        found = flat_buffers.member(name, flat, self.feature_table_map)
        return mapped(found, self.current_device) if name.endswith(("_dev", "_uvm")) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate_tensor":
            raise AttributeError(_NO_RATE_TENSOR)
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        refuse_foreign_tools()
        children = super().named_children()
        if walker() == KEY_LISTER:  # the state dict has none of the inner module's keys
            return ((name, child) for name, child in children if name != "bags")
        return children

    def further_keys(self) -> list[str]:
        return list(self._entries())

    @property
    def optimizer_args(self) -> options.OptimizerArgs:
        found = options.OptimizerArgs() if self.fused is None else settings_of(self.fused)
        return found._replace(total_hash_size=self.total_hash_size)

    @optimizer_args.setter
    def optimizer_args(self, new: options.OptimizerArgs) -> None:
        pairs = self.optimizer_args._asdict().items()
        changed = {name: getattr(new, name) for name, old in pairs if getattr(new, name) != old}
        self.update_hyper_parameters(changed)

    @property
    def weights_precision(self) -> SparseType:
        return SparseType.from_dtype(next(self.bags.parameters()).dtype)

    @property
    def weight_decay_mode(self) -> WeightDecayMode:
        return WeightDecayMode(self.optimizer_args.regularization_mode)

    @property
    def use_rowwise_bias_correction(self) -> bool:
        return self.optimizer_args.use_rowwise_bias_correction

    @property
    def gwd_start_iter(self) -> int:
        return int(self._global_decay().start_iter)

    @property
    def gwd_lower_bound(self) -> float:
        return self._global_decay().lower_bound

    @property
    def logging_table_name(self) -> str:
        return self.get_table_name_for_logging(self.table_names)

    @staticmethod
    def get_table_name_for_logging(table_names: list[str] | None) -> str:
        names = sorted({"<Unknown>"} if table_names is None else set(table_names))
        return names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"

    @property
    def total_hash_size(self) -> int:
        return sum(spec[0] for spec in self.embedding_specs)

    @property
    def total_hash_size_bits(self) -> int:
        return self.total_hash_size.bit_length()

    @property
    def is_nobag(self) -> bool:
        return self.pooling_mode is PoolingMode.NONE

    @property
    def mixed_D(self) -> bool:
        return len(set(self.dims)) > 1

    @property
    def max_counter(self) -> Tensor:
        """A copy of one more than the largest count of any row, when that was last measured."""
        return max_counter_of(self.views.table_states().get("largest_counter", torch.zeros(1)))

    @property
    def scaler(self) -> GradScaler | None:
        """The one by which the update unscales its gradient, and skips an overflow."""
        return None if self.fused is None else self.fused.scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler | None) -> None:
        if self.fused is not None:  # otherwise the user's optimizer meets the scaler as usual
            self.fused.scaler = scaler

    @property
    def iter(self) -> Tensor:
        """A writable view of the number of updates so far."""
        clock: Tensor = self._require_optimizer().updater.state.clock
        return clock[:1]

    @iter.setter
    def iter(self, step: Tensor) -> None:
        self.set_optimizer_step(int(step))

    @property
    def iter_cpu(self) -> Tensor:
        return self.iter.cpu()

    def set_optimizer_step(self, step: int) -> None:
        optimizer = self._require_optimizer()
        optimizer.step_count = step
        optimizer.updater.state.swept.zero_()

    def get_learning_rate(self) -> float:
        return float(self._require_optimizer().param_groups[0].get("lr", 0.0))

    def set_learning_rate(self, lr: float) -> None:
        if lr != self.get_learning_rate():
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """FBGEMM's keys are accepted, as there, by an optimizer that has no use for them."""
        optimizer = self._require_optimizer()
        numbers = {each.name for each in optimizer.rule.hyper_parameters}
        passed_over = () if isinstance(self.optimizer, type) else _HYPER_PARAMETERS
        for name in params_dict:
            is_set = name in numbers and optimizer.param_groups[0].get(name) is not None
            if not is_set and name not in passed_over:
                raise NotImplementedError(f"{optimizer.rule.name} has no hyper-parameter {name!r}")
        for group in optimizer.param_groups:
            group.update({k: v for k, v in params_dict.items() if group.get(k) is not None})
        if self._max_gradient is not None:
            self._max_gradient = params_dict.get("max_gradient", self._max_gradient)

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
            index = self.feature_table_map[feature]
            rows = pruned_indices[ends[part] : ends[part + 1]]
            for values in (weights[index], *(states[index] if states else ())):
                values[rows.to(values.device, torch.int64)] = 0

    def ema_inplace(self, emainplace_mode: Mapping[str, float]) -> None:
        averaging.average_halves(self.split_embedding_weights(), int(self.iter), emainplace_mode)

    def ensemble_and_swap(self, ensemble_mode: Mapping[str, float]) -> None:
        if self.optimizer != EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD:
            raise NotImplementedError("ensemble_and_swap needs OptimType.ENSEMBLE_ROWWISE_ADAGRAD")
        tables = self.split_embedding_weights()
        averages = self.views.states_on_device()["momentum2"]
        averaging.average_and_swap(tables, averages, int(self.iter), ensemble_mode)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Start reading the rows that a later batch will miss. It never changes a result."""
        if self._prefetches:
            self.bags.prefetch(indices, offsets, batch_sizes=batch_size_per_feature_per_rank)

    def flush(self) -> None:
        """Bring views of cached tables up to date. What is then written to them counts."""
        if self.fused is not None:
            self.bags.flush()

    reset_cache_states = flush

    def get_cache_miss_counter(self) -> Tensor:
        """The calls that missed, and the rows they fetched, if `record_cache_metrics` asks."""
        return torch.tensor(self._misses, device="cpu")

    def get_table_wise_cache_miss(self) -> Tensor:
        """For each feature, the misses of its table."""
        return self.views.cache_counts()[self.feature_table_map, 1]

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """Requested ids and misses, at their `UVMCacheStatsIndex`. The other places hold 0."""
        requested, misses = (self.views.cache_counts() - self._uncounted_lookups).sum(0).tolist()
        return torch.tensor([0, requested, 0, misses, 0, 0])

    cache_miss_counter = property(get_cache_miss_counter)
    table_wise_cache_miss = property(get_table_wise_cache_miss)
    uvm_cache_stats = local_uvm_cache_stats = property(get_uvm_cache_stats)
    uvm_cache_stats_size = len(UVMCacheStatsIndex)

    def reset_uvm_cache_stats(self) -> None:
        self._uncounted_lookups = self.views.cache_counts()

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        _, requested, _, misses, _, _ = self.get_uvm_cache_stats().tolist()
        print(f"{misses:,} of {requested:,} ids missed the cache")

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Has FBGEMM's keys in place of those of `self.bags`."""
        saved = super().state_dict(*arguments, **keywords)
        prefix = arguments[1] if len(arguments) > 1 else keywords.get("prefix", "")
        for key in [key for key in saved if key.startswith(f"{prefix}bags.")]:
            del saved[key]
        return saved

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """torch would load the keys that are there before it complained of the others."""
        if strict and isinstance(state_dict, Mapping) and not has_load_hooks(self):
            optional = self._optional_keys
            own, saved = (
                [k for k in d if k not in optional] for d in (self.state_dict(), state_dict)
            )
            refuse_checkpoint(wrong_names(own, saved), RuntimeError)
        return super().load_state_dict(state_dict, strict, assign)

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.current_device.type != "meta":
            self._warn_of_skipped_ids()
        super().save_tensors(saved, prefix, keep_vars)
        saved.update({prefix + key: values for key, values in self._entries().items()})

    @uninterrupted
    def load_tensors(self, loading: Loading) -> None:
        prefix, own, optional = loading.prefix, self._entries(), self._optional_keys
        keys = [key for key in own.keys() | optional if prefix + key in loading.saved]
        saved = {key: loading.saved.pop(prefix + key) for key in keys}
        loading.missing += sorted(prefix + key for key in own.keys() - optional - set(keys))
        self.bags.check()
        check_entries(own, saved)
        with self.bags.engine.lock:
            if loading.assigns and self.current_device.type == "meta":
                checked_load(self.views, saved)  # so that a refusal leaves it on that device
                self.to_empty(device=saved["weights_dev"].device)
            checked_load(self.views, saved)()
        loading.load_rest()
        # torch goes on to load `self.bags`. Given its own parameters, that copies nothing.
        inner = self.bags.state_dict(prefix=f"{prefix}bags.", keep_vars=True)
        loading.unexpected += [key for key in inner if key in loading.saved]
        loading.saved.update(inner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._follow_fbgemm()

    def _follow_fbgemm(self) -> None:
        """These two rules differ from `nn.Embedding`'s, and a copy of the parts forgets them."""
        if self.fused is not None:
            self.bags.engine.allows_stale_rows = self.fused.updater.recorder.only_lookups = True

    @property
    def views(self) -> Views:
        return Views(self.bags, self.fused, self.embedding_specs, self.feature_table_map)

    @property
    def _optional_keys(self) -> set[str]:
        """FBGEMM saves none of the progress, but for the step of some optimizers."""
        return OPTIONAL_KEYS | set(PROGRESS_KEYS.values()) - (
            {"iter"} if self._saves_iter else set()
        )

    @cached_property
    def _prefetches(self) -> bool:
        """A MANAGED table's views are current at any time, which rows fetched ahead would spoil."""
        return any(
            not isinstance(each, Table) or (isinstance(each, HostTable) and each.cache_rows != 0)
            for each in self.bags.tables
        )

    def _global_decay(self) -> options.GlobalWeightDecayDefinition:
        if self.weight_decay_mode is not WeightDecayMode.DECOUPLE_GLOBAL:
            return options.GlobalWeightDecayDefinition()
        group = self._require_optimizer().param_groups[0]
        return options.GlobalWeightDecayDefinition(group["start_iter"], group["lower_bound"])

    def _entries(self) -> dict[str, Tensor]:
        step = self.iter if self._saves_iter else None
        return entries(self.views, self.bounds_check_warning, step)

    def _require_optimizer(self) -> FusedOptimizer:
        if self.fused is None:
            raise NotImplementedError("OptimType.NONE has no optimizer state or settings")
        return self.fused
