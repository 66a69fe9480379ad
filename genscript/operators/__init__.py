"""Operator specs. Each module here that defines `OPERATOR` is registered."""

import importlib
import pkgutil

from kernelgen.genscript.variant import Operator


def operator_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def find_operator(name: str) -> Operator:
    operator: Operator = importlib.import_module(f"{__name__}.{name}").OPERATOR
    return operator
