"""Checks a whole checkpoint before any of it is loaded."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor


def wrong_names(own: Collection[str], saved: Collection[str]) -> list[str]:
    missing = [f"{key} is missing" for key in own if key not in saved]
    return missing + [f"{key} is unexpected" for key in saved if key not in own]


def wrong_shapes(own: Mapping[str, tuple[int, ...]], saved: Mapping[str, Any]) -> list[str]:
    """Of the tensors that both have."""
    problems = []
    for key, shape in own.items():
        if key in saved and not isinstance(saved[key], Tensor):
            problems.append(f"{key} is a {type(saved[key]).__name__}, not a tensor")
        elif key in saved and saved[key].shape != shape:
            problems.append(f"{key} has shape {list(saved[key].shape)}, not {list(shape)}")
    return problems


def refuse_checkpoint(problems: list[str], kind: type[Exception] = ValueError) -> None:
    if problems:
        raise kind(f"the checkpoint does not fit, and none of it was loaded: {'; '.join(problems)}")
