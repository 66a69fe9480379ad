"""The dense parameters that one launch updates: those of one device and type."""

from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.operators.dense import NO_GRADIENT, DenseUpdate
from kernelgen.optim import shards
from kernelgen.optim.dense_state import DenseState, lies_like
from kernelgen.runtime.loader import bind, torch_dtype
from kernelgen.torch_compat.autograd import mark_written

# The work of one wave or thread at a time. It decides the order of a sum over a whole tensor.
TASK_ELEMENTS = 2048
_MOST_TASK_ROWS = 128

_gradient_of, _dtype_of, _bytes_of = attrgetter("grad"), attrgetter("dtype"), attrgetter("nbytes")


class Bucket:
    """A graph that has captured a step reads its tensors, so they only change in place."""

    @torch.inference_mode(False)
    def __init__(self, variant: DenseUpdate, members: Sequence[DenseState]) -> None:
        self.variant, self.members = variant, members
        self.parameters = [each.parameter for each in members]
        parts, rule = list(map(shards.local, self.parameters)), variant.optimizer
        self.device = device = parts[0].device
        self._is_distributed = shards.is_distributed(self.parameters[0])
        self._sharers = shards.sharers(self.parameters[0])
        self._arranged = [each.arranged(rule) for each in members]
        self._places = [_address(each, part) for each, part in zip(members, parts, strict=True)]
        self._forms = list(map(_form, parts))
        # A parameter with gaps, or with its rows apart, is updated in a copy.
        self._copies = {
            at: torch.empty_like(arranged, device=device)
            for at, arranged in enumerate(self._arranged)
            if not lies_like(parts[at], arranged)
        }
        self._expect_gradients()
        self.settings = torch.zeros(
            len(parts), len(rule.settings), dtype=torch.float64, device=device
        )
        self._receipt = torch.zeros(1, dtype=torch.int64, device=device)
        self._totals = torch.zeros(
            len(variant.totals), len(parts), dtype=torch.float32, device=device
        )
        counts = [[int(each.step) for each in members], [int(each.seed) for each in members]]
        steps, seeds = torch.tensor(counts, device=device)
        records, owners = self._divide_into_tasks()
        self._kernel = bind(
            variant,
            device,
            parameters=records.to(device),
            owners=owners.to(device),
            settings=self.settings,
            steps=steps,
            seeds=seeds,
            totals=self._totals,
            receipt=self._receipt,
        )
        self._states = [dict(each.tensors) for each in members]  # a graph may outlive their use
        for member, step, seed in zip(members, steps, seeds, strict=True):
            member.step, member.seed = step, seed
        self._gradients: list[Tensor | None] = []  # so that they live until the launch
        self._addresses = array("q")
        self.updated: list[Tensor] = []

    def _expect_gradients(self) -> None:
        """What tells, in a few quick passes, that the kernel can read them as they are."""
        self._dtype = torch_dtype(self.variant.gradient)
        self._dtypes = [self._dtype] * len(self._arranged)
        self._bytes = [each.numel() * self._dtype.itemsize for each in self._arranged]
        self._empty_count = self._bytes.count(0)
        are_contiguous = all(each.is_contiguous() for each in self._arranged)
        self._layout_of: Callable[..., Any] = (
            Tensor.is_contiguous if are_contiguous else Tensor.stride
        )
        self._layouts = list(map(self._layout_of, self._arranged))

    def _divide_into_tasks(self) -> tuple[Tensor, Tensor]:
        variant, records, counts, first_task = self.variant, [], [], 0
        for at, member in enumerate(self.members):
            count = self._arranged[at].numel()
            width = max(member.width, 1) if variant.has_rows else TASK_ELEMENTS
            task_rows = min(max(TASK_ELEMENTS // width, 1), _MOST_TASK_ROWS)
            counts.append(-(-count // (width * task_rows)))
            states = {
                variant.argument_for(state): shards.local(member.tensors[state.name]).data_ptr()
                for state in variant.optimizer.states
            }
            weights = self._copies[at].data_ptr() if at in self._copies else self._places[at]
            sizes = {"count": count, "width": width, "task_rows": task_rows, "tasks": counts[-1]}
            records.append(
                variant.parameter.row(weights=weights, first_task=first_task, **states, **sizes)
            )
            first_task += counts[-1]
        owners = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int32, device="cpu"))
        return torch.tensor(records, device="cpu"), owners

    def has_current_states(self) -> bool:
        pairs = zip(self.members, self._states, strict=True)
        return all(each.tensors[name] is own[name] for each, own in pairs for name in own)

    def gather_gradients(self) -> bool:
        """Get ready for `update`. False if some parameter no longer is as this bucket knows it."""
        parts = (
            list(map(shards.local, self.parameters)) if self._is_distributed else self.parameters
        )
        if list(map(Tensor.data_ptr, parts)) != self._places:
            return False
        gradients = list(map(_gradient_of, self.parameters))
        if self._is_distributed:
            pairs = zip(gradients, self.parameters, strict=True)
            gradients = [
                None if each is None else shards.local_like(each, own) for each, own in pairs
            ]
        self.updated = self.parameters
        if (addresses := self._addresses_if_usual(gradients)) is None:
            if list(map(_form, parts)) != self._forms:
                return False
            if any(each is not None and each.dtype != self._dtype for each in gradients):
                return False
            gradients = list(map(_readable, gradients, self._arranged))
            self.updated = [
                p for p, g in zip(self.parameters, gradients, strict=True) if g is not None
            ]
            addresses = list(map(_address, self.members, gradients))
        self._gradients, self._addresses = gradients, array("q", addresses)
        for at, copy in self._copies.items():
            copy.copy_(parts[at].detach())
        return True

    def _addresses_if_usual(self, gradients: list[Any]) -> list[int] | None:
        try:
            is_usual = (
                list(map(_dtype_of, gradients)) == self._dtypes
                and list(map(_bytes_of, gradients)) == self._bytes
                and list(map(self._layout_of, gradients)) == self._layouts
            )
            addresses = list(map(Tensor.data_ptr, gradients))
        except (AttributeError, RuntimeError, TypeError):  # one is None, or sparse
            return None
        return addresses if is_usual and addresses.count(0) == self._empty_count else None

    def forget_gradients(self) -> None:
        self._gradients, self._addresses, self.updated = [], array("q"), []

    def update(
        self,
        ticket: int,
        stochastic: bool,
        loss_scale: Tensor | None,
        overflow: Tensor | None,
        blocked: Tensor | None,
    ) -> None:
        """The device skips the step unless `overflow` and `blocked` are zero."""
        if not self.updated:
            return
        variant, address = self.variant, self._addresses.buffer_info()[0]
        flags = [
            each if each is None else each.to(self.device)
            for each in (loss_scale, overflow, blocked)
        ]
        mark_written(tuple(self.updated))
        for index, current in enumerate(variant.rounds):
            self._kernel(*flags, address, index, stochastic, ticket)
            for place in map(variant.totals.__getitem__, current.finds) if self._sharers else ():
                shards.join_totals(self._totals[place], variant.adds[place], self._sharers)
        self.write_back()

    def write_back(self) -> None:
        for at, copy in self._copies.items() if self.updated else ():
            shards.local(self.parameters[at]).detach().copy_(copy)

    def has_made(self, ticket: int) -> bool:
        """It waits for the device."""
        return int(self._receipt) == ticket


def _form(part: Tensor) -> tuple[object, ...]:
    return part.dtype, part.shape, part.stride()


def _readable(gradient: Tensor | None, arranged: Tensor) -> Tensor | None:
    if gradient is None or (gradient.layout is torch.strided and lies_like(gradient, arranged)):
        return gradient
    copy = torch.empty_like(arranged, dtype=gradient.dtype, device=gradient.device)
    return copy.copy_(gradient.detach().to_dense())


def _address(member: DenseState, tensor: Tensor | None) -> int:
    if tensor is None:
        return NO_GRADIENT
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"{member.label} or its gradient is a {type(tensor).__name__} on {tensor.device} with "
            "no memory of its own, so a kernel cannot reach its values"
        )
    return tensor.data_ptr()
