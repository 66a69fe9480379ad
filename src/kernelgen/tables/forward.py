"""The forward pass of every embedding module: checks a batch, and runs the lookup kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import MAX_IDS, MAX_OUTPUT, FaultCode, Lookup
from kernelgen.runtime.checks import check
from kernelgen.runtime.faults import FaultMonitor, FaultRecord
from kernelgen.runtime.loader import Kernel, bind
from kernelgen.tables.layout import Layout
from kernelgen.tables.options import AnyTable
from kernelgen.tables.saved_lookup import SavedLookup, keys_of, with_keys
from kernelgen.tables.storage import Storage
from kernelgen.tables.variable_batch import BatchSizes, VariableBatches

# Gives a factor for each id, from each group's segments, the indices, the offsets and the batch.
Reader = Callable[[Sequence[Tensor], Tensor, Tensor, int], Tensor]
# Each group's segments, the output's shape, the unit of the segments' bags, and their most bags.
Plan = tuple[list[Tensor], tuple[int, ...], int, int]


class ForwardPass:
    """Holds a module's options and faults, which stay the same wherever its tables move."""

    max_bags = max_output = MAX_OUTPUT

    def __init__(self, tables: Sequence[AnyTable], pooling: str, bad_ids: str) -> None:
        self.pooling, self.bad_ids = pooling, bad_ids
        self.details = [{"table": t.name, "rows": getattr(t, "rows", None)} for t in tables]
        self.faults = FaultMonitor(FaultCode, self.details.__getitem__)

    def plan(
        self, layout: Layout, id_count: int, offsets: Tensor, batch_sizes: BatchSizes | None
    ) -> Plan:
        """Refuses a batch of the wrong shape, or past a limit, before anything is allocated."""
        bags, features = offsets.numel() - 1, len(layout.feature_tables)
        shape: tuple[int, ...]
        if batch_sizes is not None:
            if VariableBatches not in layout.cache:
                layout.cache[VariableBatches] = VariableBatches(layout)
            segments, most_bags, count, _ = layout.cache[VariableBatches].plan(batch_sizes, bags)
            batch, shape = 1, (count,)
        elif bags < 0 or bags % features:
            raise ValueError(
                f"offsets must have features x batch + 1 entries, the last being the number of "
                f"ids; got {bags + 1} entries for {features} features"
            )
        else:
            most_bags = batch = bags // features
            segments, shape = layout.segments, (batch, layout.output_width)
            count = batch * layout.output_width
        if self.pooling == "none":
            shape, count = (id_count, layout.feature_widths[0]), id_count * layout.feature_widths[0]
        if id_count > MAX_IDS or count > self.max_output or bags > self.max_bags:
            raise self.past_limit(id_count, bags, count)
        if bags == 0 and (id_count or offsets.item()):  # no kernel will see it
            raise ValueError(
                f"an empty batch has offsets [0] and no ids; got offsets {offsets.tolist()} and "
                f"{id_count} ids"
            )
        return segments, shape, batch, most_bags

    def past_limit(self, ids: int, bags: int, outputs: int) -> ValueError:
        return too_large(ids, max(outputs, bags))

    def run(
        self,
        storage: Storage,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        batch_sizes: BatchSizes | None,
        output_dtype: torch.dtype,
        saves: bool = False,
        reader: Reader | None = None,
    ) -> tuple[Tensor, SavedLookup | None]:
        layout, id_count = storage.layout, indices.numel()
        faults = self.faults.record(layout.device)
        call = faults.begin_call()
        segments, shape, batch, most_bags = self.plan(layout, id_count, offsets, batch_sizes)
        indices, offsets = indices.contiguous(), offsets.contiguous()
        if sample_weights is not None:
            sample_weights = as_factors(sample_weights, id_count, layout.device)
        bound = storage.kernels.get((output_dtype, faults))
        kernels = bound or self._bind(storage, output_dtype, faults)
        output = storage.new[output_dtype](*shape)

        entries = routes = winners = read_scales = None
        if saves:
            entries = storage.new[torch.int64](id_count)
            if sample_weights is not None or self.pooling in ("mean", "max"):
                routes = storage.new[torch.int64](id_count)
            if self.pooling == "max":
                winners = storage.new[torch.int32](output.numel())
        scales = sample_weights
        if reader is not None:
            read_scales = reader(segments, indices, offsets, batch)
            scales = read_scales if sample_weights is None else read_scales * sample_weights
        for group, kernel in enumerate(kernels):
            kernel(
                segments=segments[group],
                indices=indices,
                offsets=offsets,
                sample_weights=scales,
                output=output,
                entries=entries,
                routes=routes,
                winners=winners,
                call=call,
                batch=batch,
                most_bags=most_bags,
            )
        if storage.is_on_host:
            faults.poll()
        if entries is None:
            return output, None
        saved = SavedLookup(layout, faults, call, entries, routes, winners, read_scales)
        if read_scales is not None and routes is not None:
            # The update takes the gradient of the row as it was read, not as it is stored.
            shares = saved.bag_shares() if self.pooling == "mean" else 1.0
            weighted = shares if sample_weights is None else sample_weights * shares
            routes.view(torch.float32)[::2] = weighted
        return output, saved

    def follow(self, saved: SavedLookup, layout: Layout) -> None:
        """Translate a lookup that was made before its tables moved, or a slab changed size."""
        if saved.layout.first_keys != layout.first_keys:
            tables, rows, is_present = saved.layout.rows_of(keys_of(saved.entries))
            parts = (each.to(layout.device) for each in (tables, rows, is_present))
            saved.entries = with_keys(saved.entries.to(layout.device), layout.keys_for(*parts))
        if saved.layout.device != layout.device:
            for name in ("entries", "routes", "winners", "read_scales", "ids"):
                if (tensor := getattr(saved, name)) is not None:
                    setattr(saved, name, tensor.to(layout.device))
            saved.faults, saved.call = self.faults.record(layout.device), 0
        saved.layout = layout

    def _bind(
        self, storage: Storage, output_dtype: torch.dtype, faults: FaultRecord
    ) -> list[Kernel]:
        layout, pooling = storage.layout, "sum" if self.pooling == "mean" else self.pooling
        kernels = storage.kernels[output_dtype, faults] = [
            bind(
                Lookup(DType.parse(group.dtype), DType.parse(output_dtype), pooling),
                layout.device,
                "lookup",
                weights=flat,
                fault=faults.tensor,
                widest=group.widest,
                alignment=layout.alignment,
                mean=self.pooling == "mean",
                skip_bad_ids=self.bad_ids == "skip",
            )
            for group, flat in zip(layout.groups, storage.flats, strict=True)
        ]
        return kernels


