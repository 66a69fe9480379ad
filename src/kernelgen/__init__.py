"""PyTorch kernels for CPU, CUDA, HIP and Ascend, generated from one spec."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelgen import pickled_names

if TYPE_CHECKING:
    from kernelgen import delta_rule as delta_rule
    from kernelgen import fbgemm as fbgemm
    from kernelgen import optim as optim
    from kernelgen import quantized as quantized
    from kernelgen import rowwise as rowwise
    from kernelgen import sampling as sampling
    from kernelgen import shipping as shipping
    from kernelgen import spec as spec
    from kernelgen.embedding.bags import EmbeddingBags as EmbeddingBags
    from kernelgen.embedding.replicas import replicate_tables as replicate_tables
    from kernelgen.genscript.errors import BuildError as BuildError
    from kernelgen.genscript.errors import UnsupportedToolchain as UnsupportedToolchain
    from kernelgen.stores.manifest import StoreError as StoreError
    from kernelgen.stores.manifest import UnknownCommit as UnknownCommit
    from kernelgen.tables.eviction import Eviction as Eviction
    from kernelgen.tables.table import HostTable as HostTable
    from kernelgen.tables.table import Table as Table
    from kernelgen.tables.tiers import BackendType as BackendType
    from kernelgen.tables.virtual_table import VirtualTable as VirtualTable

# Names are resolved on first use, because rendering and building must work without torch.
_HOMES = {
    "BackendType": "kernelgen.tables.tiers",
    "BuildError": "kernelgen.genscript.errors",
    "EmbeddingBags": "kernelgen.embedding.bags",
    "Eviction": "kernelgen.tables.eviction",
    "HostTable": "kernelgen.tables.table",
    "StoreError": "kernelgen.stores.manifest",
    "Table": "kernelgen.tables.table",
    "UnknownCommit": "kernelgen.stores.manifest",
    "UnsupportedToolchain": "kernelgen.genscript.errors",
    "VirtualTable": "kernelgen.tables.virtual_table",
    "replicate_tables": "kernelgen.embedding.replicas",
}
_SUBMODULES = (
    "delta_rule",
    "fbgemm",
    "optim",
    "quantized",
    "rowwise",
    "sampling",
    "shipping",
    "spec",
)

__all__ = [*_HOMES, *_SUBMODULES]

pickled_names.register()


def _find(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # or a checker would take any name for one of ours
    __getattr__ = _find
