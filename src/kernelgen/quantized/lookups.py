"""The forward pass over quantized rows.

Lookups take no lock, so that threads serve side by side. Each thread keeps its kernels in `_bound`,
which every change replaces first. A lookup that finds it replaced has met a change.
"""

import copy
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import MAX_IDS
from kernelgen.genscript.operators.quantized import RANGE_BYTES, SEGMENT, QuantizedLookup
from kernelgen.quantized.layout import QuantizedTable
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.loader import bind
from kernelgen.tables.features import Features
from kernelgen.tables.forward import ForwardPass, as_factors
from kernelgen.tables.layout import Layout
from kernelgen.tables.options import converted_type, output_type
from kernelgen.tables.table import Table
from kernelgen.torch_compat.tracing import dynamic_int

STORED = "stored"  # as an `output_dtype`, each id's row as it is stored
OutputType = torch.dtype | str | None
CHANGES = 2**32  # a handle is an engine's number times this, plus its count of changes
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Options:
    feature_tables: tuple[int, ...]
    pooling: str
    output_dtype: torch.dtype  # what the lookup writes; uint8 for stored rows
    skip_bad_ids: bool
    count_padding: bool
    # Pickles and programs of older releases lack these.
    feature_names: tuple[str, ...] | None = None
    keeps_output_dtype: bool = True
    encodes_output: bool = False  # another kernel turns the lookup's output into int8

    def described(self) -> dict[str, Any]:
        """Older releases read it too, unless it needs what they lack."""
        return {k: v for k, v in vars(self).items() if k != "encodes_output" or v}

    def with_output(self, given: OutputType) -> "Options":
        """`given` is a module's `output_dtype`."""
        encodes = given is torch.uint8
        if isinstance(given, str) and given.strip().lower() == STORED:
            dtype = torch.uint8
        elif given is torch.int8:
            raise TypeError("int8 output has unsigned codes, so its output_dtype is torch.uint8")
        else:
            dtype = torch.float32 if encodes else output_type(cast(torch.dtype | None, given))
        return replace(
            self, output_dtype=dtype, encodes_output=encodes, keeps_output_dtype=given is not None
        )


