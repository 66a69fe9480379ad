"""Checks a whole checkpoint before any of it is loaded."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

FORMAT = 1
_PARTS = ("optimizer", "switches", "stochastic_rounding", "step", "seed", "swept", "state")


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], saved: Mapping[str, Any], prefix: str
) -> None:
    """Left to itself, torch loads the tables that fit before it complains of the others."""
    own = {key: value for key, value in saved.items() if key.startswith(prefix)}
    refuse(_differences(shapes, own, names_matter=_is_loading_strictly()), RuntimeError)


def check_optimizer(
    name: str, states: Mapping[str, Mapping[str, Tensor]], saved: Mapping[str, Any]
) -> None:
    version = saved.get("format") if isinstance(saved, Mapping) else None
    if version is None:
        refuse(["it is not the state_dict() of a fused optimizer"])
    if version != FORMAT:
        refuse([f"it has format {version!r}, and this release of kernelgen reads {FORMAT}"])
    refuse([f"{part!r} is missing" for part in (*_PARTS, "param_groups") if part not in saved])
    if saved["optimizer"] != name:
        refuse([f"it is of {saved['optimizer']}, not {name}"])
    shapes = {key: tuple(values.shape) for key, values in _flat(states).items()}
    problems = _differences(shapes, _flat(saved["state"]), names_matter=True)
    grouped = [table for group in saved["param_groups"] for table in group.get("tables", ())]
    for listed in (saved["state"], saved["swept"], grouped):
        if sorted(listed) != sorted(states):
            refuse([f"it has the tables {sorted(listed)}, not {sorted(states)}"])
    refuse(problems)


def _flat(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{table}.{name}": v for table, own in states.items() for name, v in own.items()}


def _differences(
    shapes: Mapping[str, tuple[int, ...]], saved: Mapping[str, Any], names_matter: bool
) -> list[str]:
    problems = []
    if names_matter:
        problems += [f"{key} is missing" for key in shapes if key not in saved]
        problems += [f"{key} is unexpected" for key in saved if key not in shapes]
    for key, shape in shapes.items():
        if key in saved and not isinstance(saved[key], Tensor):
            problems.append(f"{key} is a {type(saved[key]).__name__}, not a tensor")
        elif key in saved and saved[key].shape != shape:
            problems.append(f"{key} has shape {list(saved[key].shape)}, not {list(shape)}")
    return problems


def refuse(problems: list[str], kind: type[Exception] = ValueError) -> None:
    if problems:
        raise kind(f"the checkpoint does not fit, and none of it was loaded: {'; '.join(problems)}")


def _is_loading_strictly() -> bool:
    """torch tells every submodule that `strict` is True, so only the caller's frame knows."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["strict"])
