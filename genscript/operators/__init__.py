"""Operator specs. Each module here that defines `OPERATOR` is registered."""

import importlib
import pkgutil

from kernelgen.genscript.variant import Operator, Variant

_NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def operator_names() -> list[str]:
    return list(_NAMES)


def find_operator(name: str) -> Operator:
    operator: Operator = importlib.import_module(f"{__name__}.{name}").OPERATOR
    return operator


def operator_of(variant: Variant | str) -> Operator:
    """Of a variant, or by name. A user's that is known only by name asks nothing of a backend."""
    if isinstance(variant, Variant):
        return variant.own_operator or operator_of(variant.operator)
    if variant in operator_names():
        return find_operator(variant)
    return Operator(variant, "", variants=lambda _: (), is_prebuilt=lambda _: False)
