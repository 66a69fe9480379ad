"""What a fused optimizer keeps for one dense parameter."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.dense import MAX_WIDTH, DenseUpdate
from kernelgen.genscript.rules.model import Optimizer, State
from kernelgen.optim import checkpoint, shards
from kernelgen.runtime.checks import float_type
from kernelgen.runtime.loader import torch_dtype
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_names, wrong_shapes


class DenseState:
    """Its tensors are made when first needed, and then follow the parameter where it moves."""

    def __init__(self, parameter: Tensor, label: str, seed: int) -> None:
        self.parameter, self.label, self._first_seed = parameter, label, seed
        self.restart()

    def restart(self) -> None:
        """The tensors that it had keep their values, for whoever still holds them."""
        self.tensors: dict[str, Tensor] = {}
        self.is_started = False
        with torch.inference_mode(False):  # a bucket replaces these by views of its own
            self.step, self.seed = torch.tensor([0, self._first_seed], device="cpu")

    @property
    def width(self) -> int:
        """The elements of a row: all those that share the first index."""
        return math.prod(self.parameter.shape[1:])

    def variant(self, rule: Optimizer) -> DenseUpdate:
        """Raises if the rule cannot train this parameter."""
        parameter = self.parameter
        if not parameter.is_leaf and not parameter.retains_grad:
            raise ValueError(f"{self.label} is not a leaf tensor, so it gets no gradient")
        if parameter.layout is not torch.strided:
            raise TypeError(f"{self.label} must be strided, got {parameter.layout}")
        if parameter.grad is not None and parameter.grad.device != parameter.device:
            raise ValueError(
                f"{self.label} is on {parameter.device}, and its gradient on "
                f"{parameter.grad.device}"
            )
        weights = float_type(f"the type of {self.label}", parameter.dtype)
        gradient = weights if parameter.grad is None else parameter.grad.dtype
        variant = _variant(rule, weights, float_type(f"the gradient of {self.label}", gradient))
        if variant.has_rows and any(shards.split_axes(parameter).values()):
            raise ValueError(
                f"{rule.name} works on whole rows, so {self.label} can be sharded only along its "
                "first axis"
            )
        if variant.has_rows and self.width > MAX_WIDTH:
            raise ValueError(f"a row of {self.label} has more than {MAX_WIDTH:,} elements")
        return variant

    def arranged(self, rule: Optimizer) -> Tensor:
        """An empty tensor with the shape of this rank's part, and the strides that kernels use."""
        keeps_order = (
            torch.contiguous_format if self.variant(rule).has_rows else torch.preserve_format
        )
        part = shards.local(self.parameter)
        return torch.empty_like(part, device="meta", memory_format=keeps_order, requires_grad=False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow(self, rule: Optimizer) -> None:
        """Have every state beside the parameter, and laid out like it."""
        arranged, device = self.arranged(rule), shards.local(self.parameter).device
        for state in rule.states:
            old, shape = self.tensors.get(state.name), self._shape_of(state)
            if old is not None and old.shape != shape:
                raise RuntimeError(
                    f"{self.label} now has the shape {list(self.parameter.shape)}, which its state "
                    f"{state.name!r} of shape {list(old.shape)} does not fit; make a new optimizer"
                )
            model = arranged.new_empty(arranged.shape[:1]) if state.is_per_row else arranged
            if old is not None and old.device == device and lies_like(shards.local(old), model):
                continue
            dtype = torch_dtype(state.dtype(DType.parse(arranged.dtype)))
            new = torch.full_like(model, state.start, dtype=dtype, device=device)
            if old is not None and not old.is_meta:
                new.copy_(shards.local_like(old, self.parameter))
            self.tensors[state.name] = shards.spread_like(new, self.parameter, shape)
        self.is_started = True

    def entries(self) -> dict[str, Tensor]:
        return {**self.tensors, checkpoint.STEP: self.step, checkpoint.SEED: self.seed}

    def saved(self) -> dict[str, Tensor]:
        counts = {checkpoint.STEP: self.step, checkpoint.SEED: self.seed}
        return self.tensors | {name: each.to("cpu", copy=True) for name, each in counts.items()}

    def checked_load(self, rule: Optimizer, saved: Mapping[str, Any] | None) -> Callable[[], None]:
        """With nothing saved, as for a parameter that was frozen then, it starts afresh."""
        if saved is None and not self.is_started:
            return lambda: None
        values: dict[str, Any] = {checkpoint.SEED: torch.tensor(self._first_seed, device="cpu")}
        self.follow(rule)
        if saved is None:
            values |= {checkpoint.STEP: 0} | {state.name: state.start for state in rule.states}
        else:
            values |= saved
            shapes = {name: tuple(each.shape) for name, each in self.entries().items()}
            own, given = (checkpoint.flat({self.label: each}) for each in (shapes, values))
            refuse_checkpoint(wrong_names(own, given) + wrong_shapes(own, given))

        def load() -> None:
            for name, own in self.entries().items():
                shards.assign(own, values[name])

        return load

    def _shape_of(self, state: State) -> torch.Size:
        return self.parameter.shape[:1] if state.is_per_row else self.parameter.shape


def lies_like(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two have their elements in the same order in memory, with the same gaps."""
    axes = zip(tensor.shape, tensor.stride(), other.stride(), strict=False)
    return tensor.shape == other.shape and all(size == 1 or a == b for size, a, b in axes)


@cache
def _variant(rule: Optimizer, weights: torch.dtype, gradient: torch.dtype) -> DenseUpdate:
    return DenseUpdate(rule, DType.parse(weights), DType.parse(gradient))
