"""Decoding repeats one call for every layer and token, and its kernel takes 4 µs. So a call that is
laid out like an earlier one skips the checks that it would pass, and reuses that call's struct.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from kernelgen.delta_rule.kernels import Kernel
from kernelgen.genscript.arguments import Entry
from kernelgen.runtime.loader import torch_dtype

Result = tuple[Tensor, Tensor | None]


class Shortcut:
    """Repeats a launch of a compiled kernel, with other tensors and fresh results."""

    def __init__(self, kernel: Kernel, names: Sequence[str], arguments: dict[str, Any]) -> None:
        """`arguments` are those of a launch that succeeded, and `names` the ones that vary."""
        entry = kernel.variant.entries[0]
        slots = {name: offset // 8 for name, offset in entry.offsets.items()}
        self.kernel = kernel
        self.launch = kernel.binding.library.launchers[entry.name][kernel.device]
        self.words = array("Q", _pack(entry, arguments))
        self.inputs = [(i, slots[x]) for i, x in enumerate(names) if arguments[x] is not None]
        self.output_slot, self.state_slot = slots["output"], slots["final_state"]
        self.new_output = _allocator(arguments["output"])
        state = arguments["final_state"]
        self.new_state = None if state is None else _allocator(state)

    def run(self, tensors: Sequence[Any]) -> Result:
        words, state = self.words[:], None
        self.kernel.raise_pending()
        for position, slot in self.inputs:
            words[slot] = tensors[position].data_ptr()
        output = self.new_output()
        words[self.output_slot] = output.data_ptr()
        if self.new_state:
            state = self.new_state()
            words[self.state_slot] = state.data_ptr()
        self.launch(words.tobytes())
        self.kernel.raise_pending()
        return output, state


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    """`empty_strided` is torch's quickest way to a new tensor."""
    layout = (tuple(like.shape), like.stride())
    return partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def _pack(entry: Entry, arguments: dict[str, Any]) -> bytes:
    """The struct that the binding packs, from the same expressions of the spec."""
    known = dict(arguments)
    for name, (tensor, axis) in entry.sizes.items():
        known[name] = 0 if known[tensor.name] is None else known[tensor.name].shape[axis]
    for tensor in entry.inputs:
        types = list(map(torch_dtype, tensor.dtypes))
        given = known[tensor.name]
        known[f"{tensor.name}_type"] = 0 if given is None else types.index(given.dtype)
    return struct.pack(entry.format, *(eval(field.value, known) for field in entry.fields))


@dataclass(slots=True)
class Memo:
    shortcut: Shortcut | None = None


@lru_cache(maxsize=1024)
def _memo(*key: object) -> Memo:
    return Memo()


def memo_for(options: object, keep_state: bool, tensors: Sequence[Any]) -> Memo:
    """The same for calls that differ only in the addresses and contents of their tensors."""
    try:
        layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        return _memo(options, keep_state, *layouts)
    except AttributeError:  # not a tensor, which the checks will explain
        return Memo()
