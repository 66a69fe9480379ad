"""Takes an image from one commit to the next: through its log, or else by writing a new one."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import UNIT_BYTES
from kernelgen.quantized.serving import image as images
from kernelgen.quantized.serving.building import Part, build, parts_of
from kernelgen.quantized.serving.changes import Delta
from kernelgen.quantized.serving.homes import Memory
from kernelgen.quantized.serving.image import (
    ALIGNMENT,
    Image,
    State,
    aligned,
    checksum,
    checksum_change,
    wrapped,
)
from kernelgen.quantized.serving.sections import LINK_WORD
from kernelgen.stores.tensors import distinct, host_ids


class _Effect:
    """What a delta does to its table."""

    def __init__(self, image: Image, index: int, delta: Delta) -> None:
        self.index, self.delta = index, delta
        records, had_row, links = image.find(index, delta.ids)
        self.matters = had_row | delta.has_row
        self.links = links[self.matters]
        # The record of the log that each new one replaces, or 0.
        self.replaced = (records[self.matters] - image.header.first_log).clamp(min=0) // UNIT_BYTES
        self.rows = image.state.rows[index] + int(delta.has_row.sum()) - int(had_row.sum())
        self.chained = image.state.chained[index] + int((self.replaced == 0).sum())
        self.stride = UNIT_BYTES + delta.section.padded_bytes
        self.bytes = len(self.links) * self.stride

    def write(self, data: Tensor, start: int) -> Tensor:
        """Returns where the records are."""
        entries, done = data[start : start + self.bytes].view(-1, self.stride), 0
        entries[:, :UNIT_BYTES] = 0
        entries.view(torch.int32)[:, LINK_WORD] = self.replaced
        for records in self.delta.chunks(self.matters):
            entries[done : done + len(records), UNIT_BYTES:] = records
            done += len(records)
        return torch.arange(done, device="cpu") * self.stride + start + UNIT_BYTES


def replace_rows(
    home: Memory, image: Image, deltas: Mapping[int, Delta], until: str | None
) -> None:
    parts = parts_of(image)
    for index, delta in deltas.items():
        parts[index] = Part(delta.section, int(delta.has_row.sum()), delta.over(()))
    build(home, image.options, parts, until)


def change_rows(home: Memory, image: Image, deltas: Mapping[int, Delta], until: str | None) -> None:
    effects = [_Effect(image, index, delta) for index, delta in deltas.items()]
    if not _append(home, image, effects, until):
        parts = parts_of(image)
        for each in effects:
            chunks = each.delta.over(parts[each.index].chunks)
            parts[each.index] = Part(each.delta.section, each.rows, chunks)
        build(home, image.options, parts, until)


def _append(home: Memory, image: Image, effects: list[_Effect], until: str | None) -> bool:
    """Does nothing, and says so, if the log has no room or the chains would grow long.

    Nor is a log used again once a change was cut short, since readers may be among its records.
    """
    header, rows, chained = image.header, list(image.state.rows), list(image.state.chained)
    for each in effects:
        rows[each.index], chained[each.index] = each.rows, each.chained
    links = distinct(torch.cat([host_ids([]), *(each.links for each in effects)]))
    undo = aligned(header.end + sum(each.bytes for each in effects))
    first_state = aligned(undo + 12 * len(links))
    state = State(until, rows, chained, [undo, len(links)], [header.state, header.end]).packed()
    end = first_state + len(state)
    is_crowded = any(each.chained > each.delta.section.rows for each in effects)
    if header.is_unfinished or is_crowded or end + ALIGNMENT > header.size:
        return False

    with home.changing() as draft:
        data, start, positions = draft.data, header.end, []
        for each in effects:
            positions.append(each.write(data, start))
            start += each.bytes
        before = data.view(torch.int32)[links]
        undoing = torch.cat([links.view(torch.uint8), before.view(torch.uint8)])
        data[undo : undo + len(undoing)] = undoing
        data[first_state:end] = state
        with draft.excluding_readers():
            draft.set_header(replace(header, reach=end, undo=undo, undo_count=len(links)))
            units = (end - header.first_log) // UNIT_BYTES
            for each, records in zip(effects, positions, strict=True):
                keys = image.keys(each.index, is_changed=True, log_units=units)
                images.kernels().chain(data, keys, records)
            added = checksum(data, header.end, end)
            added += checksum_change(links, before, data.view(torch.int32)[links])
            total = wrapped(header.checksum + added)
            draft.set_header(replace(header, state=first_state, end=end, reach=end, checksum=total))
    return True
