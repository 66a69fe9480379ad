"""The formats of a fused optimizer's `state_dict()`.

Format 2 has torch's layout, so that torch's checkpoint tools can take it apart and put it together.
They keep only `state` and `param_groups`, so all that a run needs is inside those. The keys that
are not a spec's own have a space in them, which no name in a spec can have.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kernelgen.genscript.rules.model import Optimizer
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.tables.optimizer_state import Progress

FORMAT = 2
RULE = "fused rule"  # in each param group: what chooses the kernel
ROWS = "virtual rows"  # in a virtual table's state: its ids, and each one's states
COMMIT = "virtual commit"  # in place of those: the commit that has them
STEP, SEED = "step count", "rounding seed"
_PROGRESS = {STEP: "step", SEED: "seed", "last sweep": "swept"}
_PARTS_OF_1 = ("optimizer", "switches", "stochastic_rounding", "step", "seed", "swept")


_Value = TypeVar("_Value")


class Key(NamedTuple):
    """What matches a parameter with its saved state, whichever group either is in."""

    table: str | None  # None for a dense parameter
    number: int  # of those before it with the same `table`


@dataclass
class Checkpoint:
    """A state dict of any format. Its mappings are by `Key`, or for one module by table name."""

    rule: Mapping[str, Any]
    groups: list[dict[str, Any]]
    states: dict[Any, dict[str, Any]]
    progress: dict[Any, Progress]
    rows: dict[Any, Any]
    commits: dict[Any, Any] = field(default_factory=dict)

    def of_module(self, keys: Iterable[Key]) -> "Checkpoint":
        wanted = set(keys)

        def own(found: Mapping[Key, _Value]) -> dict[Any, _Value]:
            return {key.table: value for key, value in found.items() if key in wanted}

        parts = own(self.states), own(self.progress), own(self.rows), own(self.commits)
        return Checkpoint(self.rule, self.groups, *parts)


def keys_of(groups: Iterable[Mapping[str, Any]]) -> list[list[Key]]:
    """A group with any table lists under "tables" each one's name, and None for the others."""
    seen, keys = Counter[str | None](), list[list[Key]]()
    for group in groups:
        keys.append([])
        for table in group.get("tables") or [None] * len(group.get("params", ())):
            keys[-1].append(Key(table, seen[table]))
            seen[table] += 1
    return keys


def refuse_other_parameters(saved: list[list[Key]], own: list[list[Key]]) -> None:
    """Tables are known by name, and dense parameters only by their order."""
    names = [sorted(k.table for keys in each for k in keys if k.table) for each in (saved, own)]
    if names[0] != names[1]:
        refuse_checkpoint([f"it has the tables {names[0]}, not {names[1]}"])
    counts = [[sum(key.table is None for key in keys) for keys in each] for each in (saved, own)]
    counts = [list(filter(None, each)) for each in counts]
    if counts[0] != counts[1]:
        refuse_checkpoint([f"its groups have {counts[0]} dense parameters, not {counts[1]}"])


def flat(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{owner}.{name}": v for owner, own in states.items() for name, v in own.items()}


def describe(rule: Optimizer, stochastic_rounding: bool) -> dict[str, Any]:
    switches = {each.name: getattr(each.value, "name", each.value) for each in rule.switches}
    return {
        "optimizer": rule.name,
        "switches": switches,
        "stochastic_rounding": stochastic_rounding,
    }


def progress_entries(progress: Mapping[str, Any]) -> dict[str, Tensor]:
    """As tensors, which checkpoint tools load in place."""
    return {key: torch.tensor(progress[name], device="cpu") for key, name in _PROGRESS.items()}


def plain(value: Any) -> Any:
    """A group's value as it is saved. `weights_only=True` would refuse a NumPy number."""
    if isinstance(value, Tensor):
        return value.clone()
    return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


def parse(saved: Mapping[str, Any]) -> Checkpoint:
    version = saved.get("format", FORMAT) if isinstance(saved, Mapping) else None
    if version is not None and version not in (1, FORMAT):
        refuse_checkpoint([f"it has format {version!r}, and this kernelgen reads up to {FORMAT}"])
    is_fused = version == 1 or (
        version and all(RULE in g for g in saved.get("param_groups") or [{}])
    )
    refuse_checkpoint([] if is_fused else ["it is not the state_dict() of a fused optimizer"])
    parts = ("state", "param_groups", *(_PARTS_OF_1 if version == 1 else ()))
    refuse_checkpoint([f"{part!r} is missing" for part in parts if part not in saved])
    groups = [dict(group) for group in saved["param_groups"]]
    return _parse_1(saved, groups) if version == 1 else _parse_2(saved, groups)


def _parse_1(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> Checkpoint:
    progress = {
        Key(table, 0): Progress(step=saved["step"], seed=saved["seed"], swept=swept, states={})
        for table, swept in saved["swept"].items()
    }
    rule = {name: saved[name] for name in ("optimizer", "switches", "stochastic_rounding")}
    states, rows = (
        {Key(table, 0): value for table, value in saved.get(part, {}).items()}
        for part in ("state", "rows")
    )
    return Checkpoint(rule, groups, states, progress, rows)


def _parse_2(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> Checkpoint:
    found = Checkpoint(groups[0][RULE], groups, {}, {}, {})
    for group, keys in zip(groups, keys_of(groups), strict=True):
        for listed, key in zip(group.get("params", ()), keys, strict=False):
            if listed not in saved["state"] or not (key.table or saved["state"][listed]):
                continue
            own = found.states[key] = dict(saved["state"][listed])
            if key.table is None:
                continue
            refuse_checkpoint([f"{key.table}.{n} is missing" for n in _PROGRESS if n not in own])
            step, seed, swept = (int(own.pop(name)) for name in _PROGRESS)
            found.progress[key] = Progress(step=step, seed=seed, swept=swept, states={})
            if ROWS in own:
                found.rows[key] = own.pop(ROWS)
            if COMMIT in own:
                found.commits[key] = own.pop(COMMIT)
    return found
