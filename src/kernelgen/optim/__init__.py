"""Optimizers for tables and dense parameters, made from the specs in `genscript/optimizers.py`."""

from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.optim.combined import Combined
from kernelgen.optim.fused import FusedOptimizer, from_spec

_BUILT_IN = {each.name: each.rule for each in BUILT_IN}

__all__ = ["Combined", "FusedOptimizer", "from_spec", *_BUILT_IN]


def __getattr__(name: str) -> type[FusedOptimizer]:
    if name not in _BUILT_IN:
        raise AttributeError(f"there is no optimizer {name!r}; there are {', '.join(_BUILT_IN)}")
    return from_spec(_BUILT_IN[name])


def __dir__() -> list[str]:
    return __all__
