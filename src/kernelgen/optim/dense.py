"""The dense parameters of a fused optimizer."""

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from kernelgen.embedding.param_groups import ParamGroup
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim import shards
from kernelgen.optim.bucket import Bucket
from kernelgen.optim.checkpoint import Key
from kernelgen.optim.dense_state import DenseState
from kernelgen.optim.groups import Group
from kernelgen.runtime.devices import is_capturing

_gradient_of = attrgetter("grad")


class DenseParameters:
    """A parameter joins a bucket with its first gradient, so an unused one costs no memory."""

    def __init__(self, rule: Optimizer, seed: int) -> None:
        self.rule, self._seed = rule, seed
        self.members: list[DenseState] = []
        self._group_of: dict[DenseState, Group] = {}
        self._buckets: list[Bucket] = []
        self._is_sorted = False  # into buckets that are right for the rule and the members
        self._idle: list[Tensor] = []  # those in no bucket
        self._mirrors: list[tuple[Group, ParamGroup]] = []
        self._captured: set[Bucket] = set()  # a graph may replay these for as long as it likes
        self._ticket = 0

    def checked_members(
        self, rule: Optimizer, groups: Sequence[Group], tables: Container[int]
    ) -> dict[DenseState, Group]:
        """For `configure`. `tables` has the ids of the parameters that are not dense."""
        earlier = chain(*(group.dense_states for group in groups), self.members)
        known = {id(each.parameter): each for each in earlier}
        members: dict[DenseState, Group] = {}
        for number, group in enumerate(groups):
            names = group.get("param_names", ())
            for at, parameter in enumerate(group["params"]):
                if id(parameter) in tables:
                    continue
                label = repr(names[at]) if at < len(names) else f"parameter {at} of group {number}"
                seed = (self._seed * 1_000_003 + len(members)) % 2**63
                member = known.get(id(parameter)) or DenseState(parameter, label, seed)
                if parameter.requires_grad:
                    member.variant(rule).program  # noqa: B018  # reports a faulty spec now
                members[member] = group
        return members

    def configure(self, rule: Optimizer, members: dict[DenseState, Group]) -> None:
        if rule != self.rule or list(members) != self.members:
            self._is_sorted = False
        self.rule, self.members, self._group_of = rule, list(members), members
        for group in members.values():
            group.dense_states = []
        for member, group in members.items():
            group.dense_states.append(member)
        self._mirror_groups()

    def started(self) -> list[DenseState]:
        """Those that have states, once every parameter that is being trained has."""
        for member in self.members:
            if member.parameter.requires_grad and not member.is_started:
                member.follow(self.rule)
        return [member for member in self.members if member.is_started]

    def checked_loads(
        self, rule: Optimizer, saved: Mapping[Key, Mapping[str, Any]]
    ) -> list[Callable[[], None]]:
        try:
            numbered = enumerate(self.members)
            return [each.checked_load(rule, saved.get(Key(None, at))) for at, each in numbered]
        finally:
            self._notice_new_states()

    def load_one(self, member: DenseState, saved: Mapping[str, Any] | None) -> None:
        try:
            member.checked_load(self.rule, saved)()
        finally:
            self._notice_new_states()

    def restart(self, member: DenseState) -> None:
        self._is_sorted = False
        member.restart()

    def zero_grad(self, set_to_none: bool) -> None:
        for member in self.members:
            if set_to_none:
                member.parameter.grad = None
            elif (gradient := member.parameter.grad) is not None:
                (gradient.detach_() if gradient.grad_fn else gradient.requires_grad_(False)).zero_()

    def get_ready(self) -> None:
        """All that can fail in a step, compiling included. It changes no weight and no state."""
        self._ticket += 1
        is_ready = self._is_sorted and all(each is None for each in map(_gradient_of, self._idle))
        if not (is_ready and all(bucket.gather_gradients() for bucket in self._buckets)):
            self._sort_into_buckets()
            for bucket in self._buckets:
                bucket.gather_gradients()
        for _, mirror in self._mirrors:
            if mirror.tensor_names:
                mirror.copy_tensors()
        self._captured.update(each for each in self._buckets if is_capturing(each.device))

    def update(
        self,
        stochastic: bool,
        loss_scale: Tensor | None,
        overflow: Tensor | None,
        blocked: Tensor | None,
        resumes: bool = False,
    ) -> None:
        """If it `resumes` a step that an exception has cut short, it does only what is left."""
        for bucket in self._buckets:
            if resumes and bucket.has_made(self._ticket):
                bucket.write_back()
            else:
                bucket.update(self._ticket, stochastic, loss_scale, overflow, blocked)

    def has_begun(self) -> bool:
        return any(bucket.has_made(self._ticket) for bucket in self._buckets)

    def forget_gradients(self) -> None:
        for bucket in self._buckets:
            bucket.forget_gradients()

    def _notice_new_states(self) -> None:
        """A parameter that has moved, and its states with it, may return to its address."""
        self._is_sorted = self._is_sorted and all(map(Bucket.has_current_states, self._buckets))

    def _sort_into_buckets(self) -> None:
        self._is_sorted = False
        active = {member for bucket in self._buckets for member in bucket.members}
        active.update(each for each in self.members if each.parameter.grad is not None)
        by_kind: dict[tuple[object, ...], list[DenseState]] = {}
        for member in filter(active.__contains__, self.members):
            parameter = member.parameter
            device = shards.local(parameter).device
            if is_capturing(device):
                raise RuntimeError(
                    "a graph cannot capture a step in which a parameter is new to the optimizer, "
                    "or has moved. Make one step before the capture"
                )
            member.follow(self.rule)
            spread = shards.is_distributed(parameter), shards.sharers(parameter)
            by_kind.setdefault((member.variant(self.rule), device, spread), []).append(member)
        self._buckets = [Bucket(own[0].variant(self.rule), own) for own in by_kind.values()]
        self._idle = [each.parameter for each in self.members if each not in active]
        self._is_sorted = True
        try:
            self._mirror_groups()
        except BaseException:
            self._is_sorted = False
            raise

    @torch.inference_mode(False)
    def _mirror_groups(self) -> None:
        for group, old in self._mirrors:
            group.mirrors = [each for each in group.mirrors if each is not old]
        self._mirrors = []
        for bucket in self._buckets if self._is_sorted else ():
            rows: dict[int, list[int]] = {}
            for at, member in enumerate(bucket.members):
                rows.setdefault(id(self._group_of[member]), []).append(at)
            for own in rows.values():
                group = self._group_of[bucket.members[own[0]]]
                mirror = ParamGroup(group.numbers, self.rule, own)
                mirror.bind(bucket.settings, bucket.parameters)
                self._mirrors.append((group, mirror))
                group.mirrors.append(mirror)