def check_tensors(indices: object, offsets: object, sample_weights: object) -> None:
    if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
        kinds = f"{type(indices).__name__} and {type(offsets).__name__}"
        raise TypeError(f"indices and offsets must be tensors, got {kinds}")
    if not (sample_weights is None or isinstance(sample_weights, Tensor)):
        kind = type(sample_weights).__name__
        raise TypeError(f"per_sample_weights must be a tensor, got {kind}")


def as_factors(sample_weights: Tensor, id_count: int, device: torch.device) -> Tensor:
    """What the kernels take. The shape is checked first, since the conversion may allocate."""
    check(sample_weights, "sample_weights", sample_weights.dtype, device, (id_count,), True)
    return sample_weights.detach().float().contiguous()


def output_shape(
    widths: Sequence[int], pooling: str, id_count: int, bags: int, sizes: list[int]
) -> list[int]:
    """For a tracer, whose sizes may be symbolic. `sizes` are any `batch_sizes`, flattened."""
    if pooling == "none":
        return [id_count, widths[0]]
    if ranks := len(sizes) // len(widths):
        return [sum(size * widths[at // ranks] for at, size in enumerate(sizes))]
    return [bags // len(widths), sum(widths)]


def too_large(ids: int, outputs: int) -> ValueError:
    return ValueError(
        f"a step takes at most {MAX_IDS:,} ids and {MAX_OUTPUT:,} output values, "
        f"got {ids:,} and {outputs:,}"
    )
