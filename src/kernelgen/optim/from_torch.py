"""Reads the `state_dict()` of torch's AdamW, so that a run can go on with `optim.Adam`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelgen.genscript import optimizers
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.optim import checkpoint
from kernelgen.optim.groups import Group
from kernelgen.tables.checkpoint import refuse_checkpoint

_STATES = {"exp_avg": "momentum1", "exp_avg_sq": "momentum2"}
# These choose among torch's implementations, or are refused unless they are off.
_FLAGS = (
    *("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused"),
    "decoupled_weight_decay",
)


def converted(saved: Any, rule: Optimizer, own: Sequence[Group]) -> Any:
    """In our format, if some of its groups are AdamW's: all, or those that `Combined` joined."""
    groups = saved.get("param_groups", ()) if isinstance(saved, Mapping) else ()
    if rule.rule is not optimizers.Adam or not any(map(_is_adam, groups)) or "state" not in saved:
        return saved
    sizes = [[len(group["params"]) for group in each] for each in (groups, own)]
    # Where the groups are ours, an nn.Embedding's weight may since have become a table.
    has_tables = all(map(_is_adam, groups)) and sizes[0] == sizes[1]
    state, ours = dict(saved["state"]), []
    for at, group in enumerate(groups):
        if _is_adam(group):
            tables = own[at]["tables"] if has_tables else []
            group = _group(group, own[min(at, len(own) - 1)]) | {"tables": tables}
            for place, key in enumerate(group["params"]):
                if state.get(key):
                    state[key] = _state(state[key], is_table=bool(tables and tables[place]))
        ours.append(group)
    return {"state": state, "param_groups": ours}


def _is_adam(group: Mapping[str, Any]) -> bool:
    return "amsgrad" in group and "betas" in group


def _group(saved: Mapping[str, Any], own: Group) -> dict[str, Any]:
    problems = [f"Adam has no {name}" for name in ("amsgrad", "maximize") if saved.get(name)]
    if saved["weight_decay"] and not saved.get("decoupled_weight_decay", True):
        problems.append("its weight decay is added to the gradient, and Adam's is AdamW's")
    refuse_checkpoint(problems)
    group = {name: value for name, value in saved.items() if name not in _FLAGS}
    group["beta1"], group["beta2"] = group.pop("betas")
    return own.numbers | group | {checkpoint.RULE: own[checkpoint.RULE]}


def _state(saved: Mapping[str, Any], is_table: bool) -> dict[str, Any]:
    state = {_STATES.get(name, name): value for name, value in saved.items()}
    step = int(state.pop("step", 0))
    if is_table:
        return state | checkpoint.progress_entries({"step": step, "seed": 0, "swept": 0})
    return state | {checkpoint.STEP: torch.tensor(step, device="cpu")}
