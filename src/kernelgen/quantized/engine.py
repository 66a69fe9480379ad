"""The working parts of a quantized module: its memory, and the buffers that view it."""

import json
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.quantized.holder import BufferHolder, EndMarkers
from kernelgen.quantized.layout import TABLE_ALIGNMENT, QuantizedTable, flat_of, joined
from kernelgen.quantized.lookups import Lookups, Options, reachable, release
from kernelgen.quantized.scattered import Scattered, can_stay
from kernelgen.runtime.devices import synchronize
from kernelgen.runtime.interrupts import finishing
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.tables.layout import Layout
from kernelgen.tables.storage import Storage
from kernelgen.torch_compat.modules import buffers_of, submodules_of


class Engine(Lookups):
    """It has no memory until `place` is called."""

    storage: Storage
    memory: tuple[object, ...] = ()  # `memory_of` the buffers when they were placed
    scattered: Scattered | None = None  # if the tables are tensors that were given

    def __init__(
        self, tables: Sequence[QuantizedTable], options: Options, keeps_padding: bool = False
    ) -> None:
        """Without `keeps_padding`, a CPU drops it to use rows where they are."""
        super().__init__(tables, options)
        self._needs_padding = keeps_padding and any(
            table.padded_bytes > table.format.row_bytes(table.dim) for table in tables
        )

        reference = weakref.ref(self)  # in a cycle, the rows would outlive their last user

        def on_change() -> None:
            if (engine := reference()) is not None:
                engine.unbind()

        self.weight, self.remapping = BufferHolder(), BufferHolder(on_change)
        self.ends, self.pooled_by = EndMarkers(), BufferHolder()
        submodules_of(self.weight).update({each.name: BufferHolder(on_change) for each in tables})

    def buffers(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Each table's rows, and the remappings by index. A user may have replaced any."""
        holders, remappings = submodules_of(self.weight), buffers_of(self.remapping)
        rows = [buffers_of(holders[table.name])[table.format.name] for table in self.tables]
        names = enumerate(table.name for table in self.tables)
        return rows, {index: remappings[name] for index, name in names if name in remappings}

    def unbind(self) -> None:
        super().unbind()
        self.may_have_changed = True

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
        self.place(rows, remappings, device or [*devices, self.device][0], shares=True)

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
            is_mappable = self.device.type == "cpu" and can_stay([*rows.values()], remappings)
            if assigns and (self.device.type == "meta" or is_mappable):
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
        shares: bool = False,
    ) -> None:
        """Make the buffers views of flat tensors on `device`, without writing to those given.

        With `shares`, the tensors themselves are used wherever the kernels can read them.
        """
        self.check_output(self.options, device)
        tables, remappings, first = list(self.tables), dict(sorted(remappings.items())), 0
        for index, each in remappings.items():
            tables[index].check_remapping(each)
            tables[index] = replace(tables[index], remapped_ids=len(each), first_remapping=first)
            first += len(each)
        layout = Layout(tables, self.options.feature_tables, device, TABLE_ALIGNMENT)
        if scattered := self._scatter(layout, rows, remappings, shares):
            storage, layout, operands = scattered.storage, scattered.layout, scattered.operands
            flat_remappings, remappings = scattered.first_remapping, scattered.remappings
        else:
            flats = [flat_of(g, rows, device, tables[min(g.places)].on_host) for g in layout.groups]
            storage, flat_remappings = Storage(layout, flats), None
            operands = list(map(reachable, storage.flats, layout.segments))
            if any(flat.device != device for flat in flats):
                weakref.finalize(storage, release, device, flats).atexit = False
            if remappings:
                flat_remappings = joined(remappings, device, shares)
                parts = flat_remappings.split_with_sizes(list(map(len, remappings.values())))
                remappings = {at: x.detach() for at, x in zip(remappings, parts, strict=True)}
        marker = torch.ones(1, dtype=torch.uint8, device=device)
        self.faults.reserve(device)

        def switch() -> None:
            self.unbind()
            for each in {self.device, device}:
                synchronize(each)  # other streams may read the old memory, and will read the new
            self.storage, self.device, self.scattered = storage, device, scattered
            self._to_bind = layout, operands, flat_remappings
            self.move_starts()
            if self.pooling != "sum":
                buffers_of(self.pooled_by)[self.pooling] = marker
            buffers_of(self.remapping).clear()
            for index, table in enumerate(tables):
                unpadded = storage.table(index)[:, : table.format.row_bytes(table.dim)]
                buffers_of(submodules_of(self.weight)[table.name])[table.format.name] = unpadded
                self.details[index]["rows"] = table.fields["rows"]
                if index in remappings:
                    buffers_of(self.remapping)[table.name] = remappings[index]
            self.ends.mark(storage, self.buffers()[0])
            self.memory, self.may_have_changed = memory_of(*self.buffers()), False

        with self.lock:
            finishing(switch)

    def _scatter(
        self, layout: Layout, rows: Sequence[Tensor], remappings: dict[int, Tensor], shares: bool
    ) -> Scattered | None:
        """Tables that are read where a loader left them stay there under new remappings."""
        if layout.device.type != "cpu" or self._needs_padding or not (shares or self.scattered):
            return None
        if not shares:
            remappings = {at: x.to("cpu", torch.int32, copy=True) for at, x in remappings.items()}
        are_flat = all(group.flat_behind(rows) is not None for group in layout.groups)
        if are_flat or not can_stay(rows, remappings):
            return None
        return Scattered(self.tables, self.options.feature_tables, rows, remappings)

    def _take_options(self, options: Options) -> None:
        """`description` is what an exported program cannot read off the buffers."""
        super()._take_options(options)
        described = [table.described() for table in self.tables]
        self.description = json.dumps([described, options.described()], default=str)

    def _bind_for_thread(self) -> None:
        self.refresh()
        self.bind(*self._to_bind, has_moved=self.scattered.has_moved if self.scattered else None)


def memory_of(rows: Sequence[Tensor], remappings: Mapping[int, Tensor]) -> tuple[object, ...]:
    """It is equal for tensors that view the same bytes in the same way."""
    tensors = (*rows, *remappings.values())
    return *remappings, *((each.data_ptr(), each.shape, each.stride()) for each in tensors)
