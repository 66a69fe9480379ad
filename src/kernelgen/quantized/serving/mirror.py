"""An accelerator's copy of an image."""

import weakref

import torch
from torch import Tensor

from kernelgen.genscript.operators.quantized import SPARE_BYTES
from kernelgen.quantized.lookups import release
from kernelgen.quantized.serving.image import Image, aligned
from kernelgen.runtime.memory import pin, zeros_in_own_pages


class Mirror:
    """`data` has the image from byte `first` on. `host` has any host tables, which come before."""

    def __init__(self, image: Image, device: torch.device) -> None:
        """No link may change meanwhile, here or in `catch_up`."""
        on_host = [each for each in image.sections if each.on_host]
        ends = (each.first_byte + each.rows * each.padded_bytes for each in on_host)
        self.first = first = aligned(max(ends, default=0))
        self.host = zeros_in_own_pages((first + SPARE_BYTES,), torch.uint8)
        if on_host:
            if device.type not in ("cpu", "cuda"):
                raise NotImplementedError(f"a {device.type} cannot read a HostTable")
            self.host[:first] = image.data[:first]
            pin(self.host, device)
            weakref.finalize(self, release, device, [self.host]).atexit = False
        self.data = torch.empty(image.header.size - first, dtype=torch.uint8, device=device)
        self._copy(image, first, image.header.reach)
        self._image = image

    def can_follow(self, image: Image) -> bool:
        return image.data is self._image.data and image.header.end >= self._image.header.end

    def catch_up(self, image: Image) -> None:
        """Copies the new records, and then the links to them, as lookups go on."""
        reached, positions = self._image.header, []
        at, state = image.header.state, image.state
        while at > reached.state:
            positions.append(image.numbers(state.links[0], state.links[1]))
            at, state = state.previous[0], image.state_at(*state.previous)
        if positions:
            self._copy(image, reached.end, image.header.reach)
            words: Tensor = torch.cat(positions)
            links = image.data.view(torch.int32)[words].to(self.data.device)
            self.data.view(torch.int32)[(words - self.first // 4).to(self.data.device)] = links
        self._image = image

    def _copy(self, image: Image, start: int, stop: int) -> None:
        self.data[start - self.first : stop - self.first].copy_(image.data[start:stop])
