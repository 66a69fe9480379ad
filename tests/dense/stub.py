"""Derives the stub of `kernelgen.optim` from the specs. `python -m tests.dense.stub` writes it."""

import ast
import inspect
import textwrap
from enum import Enum
from pathlib import Path

from kernelgen import optim
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.expressions import Kind
from kernelgen.optim.groups import has_betas

PATH = Path(optim.__file__).with_suffix(".pyi")
HEAD = """\
# Derived from the specs by `python -m tests.dense.stub`. Do not edit.
# fmt: off
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.amp import GradScaler

from kernelgen.embedding.bags import EmbeddingBags
from kernelgen.genscript import optimizers
from kernelgen.optim.combined import Combined as Combined
from kernelgen.optim.fused import FusedOptimizer as FusedOptimizer
from kernelgen.optim.fused import from_spec as from_spec
from kernelgen.optim.groups import Parameters

_Float = float | Tensor
_Int = int | Tensor

class _Options(TypedDict, total=False):
    bags: EmbeddingBags
"""


def shared_options():
    (constructor,) = ast.parse(
        textwrap.dedent(inspect.getsource(optim.FusedOptimizer.__init__))
    ).body
    return "".join(f"    {ast.unparse(each)}\n" for each in constructor.args.kwonlyargs)


def number(setting):
    kind = "_Int" if setting.kind is Kind.INT else "_Float"
    return f"{setting.name}: {kind}{' | None' * setting.is_optional} = {setting.default!r}"


def switch(each):
    if not isinstance(each.value, Enum):
        return f"{each.name}: bool = {each.value}"
    return (
        f'{each.name}: optimizers.{type(each.value).__name__} | str = "{each.value.name.lower()}"'
    )


def declaration(rule):
    numbers = {each.name: number(each) for each in rule.hyper_parameters}
    parameters = ["self", "params: Parameters = ...", numbers.pop("lr"), "*", *numbers.values()]
    parameters += ["betas: Sequence[_Float] = ..."] * has_betas(rule)
    parameters += [*map(switch, rule.switches), "**options: Unpack[_Options]"]
    lines = [f"\nclass {rule.name}(FusedOptimizer):", f'    """{rule.rule.__doc__}"""']
    lines += ["    def __init__(", *(f"        {each}," for each in parameters)]
    return "\n".join([*lines, "    ) -> None: ...\n"])


def text():
    return HEAD + shared_options() + "".join(map(declaration, BUILT_IN))


if __name__ == "__main__":
    PATH.write_text(text())
