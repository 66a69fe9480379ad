"""Fused optimizers for `EmbeddingBags`. Each is made from a spec in `genscript/optimizers.py`."""

from functools import cache

from kernelgen.embedding.fused import FusedOptimizer
from kernelgen.genscript import spec
from kernelgen.genscript.optimizers import BUILT_IN

_BUILT_IN = {each.name: each.rule for each in BUILT_IN}

__all__ = ["FusedOptimizer", "from_spec", *_BUILT_IN]


@cache
def from_spec(rule: type) -> type[FusedOptimizer]:
    """The optimizer class for a class decorated with `@spec.optimizer`."""
    members = {"declared": spec.parsed(rule), "__doc__": rule.__doc__, "__module__": __name__}
    return type(rule.__name__, (FusedOptimizer,), members)


def __getattr__(name: str) -> type[FusedOptimizer]:
    if name not in _BUILT_IN:
        raise AttributeError(f"there is no optimizer {name!r}; there are {', '.join(_BUILT_IN)}")
    return from_spec(_BUILT_IN[name])


def __dir__() -> list[str]:
    return __all__
