"""The submodules that give each key of a checkpoint a buffer, for loaders that assign to it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelgen.tables.storage import Storage
from kernelgen.torch_compat.modules import Loading, StoringModule, buffers_of, watch_buffers
from kernelgen.torch_compat.storage import with_own_storage

_SAVED_WHOLE = ("cpu", "meta")  # the devices that need no `EndMarkers`


class BufferHolder(StoringModule):
    """Its buffers share memory and may have padding. In a checkpoint each stands alone."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        watch_buffers(self, on_change)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The quantized module moves all the buffers together."""

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, buffer in buffers_of(self).items():
            saved[prefix + name] = buffer if keep_vars else with_own_storage(buffer.contiguous())

    def load_tensors(self, loading: Loading) -> None:
        if loading.saved:  # the quantized module takes its keys away, to load them all at once
            loading.load_rest()

    def __setattr__(self, name: str, value: Any) -> None:
        """A table may be called "training", which `train` assigns to."""
        (object if isinstance(value, bool) else StoringModule).__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """`pickle` would write a whole flat tensor for each buffer. The module makes them anew."""
        return BufferHolder, ()


class EndMarkers(BufferHolder):
    """The last byte of each flat tensor that has padded rows on an accelerator. None is saved.

    From such a device, `torch.export.save` copies a storage only up to the end of its last
    contiguous buffer, and the buffer of a padded table is not contiguous.
    """

    def mark(self, storage: Storage, rows: Sequence[Tensor]) -> None:
        buffers_of(self).clear()
        for at, (group, flat) in enumerate(zip(storage.layout.groups, storage.flats, strict=True)):
            if flat.device.type not in _SAVED_WHOLE and not rows[max(group.places)].is_contiguous():
                buffers_of(self)[f"flat{at}"] = flat[-1:]

    def save_tensors(self, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        pass
