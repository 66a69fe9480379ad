"""One optimizer over several, for trainers that take only one."""

from collections import ChainMap
from typing import Any

from torch.optim import Optimizer

from kernelgen.optim.fused import FusedOptimizer
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.torch_compat.optimizers import BareOptimizer


class Combined(BareOptimizer):
    """Steps each of `optimizers` in turn. Its param groups are theirs, in the same order.

    A fused optimizer's tables are taken out of the other optimizers, which would pass over them.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            kinds = ", ".join(type(each).__name__ for each in optimizers) or "none"
            raise TypeError(f"Combined takes one or more optimizers, got {kinds}")
        self.optimizers, self._is_new = optimizers, True
        fused = [each for each in optimizers if isinstance(each, FusedOptimizer)]
        tables = {id(table) for each in fused for table in each.tables}
        kept = [
            (group, [p for p in group["params"] if each in fused or id(p) not in tables])
            for each in optimizers
            for group in each.param_groups
        ]
        listed = [id(parameter) for _, parameters in kept for parameter in parameters]
        if len(set(listed)) < len(listed):
            raise ValueError(
                "two of these optimizers hold one parameter, and would both update it. One of "
                "kernelgen.optim takes every table that it is given, so give each only its own"
            )
        for group, parameters in kept:
            if "param_names" in group:
                names = dict(zip(group["params"], group["param_names"], strict=True))
                group["param_names"] = [names[each] for each in parameters]
            group["params"][:] = parameters
        shared = set.intersection(*(set(each.defaults) for each in optimizers))
        self.initialise({k: v for k, v in optimizers[0].defaults.items() if k in shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        """Empty while a part may lack its own, so that checkpoint tools step once to make it."""
        others = [each for each in self.optimizers if not isinstance(each, FusedOptimizer)]
        if self._is_new and others and not any(each.state for each in others):
            return {}
        return ChainMap(*(dict(each.state) for each in reversed(self.optimizers)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("add the group to one of the optimizers in `optimizers`")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def update(self) -> None:
        self._is_new = False
        # Tables go first, since theirs is the optimizer that may raise for a bad id.
        for each in sorted(self.optimizers, key=lambda each: not _has_tables(each)):
            each.step()

    def checkpoint(self) -> dict[str, Any]:
        """In torch's layout, with each optimizer's parameters numbered after those before it."""
        state, groups, first = {}, [], 0
        for each in self.optimizers:
            own = _renumbered(each.state_dict(), first)
            state.update(own["state"])
            groups += own["param_groups"]
            first += _size(own["param_groups"])
        return {"state": state, "param_groups": groups}

    def restore(self, state_dict: dict[str, Any]) -> None:
        groups, parts = list(state_dict["param_groups"]), []
        for each in self.optimizers:
            # Tables take over the checkpoint's groups, however many there are.
            count = len(each.param_groups)
            if _has_tables(each) and each.param_groups[-1]["params"]:
                counts = range(1, len(groups) + 1)
                count = next(
                    (n for n in counts if _size(groups[:n]) >= _size(each.param_groups)), 0
                )
            own, groups = groups[:count], groups[count:]
            if _size(own) != _size(each.param_groups) or len(own) != count:
                refuse_checkpoint([f"its groups are not those of {type(each).__name__}"])
            keys = [key for group in own for key in group["params"]]
            state = {key: state_dict["state"][key] for key in keys if key in state_dict["state"]}
            parts.append({"state": state, "param_groups": own})
        refuse_checkpoint(["it has groups that no optimizer here has"] if groups else [])
        for each, part in zip(self.optimizers, parts, strict=True):
            if isinstance(each, FusedOptimizer):
                each.checked_load(part)  # so that nothing is loaded if this part does not fit
        for each, part in zip(self.optimizers, parts, strict=True):
            each.load_state_dict(part)

    def __reduce__(self) -> tuple[Any, ...]:
        return Combined, self.optimizers


def _has_tables(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, FusedOptimizer) and bool(optimizer.modules)


def _size(groups: list[dict[str, Any]]) -> int:
    return sum(len(group["params"]) for group in groups)


def _renumbered(saved: dict[str, Any], first: int) -> dict[str, Any]:
    groups = saved["param_groups"]
    return {
        "state": {first + key: values for key, values in saved["state"].items()},
        "param_groups": [g | {"params": [first + key for key in g["params"]]} for g in groups],
    }
