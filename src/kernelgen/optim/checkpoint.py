"""The formats of a fused optimizer's `state_dict()`.

Format 2 has torch's layout, so that torch's checkpoint tools can take it apart and put it together.
They keep only `state` and `param_groups`, so all that a run needs is inside those. The keys that
are not a spec's own have a space in them, which no name in a spec can have.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.rules.model import Optimizer
from kernelgen.tables.checkpoint import refuse_checkpoint
from kernelgen.tables.optimizer_state import Progress

FORMAT = 2
RULE = "fused rule"  # in each param group: what chooses the kernel
ROWS = "virtual rows"  # in a virtual table's state: its ids, and each one's states
COMMIT = "virtual commit"  # in place of those: the commit that has them
_PROGRESS = {"step count": "step", "rounding seed": "seed", "last sweep": "swept"}
_PARTS_OF_1 = ("optimizer", "switches", "stochastic_rounding", "step", "seed", "swept")


@dataclass
class Checkpoint:
    """A state dict of any format. Its mappings are by table name."""

    rule: Mapping[str, Any]
    groups: list[dict[str, Any]]
    states: dict[str, dict[str, Any]]
    progress: dict[str, Progress]
    rows: dict[str, Any]
    commits: dict[str, Any] = field(default_factory=dict)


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
        table: Progress(step=saved["step"], seed=saved["seed"], swept=swept, states={})
        for table, swept in saved["swept"].items()
    }
    rule = {name: saved[name] for name in ("optimizer", "switches", "stochastic_rounding")}
    return Checkpoint(rule, groups, dict(saved["state"]), progress, dict(saved.get("rows", {})))


def _parse_2(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> Checkpoint:
    found = Checkpoint(groups[0][RULE], groups, {}, {}, {})
    for group in groups:
        for key, table in zip(group.get("params", ()), group.get("tables", ()), strict=False):
            if key in saved["state"]:
                own = found.states[table] = dict(saved["state"][key])
                refuse_checkpoint(
                    [f"{table}.{name} is missing" for name in _PROGRESS if name not in own]
                )
                step, seed, swept = (int(own.pop(name)) for name in _PROGRESS)
                found.progress[table] = Progress(step=step, seed=seed, swept=swept, states={})
                if ROWS in own:
                    found.rows[table] = own.pop(ROWS)
                if COMMIT in own:
                    found.commits[table] = own.pop(COMMIT)
    return found
