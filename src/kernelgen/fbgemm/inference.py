"""FBGEMM's inference module, as a `QuantizedEmbeddingBags`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from kernelgen.fbgemm import flat_buffers
from kernelgen.fbgemm.base import (
    PRUNED_ID,
    BoundsChecked,
    Device,
    device_from,
    flat_member,
    float_type,
    table_names_from,
    unsupported,
)
from kernelgen.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
)
from kernelgen.fbgemm.foreign_tools import refuse_foreign_tools
from kernelgen.fbgemm.inference_members import MEMBERS
from kernelgen.fbgemm.options import RecordCacheMetrics
from kernelgen.quantized import FORMATS, Minifloat, QuantizedEmbeddingBags
from kernelgen.quantized.lookups import STORED
from kernelgen.runtime.memory import mapped
from kernelgen.tables.table import HostTable, Table
from kernelgen.torch_compat.modules import Loading, StoringModule, submodules_of
from kernelgen.torch_compat.tracing import is_tracing

Parts = tuple[Tensor, Tensor | None]


class IntNBitTableBatchedEmbeddingBagsCodegen(BoundsChecked, StoringModule):
    """Takes FBGEMM's arguments; docs/fbgemm.md lists what becomes of each. `bags` does the work."""

    bags: QuantizedEmbeddingBags
    weight_initialized = True
    scale_bias_size_in_bytes, reverse_qparam = 4, False
    uuid, record_cache_metrics = "", RecordCacheMetrics(False, False)  # older pickles lack these

    def __init__(
        self,
        embedding_specs: list[tuple[str, int, int, SparseType, EmbeddingLocation]],
        feature_table_map: list[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: list[Parts] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = 4,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        nn.Module.__init__(self)  # under TorchRec, FBGEMM's class is a base too
        unsupported(
            reverse_qparam=reverse_qparam, scale_bias_size_in_bytes=scale_bias_size_in_bytes != 4
        )
        device = device_from(device, use_cpu=False)
        self.embedding_specs = list(embedding_specs)
        self.feature_names_per_table = feature_names_per_table
        self.pooling_mode = PoolingMode(pooling_mode)
        self.output_dtype = SparseType(output_dtype).as_int()
        self.row_alignment = row_alignment or (1 if device.type == "cpu" else 16)
        self.uuid, self.indices_dtype = str(uuid4()), indices_dtype
        self.enforce_hbm, self.uvm_host_mapped = enforce_hbm, uvm_host_mapped
        self.cache_algorithm, self.cache_assoc = cache_algorithm, cache_assoc
        self.cache_load_factor, self.cache_sets = cache_load_factor, cache_sets
        self.cache_reserved_memory = cache_reserved_memory
        self.record_cache_metrics = record_cache_metrics or self.record_cache_metrics
        self.gather_uvm_cache_stats = gather_uvm_cache_stats
        is_int8 = SparseType(output_dtype) is SparseType.INT8
        bits, bias = fp8_exponent_bits, fp8_exponent_bias
        known = FORMATS | {
            "fp8": Minifloat(8, 4 if bits is None else bits, 7 if bias is None else bias)
        }
        tables, formats = [], []
        names = table_names_from([spec[0] for spec in embedding_specs], len(embedding_specs))
        for name, (_, rows, dim, kind, location) in zip(names, embedding_specs, strict=True):
            unsupported(SparseType=SparseType(kind).value not in known)
            unsupported(EmbeddingLocation=EmbeddingLocation(location) is EmbeddingLocation.MTIA)
            on_host = (
                EmbeddingLocation(location) is not EmbeddingLocation.DEVICE and not enforce_hbm
            )
            table_type = HostTable if on_host and device.type == "cuda" else Table
            # A shard with no rows gets one of zeros, for the kernels to point at.
            tables.append(table_type(rows or 1, dim, name, padding_id=PRUNED_ID))
            formats.append(known[SparseType(kind).value])
        self.bags = QuantizedEmbeddingBags(
            tables,
            formats,
            self.pooling_mode.name,
            device,
            feature_tables=feature_table_map,
            output_dtype=torch.uint8 if is_int8 else float_type("output_dtype", output_dtype),
            bad_ids=self._read_bounds_check_mode(bounds_check_mode),
            row_alignment=self.row_alignment,
            count_padding=True,
        )
        self._lay_out_int8_output()
        self.feature_table_map = list(self.bags.options.feature_tables)
        self.dims = [table.dim for table in tables]
        self.total_D = sum(self.dims[index] for index in self.feature_table_map)
        if index_remapping:
            self.set_index_remappings(index_remapping)
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        bags = submodules_of(self)["bags"]
        device = bags.device
        if indices.device != device or offsets.device != device:
            indices, offsets = indices.to(device), offsets.to(device)
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.to(device)
        output: Tensor = bags.forward(indices, offsets, per_sample_weights)
        if output.is_cpu and not is_tracing():
            self._warn_of_skipped_ids()
        return output

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        if self.bags.output_dtype is torch.uint8:
            self.bags.set_output_dtype(torch.uint8)  # the layout that every device has
        try:
            super().convert_tensors(convert)
        finally:
            self._lay_out_int8_output()

    def _lay_out_int8_output(self) -> None:
        """Without pooling, FBGEMM's CPU gives int8 rows as they are stored."""
        if (
            self.bags.output_dtype is torch.uint8
            and self.use_cpu
            and self.pooling_mode is PoolingMode.NONE
            and set(self.bags.formats) == {FORMATS["int8"]}
        ):
            self.bags.set_output_dtype(STORED)

    def log(self, msg: str) -> None:
        logging.getLogger(__name__).info("[TBE=%s] %s", self.uuid, msg)

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Parts]:
        """Views of each table's codes and of its headers, or else of its whole padded rows."""
        splits = self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))
        return [(codes, headers) for codes, headers, _ in splits]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Mode 0 gives padded rows, 1 codes and header bytes, and 2 codes, scales and biases."""
        if split_scale_bias_mode not in (1, 2):
            return [(rows, None, None) for rows in self._trimmed(self.bags.padded_weights)]
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for rows, row_format in zip(
            self._trimmed(self.bags.weights), self.bags.formats, strict=True
        ):
            if not row_format.header_bytes:
                splits.append((rows, None, None))
            elif split_scale_bias_mode == 1:
                splits.append((rows[:, 4:], rows[:, :4], None))
            else:
                scale, bias = rows[:, :4].view(torch.float16).chunk(2, dim=1)
                splits.append((rows[:, 4:], scale, bias))
        return splits

    def initialize_weights(self) -> None:
        """The weights exist from the start, as zeros."""

    def fill_random_weights(self) -> None:
        for codes, _ in self.split_embedding_weights():
            codes.random_(255)

    def assign_embedding_weights(self, q_weight_list: list[Parts]) -> None:
        own = self.split_embedding_weights()
        if (wanted := _shapes(own)) != (got := _shapes(q_weight_list)):
            raise ValueError(f"the codes and headers must be bytes of shapes {wanted}, got {got}")
        for views, values in zip(own, q_weight_list, strict=True):
            for view, value in zip(views, values, strict=True):
                if view is not None and value is not None:
                    view.copy_(value)

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        self.set_index_remappings_array(index_remapping)

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        given = enumerate(index_remapping)
        self.bags.set_remappings({i: rows for i, rows in given if rows is not None and len(rows)})

    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """Replace stored rows: for each table listed, those rows, by those padded bytes."""
        tables = self._trimmed(self.bags.padded_weights)
        updates = zip(update_table_indices, update_row_indices, update_weights, strict=True)
        for index, rows, values in updates:
            table = tables[index]
            if any(not 0 <= row < len(table) for row in rows):
                raise IndexError(f"table {index} has {len(table)} rows, got the rows {rows}")
            if rows:
                table[rows, : values.shape[1]] = values.to(table.device)

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """The same for ids before pruning, with all their padded bytes in one flat tensor."""
        tables, remappings = self.bags.padded_weights, self.bags.remappings
        parts = torch.split(update_weights, [tables[i].shape[1] for i in update_table_indices])
        for index, row, values in zip(update_table_indices, update_row_indices, parts, strict=True):
            remapping = remappings.get(str(self.bags.tables[index].name))
            if row >= 0 and remapping is not None:
                row = int(remapping[row])
            if row != PRUNED_ID:
                self.embedding_inplace_update([index], [[row]], [values[None]])

    def get_feature_num_per_table(self) -> list[int]:
        return [len(names) for names in self.feature_names_per_table or ()]

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        self.to(device)

    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        is_managed = EmbeddingLocation(location).name.startswith("MANAGED")
        unsupported(location=is_managed and not isinstance(self.bags.tables[0], HostTable))
        if self.current_device.type == "meta":
            self.to_empty(device=device)
        self.to(device)

    def reset_embedding_spec_location(
        self, device: torch.device, target_location: EmbeddingLocation
    ) -> None:
        self.reset_weights_placements_and_offsets(device, target_location)

    def _keep_up(self, *arguments: object, **keywords: object) -> None:
        """There is no cache, and nothing else that could fall out of date."""

    prefetch = reset_cache_states = update_cache_load_factor = recompute_module_buffers = _keep_up

    reset_uvm_cache_stats = reset_cache_miss_counter = prefetch_1way = prefetch_32way = _keep_up

    initialize_logical_weights_placements_and_offsets = _keep_up

    initialize_physical_weights_placements_and_offsets = _keep_up

    def get_uvm_cache_stats(self) -> Tensor:
        """With no cache, this and the other counts are 0."""
        return torch.zeros(6, dtype=torch.int64)

    def get_cache_miss_counter(self) -> Tensor:
        return torch.zeros(4, dtype=torch.int64)

    def get_table_wise_cache_miss(self) -> Tensor:
        return torch.zeros(len(self.embedding_specs), dtype=torch.int64)

    def print_uvm_cache_stats(self) -> None:
        print("quantized tables have no cache")

    print_cache_miss_counter = print_uvm_cache_stats

    def __setattr__(self, name: str, value: Any) -> None:
        if name in MEMBERS:
            raise AttributeError(f"{name} follows from the tables, so it cannot be replaced")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """Serves `weights_host`, `weights_offsets`, `D_offsets` and their kin."""
        if name in MEMBERS:
            return MEMBERS[name](self)
        if flat_member(name) == "weights":
            found = flat_buffers.member(name, self._flat(), self.feature_table_map)
            return mapped(found, self.current_device) if name == "weights_uvm" else found
        return super().__getattr__(name)

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        refuse_foreign_tools()
        modules: Iterator[tuple[str, nn.Module]] = super().named_modules(*arguments, **keywords)
        return modules

    def _flat(self) -> flat_buffers.Flat:
        """Tables of one type and placement lie in one flat tensor."""
        self.bags.engine.refresh()
        storage = self.bags.engine.storage
        locations = [self.embedding_specs[min(group.places)][4] for group in storage.layout.groups]
        flat = flat_buffers.flatten(storage.flats, locations, is_weights=True)
        groups, places = zip(*map(storage.layout.locate, range(len(self.dims))), strict=True)
        starts = torch.tensor([place.first_weight for place in places], device="cpu")
        return flat._replace(
            placements=flat.placements[list(groups)], offsets=flat.offsets[list(groups)] + starts
        )

    def _trimmed(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """As in FBGEMM, only a HOST table's view is a tensor of the host."""
        device = self.current_device
        return [
            rows[:count] if location == EmbeddingLocation.HOST else mapped(rows[:count], device)
            for rows, (_, count, _, _, location) in zip(tables, self.embedding_specs, strict=True)
        ]

    def load_tensors(self, loading: Loading) -> None:
        """FBGEMM's own has no weights, so only its remappings are taken."""
        state_dict, prefix = loading.saved, loading.prefix
        if not self._has_own_rows(loading):
            keys = [key for key in state_dict if key.startswith(prefix)]
            saved = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
            unsupported(
                use_array_for_index_remapping=len(saved.get("index_remapping_hash_table", ()))
            )
            if len(rows := saved.get("index_remappings_array", ())):
                ends = pairwise(saved["index_remappings_array_offsets"].tolist())
                self.set_index_remappings_array([rows[start:end] for start, end in ends])
            self.bags.state_dict(destination=state_dict, prefix=f"{prefix}bags.", keep_vars=True)
        loading.load_rest()

    def _has_own_rows(self, loading: Loading) -> bool:
        return f"{loading.prefix}weights_tys" not in loading.saved


def _shapes(tables: Sequence[Parts]) -> list[list[list[int] | None]]:
    return [[None if part is None else list(part.shape) for part in parts] for parts in tables]