class Lookups(ForwardPass):
    """A subclass has the memory, and names it to `bind`."""

    max_bags, max_output = MAX_IDS, sys.maxsize
    by_number: ClassVar["weakref.WeakValueDictionary[int, Lookups]"] = weakref.WeakValueDictionary()
    changes_in_place = True  # so a lookup that meets a change must run again
    starts: Tensor  # of each feature among the lookup's columns, if the output is encoded

    def __init__(self, tables: Sequence[QuantizedTable], options: Options) -> None:
        bad_ids = "skip" if options.skip_bad_ids else "raise"
        described = cast(Sequence[Table], tables)
        super().__init__(described, options.pooling, bad_ids)
        names = options.feature_names
        self.features = Features(described, options.feature_tables, names, self.pooling, False)
        self.tables = tables
        self.lock, self.device = threading.RLock(), torch.device("meta")
        self._take_options(options)
        self._bound = threading.local()
        Lookups.by_number[number := next(_numbers)] = self
        self.handle = dynamic_int(number * CHANGES)

    def past_limit(self, ids: int, bags: int, outputs: int) -> ValueError:
        limit = f"a call takes at most {MAX_IDS:,} ids, and as many bags"
        return ValueError(f"{limit}; got {ids:,} and {bags:,}")

    def look_up(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        bound = self._bound
        if (parts := getattr(bound, "parts", None)) is None:
            with self.lock:
                self._bind_for_thread()
                return self.look_up(indices, offsets, sample_weights)
        layout, faults, new_output, kernels, has_moved = parts
        if has_moved is not None and has_moved():
            self.unbind()
            return self.look_up(indices, offsets, sample_weights)
        id_count, bags, features = indices.numel(), offsets.numel() - 1, len(self.widths)
        if bags % features or not 0 < bags <= MAX_IDS or id_count > MAX_IDS:
            self.plan(layout, id_count, offsets, None)  # refuses all but a valid empty batch
        indices, offsets = indices.contiguous(), offsets.contiguous()
        if sample_weights is not None:
            if self.options.output_dtype is torch.uint8:
                raise ValueError("rows that come out as they are stored take no per_sample_weights")
            sample_weights = as_factors(sample_weights, id_count, layout.device)
        batch = bags // features
        if self.pooling == "none":
            output: Tensor = new_output(id_count, self.widths[0])
        else:
            output = new_output(batch, layout.output_width)
        for kernel in kernels:
            kernel(
                indices=indices,
                offsets=offsets,
                sample_weights=sample_weights,
                output=output,
                batch=batch,
            )
        if bound is not self._bound:
            faults.check()  # the kernels may be reading memory that only this call still holds
            if self.changes_in_place:
                return self.look_up(indices, offsets, sample_weights)
        faults.poll()
        return output

    look_up_eagerly = look_up  # for a call that is not the compiler's, which a user may capture

    def convert_output(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Serves `.to()` and its kin."""
        if not self.options.keeps_output_dtype:
            self.set_output_dtype(converted_type(self.options.output_dtype, convert, self.device))

    def set_output_dtype(self, dtype: torch.dtype) -> None:
        self.set_options(replace(self.options, output_dtype=dtype))

    def set_options(self, options: Options) -> None:
        """They may differ only in the output."""
        with self.lock:
            if options != self.options:
                self.check_output(options, self.device)
                self.unbind()
                self._take_options(options)

    def check_output(self, options: Options, device: torch.device) -> None:
        if options.output_dtype is not torch.uint8:
            return
        subject = f'output_dtype="{STORED}"'
        if self.pooling != "none" or len({table.format for table in self.tables}) > 1:
            raise ValueError(f'{subject} needs pooling="none", and tables of one format')
        if device.type not in ("cpu", "meta"):
            raise NotImplementedError(f"{subject} needs a CPU, got {device}. Use torch.uint8")

    @torch.inference_mode(False)
    def move_starts(self) -> None:
        """A subclass calls this when `device` changes. Otherwise they stay, for a CUDA graph."""
        is_there = hasattr(self, "starts") and self.starts.device == self.device
        if self.options.encodes_output and not is_there:
            widths = self.features.widths[:-1] if self.features.pools else ()
            self.starts = torch.tensor([0, *itertools.accumulate(widths)], device=self.device)

    def _take_options(self, options: Options) -> None:
        """`widths` are those that the lookup writes, and `outputs` has those that a caller gets."""
        self.options, self.widths = options, self.features.widths
        if options.output_dtype is torch.uint8:
            self.widths = tuple(map(self.tables[0].format.row_bytes, self.widths))
        self.outputs = copy.copy(self.features)
        self.outputs.widths = tuple(w + RANGE_BYTES * options.encodes_output for w in self.widths)
        self.move_starts()

    def unbind(self) -> None:
        """The handle changes too, so that the compiler does not replay a CUDA graph of before."""
        self._bound = threading.local()
        self.handle = dynamic_int(int(self.handle) + 1)

    def bind(
        self,
        layout: Layout,
        operands: Sequence[tuple[Tensor, Tensor]],
        remappings: Tensor | None,
        keys: Tensor | None = None,
        has_moved: Callable[[], bool] | None = None,
    ) -> None:
        """Give this thread its kernels. `operands` are each group's weights and segments.

        A binding follows its operands' memory. `has_moved` watches any other that they point to.
        """
        options, kernels = self.options, []
        faults, output = self.faults.record(self.device), DType.parse(options.output_dtype)
        groups = zip(layout.groups, operands, strict=True)
        for group, (weights, segments) in groups if self.device.type != "meta" else ():
            first = self.tables[min(group.places)]
            kernel = bind(
                QuantizedLookup(first.format, output, self.pooling != "none", first.is_keyed),
                self.device,
                weights=weights,
                segments=segments,
                remappings=remappings,
                **{"keys": keys} if first.is_keyed else {},
                fault=faults.tensor,
                call=0,
                widest=group.widest,
                alignment=layout.alignment,
                row_alignment=math.gcd(16, *(table.row_stride for _, table in group.members)),
                mean=self.pooling == "mean",
                count_padding=options.count_padding,
                skip_bad_ids=options.skip_bad_ids,
            )
            kernels.append(kernel)
        faults.begin_call()  # once will do, since nothing asks which call a fault came from
        # The CPU kernel asks for huge pages itself, so the output needs no `allocator`.
        new_output = torch.empty(0, dtype=options.output_dtype, device=self.device).new_empty
        self._bound.parts = layout, faults, new_output, kernels, has_moved

    def _bind_for_thread(self) -> None:
        raise NotImplementedError


def reachable(flat: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """A binding only takes tensors of the device, so host rows are located relative to one."""
    if flat.device == segments.device:
        return flat, segments
    base, shifted = segments.new_empty(1, dtype=torch.uint8), segments.clone()
    shifted[:, SEGMENT.fields.index("first_weight")] += flat.data_ptr() - base.data_ptr()
    return base, shifted


def release(device: torch.device, flats: list[Tensor]) -> None:
    """Host memory is freed at once, since nothing knows that a kernel reads it."""
    if not is_capturing(device):
        synchronize(device)
