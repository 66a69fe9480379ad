"""Pickles are stored data, so each name that a release wrote into one still finds its object."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# For each module that is gone, the present home of its names.
_MOVED = {
    "embedding.fused": {"_rebuild": "optim.fused:rebuild"},
    "embedding.table": {"Table": "tables.table:Table"},
    "fbgemm.checkpoints": {"Flat": "fbgemm.flat_buffers:Flat"},
    "fbgemm.packed": {"PackedBags": "fbgemm.bags:PackedBags"},
    "quantized.lookup": {
        "Options": "quantized.lookups:Options",
        "Place": "quantized.old_pickles:Place",
        "Storage": "quantized.old_pickles:Storage",
    },
    "virtual.eviction": {"Eviction": "tables.eviction:Eviction"},
    "virtual.module": {"Copied": "embedding.bags:CopiedRows"},
    "virtual.table": {
        "HostTable": "tables.table:HostTable",
        "VirtualTable": "tables.virtual_table:VirtualTable",
    },
    "virtual.tiers": {"BackendType": "tables.tiers:BackendType"},
}


def register() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"kernelgen.{old}"] = ModuleType(f"kernelgen.{old}")
        vars(module)["__getattr__"] = partial(_find, homes)


def _find(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    module, _, present_name = homes[name].partition(":")
    return getattr(import_module(f"kernelgen.{module}"), present_name)
