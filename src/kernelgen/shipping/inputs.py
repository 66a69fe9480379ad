"""Checks a package's inputs, since its compiled code takes each to be like its example."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

METADATA_KEY = "kernelgen_inputs"


@dataclass(frozen=True)
class Input:
    """Sizes and strides are Python expressions over the program's symbols."""

    name: str
    kind: str  # a tensor's type and device, or else the value that the program has fixed
    sizes: Sequence[str] = ()
    strides: Sequence[str] = ()
    is_written: bool = False


def described_inputs(module: GraphModule) -> str:
    nodes = module.graph.find_nodes(op="placeholder")
    return json.dumps([asdict(_input_of(node)) for node in nodes])


def read_inputs(described: str) -> list[Input]:
    return [Input(**each) for each in json.loads(described)]


def _input_of(node: Node) -> Input:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return Input(node.name, _kind_of(value))
    copies = (each for each in node.users if each.target is torch.ops.aten.copy_.default)
    is_written = any(each.args[0] is node for each in copies)
    sizes, strides = list(map(str, value.shape)), list(map(str, value.stride()))
    return Input(node.name, _kind_of(value), sizes, strides, is_written)


def _kind_of(value: object) -> str:
    return f"{value.dtype} on {value.device.type}" if isinstance(value, Tensor) else repr(value)


def conformed(inputs: Sequence[Input], values: Sequence[object]) -> list[Tensor]:
    """The tensors among `values`. One with other strides is copied."""
    symbols: dict[str, int] = {}
    tensors = []
    for each, value in zip(inputs, values, strict=True):
        if (kind := _kind_of(value)) != each.kind:
            raise TypeError(f"{each.name} must be {each.kind}, as it was exported; got {kind}")
        if isinstance(value, Tensor):
            if value.dim() != len(each.sizes):
                raise ValueError(
                    f"{each.name} must be {len(each.sizes)}-D, got shape {list(value.shape)}"
                )
            symbols = dict(zip(each.sizes, value.shape, strict=True)) | symbols
            tensors.append((each, value))
    return [_laid_out(each, tensor, symbols) for each, tensor in tensors]


def _laid_out(each: Input, tensor: Tensor, symbols: dict[str, int]) -> Tensor:
    shape = _evaluated(each.sizes, tensor.shape, symbols)
    if shape != list(tensor.shape):
        raise ValueError(f"{each.name} must have shape {shape}, got {list(tensor.shape)}")
    strides = _evaluated(each.strides, tensor.stride(), symbols)
    axes = zip(shape, strides, tensor.stride(), strict=True)
    if 0 in shape or all(size == 1 or wanted == found for size, wanted, found in axes):
        return tensor
    if each.is_written:
        raise ValueError(
            f"{each.name} is changed in place, so it must have the strides {strides}; "
            f"got {list(tensor.stride())}"
        )
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _evaluated(texts: Sequence[str], found: Sequence[int], symbols: dict[str, Any]) -> list[int]:
    """What depends on a symbol that no size has defined is taken as it first appears."""
    numbers = []
    for text, own in zip(texts, found, strict=True):
        try:
            numbers.append(eval(_compiled(text), _FUNCTIONS, symbols))
        except NameError:
            numbers.append(symbols.get(text, own))
    return numbers


_FUNCTIONS = {"__builtins__": {}, "Max": max, "Min": min}


@cache
def _compiled(text: str) -> CodeType:
    return compile(text, "a size", "eval")
