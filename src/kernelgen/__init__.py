"""PyTorch kernels for CPU, CUDA, HIP and Ascend, generated from one spec."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgen import optim as optim
    from kernelgen import spec as spec
    from kernelgen.embedding.bags import EmbeddingBags as EmbeddingBags
    from kernelgen.embedding.table import Table as Table
    from kernelgen.genscript.errors import BuildError as BuildError
    from kernelgen.genscript.errors import UnsupportedToolchain as UnsupportedToolchain

# Names are resolved on first use, because rendering and building must work without torch.
_HOMES = {
    "BuildError": "kernelgen.genscript.errors",
    "EmbeddingBags": "kernelgen.embedding.bags",
    "Table": "kernelgen.embedding.table",
    "UnsupportedToolchain": "kernelgen.genscript.errors",
}
_SUBMODULES = ("delta_rule", "fbgemm", "optim", "sampling", "spec")

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
