"""The working parts of a quantized module: its memory, and the forward pass over it.

Lookups take no lock, so that threads serve side by side. Each thread keeps its kernels in `_bound`,
which every change replaces first. A lookup that finds it replaced has met a change, and runs again.
"""

import itertools
import json
import math
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.embedding import MAX_IDS
from kernelgen.genscript.operators.quantized import SEGMENT, QuantizedLookup
from kernelgen.quantized.holder import BufferHolder, EndMarkers
from kernelgen.quantized.layout import TABLE_ALIGNMENT, QuantizedTable, flat_of, joined
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.interrupts import finishing
from kernelgen.runtime.loader import bind
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.tables.forward import ForwardPass, as_factors
from kernelgen.tables.layout import Layout
from kernelgen.tables.storage import Storage
from kernelgen.tables.table import Table
from kernelgen.torch_compat.modules import buffers_of, submodules_of
from kernelgen.torch_compat.tracing import dynamic_int

CHANGES = 2**32  # a handle is an engine's number times this, plus its count of changes
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Options:
    feature_tables: tuple[int, ...]
    pooling: str
    output_dtype: torch.dtype
    skip_bad_ids: bool
    count_padding: bool


class Engine(ForwardPass):
    """It has no memory until `place` is called."""

    max_bags, max_output = MAX_IDS, sys.maxsize
    by_number: ClassVar["weakref.WeakValueDictionary[int, Engine]"] = weakref.WeakValueDictionary()
    storage: Storage
    memory: tuple[object, ...] = ()  # `memory_of` the buffers when they were placed

    def __init__(self, tables: Sequence[QuantizedTable], options: Options) -> None:
        bad_ids = "skip" if options.skip_bad_ids else "raise"
        super().__init__(cast(Sequence[Table], tables), options.pooling, bad_ids)
        self.tables, self.options = tables, options
        self.lock, self.device = threading.RLock(), torch.device("meta")
        self.widths = tuple(tables[index].dim for index in options.feature_tables)
        # What an exported program cannot read off the buffers.
        described = [vars(table) | {"format": table.format.name} for table in tables]
        self.description = json.dumps([described, vars(options)], default=str)
        Engine.by_number[number := next(_numbers)] = self
        self.handle = dynamic_int(number * CHANGES)

        reference = weakref.ref(self)  # in a cycle, the rows would outlive their last user

        def on_change() -> None:
            if (engine := reference()) is not None:
                engine.unbind()

        self.weight, self.remapping = BufferHolder(), BufferHolder(on_change)
        self.ends = EndMarkers()
        submodules_of(self.weight).update({each.name: BufferHolder(on_change) for each in tables})

    def past_limit(self, ids: int, bags: int, outputs: int) -> ValueError:
        limit = f"a call takes at most {MAX_IDS:,} ids, and as many bags"
        return ValueError(f"{limit}; got {ids:,} and {bags:,}")

    def look_up(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        bound = self._bound
        if (parts := getattr(bound, "parts", None)) is None:
            with self.lock:
                self._bind_for_thread()
                return self.look_up(indices, offsets, sample_weights)
        layout, faults, new_output, kernels = parts
        id_count, bags, features = indices.numel(), offsets.numel() - 1, len(self.widths)
        if bags % features or not 0 < bags <= MAX_IDS or id_count > MAX_IDS:
            self.plan(layout, id_count, offsets, None)  # refuses all but a valid empty batch
        indices, offsets = indices.contiguous(), offsets.contiguous()
        if sample_weights is not None:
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
            return self.look_up(indices, offsets, sample_weights)
        faults.poll()
        return output

    def buffers(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Each table's rows, and the remappings by index. A user may have replaced any."""
        holders, remappings = submodules_of(self.weight), buffers_of(self.remapping)
        rows = [buffers_of(holders[table.name])[table.format.name] for table in self.tables]
        names = enumerate(table.name for table in self.tables)
        return rows, {index: remappings[name] for index, name in names if name in remappings}

    def unbind(self) -> None:
        """The handle changes too, so that the compiler does not replay a CUDA graph of before."""
        self._bound = threading.local()
        self.handle, self.may_have_changed = dynamic_int(int(self.handle) + 1), True

    def refresh(self) -> None:
        """Take in any buffer that the user or a library has replaced, and follow its device."""
        with self.lock:
            if self.may_have_changed and memory_of(*self.buffers()) != self.memory:
                self.adopt(*self.buffers())
            self.may_have_changed = False

    def adopt(
        self,
        rows: Sequence[Tensor],
        remappings: Mapping[int, Tensor],
        device: torch.device | None = None,
    ) -> None:
        """`place` these tensors, by default on the device that they call for."""
        for table, each in zip(self.tables, rows, strict=True):
            table.check_rows(each)
        pairs = zip(self.tables, rows, strict=True)
        real = [(table.on_host, each.device) for table, each in pairs if not each.is_meta]
        devices = [device for on_host, device in real if not on_host and device != self.device]
        if real and self.device.type == "meta":
            devices.append(real[0][1])
        self.place(rows, remappings, device or [*devices, self.device][0], shares_remappings=True)

    def load(self, rows: dict[int, Tensor], remappings: dict[int, Tensor], assigns: bool) -> None:
        """Check the tensors, then copy them in place, so that views and CUDA graphs go on."""
        for index, each in rows.items():
            self.tables[index].check_rows(each)
        for index, each in remappings.items():
            self.tables[index].check_remapping(each)
        has_meta = any(each.is_meta for each in (*rows.values(), *remappings.values()))
        if has_meta and self.device.type != "meta":
            refuse_checkpoint(["it has tensors on the meta device"], RuntimeError)

        def change() -> None:
            own, remapped = self.buffers()
            if assigns and self.device.type == "meta":
                own = [rows.get(index, each) for index, each in enumerate(own)]
                return self.adopt(own, remapped | remappings)
            if any(len(new) != len(remapped.get(at, ())) for at, new in remappings.items()):
                self.place(own, remapped | remappings, self.device)
                own, remapped = self.buffers()
            self._bound = threading.local()
            synchronize(self.device)  # a kernel on any stream may be reading the rows
            with torch.inference_mode():  # a buffer that was assigned may be of that mode
                for index, new in rows.items():
                    own[index].copy_(new)
                for index, new in remappings.items():
                    remapped[index].copy_(new)
            synchronize(self.device)

        with self.lock:
            finishing(change)

    @torch.inference_mode(False)
    def place(
        self,
        rows: Sequence[Tensor],
        remappings: Mapping[int, Tensor],
        device: torch.device,
        shares_remappings: bool = False,
    ) -> None:
        """Make the buffers views of flat tensors on `device`, without writing to those given."""
        tables, remappings, first = list(self.tables), dict(sorted(remappings.items())), 0
        for index, each in remappings.items():
            tables[index].check_remapping(each)
            tables[index] = replace(tables[index], remapped_ids=len(each), first_remapping=first)
            first += len(each)
        layout = Layout(tables, self.options.feature_tables, device, TABLE_ALIGNMENT)
        flats = [flat_of(g, rows, device, tables[min(g.places)].on_host) for g in layout.groups]
        storage = Storage(layout, flats)
        flat_remappings = joined(remappings, device, shares_remappings) if remappings else None
        operands = list(map(_reachable, storage.flats, layout.segments))
        if any(flat.device != device for flat in flats):
            weakref.finalize(storage, _release, device, flats).atexit = False
        self.faults.reserve(device)

        def switch() -> None:
            self.unbind()
            for each in {self.device, device}:
                synchronize(each)  # other streams may read the old memory, and will read the new
            self.storage, self.device = storage, device
            self._operands, self._flat_remappings = operands, flat_remappings
            buffers_of(self.remapping).clear()
            for index, table in enumerate(tables):
                unpadded = storage.table(index)[:, : table.format.row_bytes(table.dim)]
                buffers_of(submodules_of(self.weight)[table.name])[table.format.name] = unpadded
                self.details[index]["rows"] = table.fields["rows"]
                if flat_remappings is not None and table.remapped_ids:
                    view = flat_remappings.narrow(0, table.first_remapping, table.remapped_ids)
                    buffers_of(self.remapping)[table.name] = view
            self.ends.mark(storage, self.buffers()[0])
            self.memory, self.may_have_changed = memory_of(*self.buffers()), False

        with self.lock:
            finishing(switch)

    def _bind_for_thread(self) -> None:
        self.refresh()
        layout, options = self.storage.layout, self.options
        faults, output = self.faults.record(self.device), DType.parse(options.output_dtype)
        is_pooled = self.pooling != "none"
        kernels = [
            bind(
                QuantizedLookup(self.tables[min(group.places)].format, output, is_pooled),
                self.device,
                weights=weights,
                segments=segments,
                remappings=self._flat_remappings,
                fault=faults.tensor,
                call=0,
                widest=group.widest,
                alignment=layout.alignment,
                row_alignment=math.gcd(16, *(table.row_stride for _, table in group.members)),
                mean=self.pooling == "mean",
                count_padding=options.count_padding,
                skip_bad_ids=options.skip_bad_ids,
            )
            for group, (weights, segments) in zip(layout.groups, self._operands, strict=True)
            if self.device.type != "meta"
        ]
        faults.begin_call()  # once will do, since nothing asks which call a fault came from
        # The CPU kernel asks for huge pages itself, so the output needs no `allocator`.
        new_output = torch.empty(0, dtype=options.output_dtype, device=self.device).new_empty
        self._bound.parts = layout, faults, new_output, kernels


def memory_of(rows: Sequence[Tensor], remappings: Mapping[int, Tensor]) -> tuple[object, ...]:
    """It is equal for tensors that view the same bytes in the same way."""
    tensors = (*rows, *remappings.values())
    return *remappings, *((each.data_ptr(), each.shape, each.stride()) for each in tensors)


def _reachable(flat: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """A binding only takes tensors of the device, so host rows are located relative to one."""
    if flat.device == segments.device:
        return flat, segments
    base, shifted = segments.new_empty(1, dtype=torch.uint8), segments.clone()
    shifted[:, SEGMENT.fields.index("first_weight")] += flat.data_ptr() - base.data_ptr()
    return base, shifted


def _release(device: torch.device, flats: list[Tensor]) -> None:
    """Host memory is freed at once, since nothing knows that a kernel reads it."""
    if not is_capturing(device):
        synchronize(device)
