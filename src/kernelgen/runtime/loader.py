"""Gives the binding of any variant: the installed one, or one rendered into the cache."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from kernelgen.build import GENERATED
from kernelgen.build.cache import cached_sources
from kernelgen.build.stamps import is_stamped
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.output import stale_files
from kernelgen.genscript.variant import Variant
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.gate import require
from kernelgen.runtime.launch import import_file

Kernel = Callable[..., Any]


def bind(variant: Variant, device: torch.device, entry: str = "", /, **fixed: object) -> Kernel:
    """An entry of `variant`, by default its first, as a function of the arguments not in `fixed`.

    `fixed` is empty, or holds all that the entry declares as fixed. Those are checked only now.
    """
    name = entry or variant.entries[0].name
    binding = load(variant, device)
    kernel: Kernel = (
        getattr(binding, f"prepare_{name}")(**fixed) if fixed else getattr(binding, name)
    )
    return kernel


def load(variant: Variant, device: torch.device) -> ModuleType:
    """Hashing a variant takes microseconds, so a hot path keeps what this returns."""
    return _load(variant, backend_for(device))


def load_best(variant: Variant, device: torch.device) -> ModuleType:
    """Like `load`, but with a portable kernel where the device cannot have the tuned one."""
    from dataclasses import replace

    from kernelgen.genscript.errors import UnsupportedToolchain

    backend = backend_for(device)
    if backend.name == "cuda" and variant.source_template(backend).startswith("hopper/"):
        try:
            if torch.cuda.get_device_capability(device) == (9, 0):
                load(variant, device).library.path(device)
                return load(variant, device)
        except UnsupportedToolchain:
            pass
        variant = replace(variant, portable=True)  # type: ignore[call-arg]
    return load(variant, device)


@cache
def _load(variant: Variant, backend: Backend) -> ModuleType:
    binding = f"{backend.name}/{variant.operator}/{variant.name}.py"
    # A project ships the build of its own specs as `generated`, beside the file that has them.
    project = variant.spec_file.with_name("generated") if variant.spec_file else None
    shipped = project if project and (project / binding).exists() else GENERATED
    require(backend.name, variant.operator, shipped / binding)
    # An edited spec or template must never meet an old library.
    if not is_stamped(variant, backend, shipped):
        from kernelgen.genscript.render import render_variant  # slow to import, and to run

        files = render_variant(variant, backend)
        if stale_files(files, shipped):
            return import_file(cached_sources(files) / binding)
    if shipped is project:
        return import_file(shipped / binding)
    return import_module(f"kernelgen.generated.{binding[:-3].replace('/', '.')}")


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found
