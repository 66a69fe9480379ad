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
    from kernelgen.virtual.eviction import Eviction as Eviction
    from kernelgen.virtual.manifest import StoreError as StoreError
    from kernelgen.virtual.table import HostTable as HostTable
    from kernelgen.virtual.table import VirtualTable as VirtualTable
    from kernelgen.virtual.tiers import BackendType as BackendType

# Names are resolved on first use, because rendering and building must work without torch.
_HOMES = {
    "BackendType": "kernelgen.virtual.tiers",
    "BuildError": "kernelgen.genscript.errors",
    "EmbeddingBags": "kernelgen.embedding.bags",
    "Eviction": "kernelgen.virtual.eviction",
    "HostTable": "kernelgen.virtual.table",
    "StoreError": "kernelgen.virtual.manifest",
    "Table": "kernelgen.embedding.table",
    "UnsupportedToolchain": "kernelgen.genscript.errors",
    "VirtualTable": "kernelgen.virtual.table",
}
_SUBMODULES = ("delta_rule", "fbgemm", "optim", "quantized", "sampling", "spec")

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
