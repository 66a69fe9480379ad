"""Looks rows up in one image, and moves on to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import KEYS, SEGMENT
from kernelgen.quantized.lookups import Lookups, reachable
from kernelgen.quantized.serving.image import Image
from kernelgen.quantized.serving.mirror import Mirror
from kernelgen.runtime.devices import is_capturing, synchronize
from kernelgen.runtime.interrupts import finishing
from kernelgen.tables.layout import Layout

_POSITIONS = [KEYS.fields.index(name) for name in ("first_pilot", "first_record", "first_log")]


class View(NamedTuple):
    """What the kernels are given of an image."""

    layout: Layout
    operands: list[tuple[Tensor, Tensor]]
    remappings: Tensor | None
    keys: Tensor
    mirror: Mirror | None


class ServingEngine(Lookups):
    changes_in_place = False
    view: View | None = None
    image: Image

    def __init__(self, image: Image, device: torch.device) -> None:
        super().__init__(image.sections, image.options)
        self.captured: dict[int, View | None] = {}  # CUDA graphs hold their addresses
        self.serve(image, device)

    def look_up_eagerly(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None
    ) -> Tensor:
        if indices.is_cuda and is_capturing(self.device):
            self.captured[id(self.view)] = self.view
        return self.look_up(indices, offsets, sample_weights)

    @torch.inference_mode(False)
    def serve(self, image: Image, device: torch.device) -> None:
        """No link may change meanwhile."""
        if self.view is not None and (image, device) == (self.image, self.device):
            return
        view = _view_of(image, device, self._mirror_of(image, device))
        self.faults.reserve(device)

        def switch() -> None:
            self.unbind()
            for each in {self.device, device}:
                synchronize(each)  # other streams may read the old memory, and will read the new
            self.image, self.view, self.device, self.tables = image, view, device, image.sections
            self.move_starts()
            for details, section in zip(self.details, image.sections, strict=True):
                details["rows"] = section.fields["rows"]

        with self.lock:
            finishing(switch)

    def _mirror_of(self, image: Image, device: torch.device) -> Mirror | None:
        if not needs_mirror(device):
            return None
        mirror = self.view.mirror if self.view and device == self.device else None
        if mirror is None or not mirror.can_follow(image):
            return Mirror(image, device)
        mirror.catch_up(image)
        return mirror

    def _bind_for_thread(self) -> None:
        view = self.view
        assert view is not None
        self.bind(view.layout, view.operands, view.remappings, view.keys)


def needs_mirror(device: torch.device) -> bool:
    return device.type != "cpu"


def _view_of(image: Image, device: torch.device, mirror: Mirror | None) -> View:
    sections = image.sections
    data, host, first = image.data, image.data, 0
    if mirror is not None:
        data, host, first = mirror.data, mirror.host, mirror.first
    layout, operands = Layout(sections, image.options.feature_tables, device), []
    table, first_weight = map(SEGMENT.fields.index, ("table", "first_weight"))
    for group in layout.groups:
        rows, on_host = layout.segment_rows(group), sections[min(group.places)].on_host
        for row in rows:
            row[first_weight] = sections[row[table]].first_row_byte - (0 if on_host else first)
        operands.append(reachable(host if on_host else data, torch.tensor(rows, device=device)))
    keys = torch.cat([image.keys(index) for index in range(len(sections))])
    keys[:, _POSITIONS] -= first
    remappings = data.narrow(0, image.first_remapping - first, 4 * image.remapping_count)
    remapped = remappings.view(torch.int32) if image.remapping_count else None
    return View(layout, operands, remapped, keys.to(device), mirror)
