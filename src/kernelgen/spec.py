"""The language of specs. See docs/rowwise.md and docs/own-optimizer.md."""

from collections.abc import Callable
from typing import Any

from kernelgen.genscript.spec import *  # noqa: F403


def rowwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of one row into a differentiable torch function, for every backend."""
    from kernelgen.runtime.row_functions import row_function  # optimizers render without torch

    return row_function(function)
