"""Gives the binding of any variant: the installed one, or one rendered into the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch

from kernelgen.build import GENERATED
from kernelgen.build.cache import cached_sources
from kernelgen.build.stamps import is_stamped
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.errors import MissingToolchain, UnsupportedToolchain
from kernelgen.genscript.output import stale_files
from kernelgen.genscript.variant import Variant
from kernelgen.runtime.devices import RUNTIMES, backend_for
from kernelgen.runtime.gate import not_built, require
from kernelgen.runtime.launch import import_file

AnyVariant = TypeVar("AnyVariant", bound=Variant)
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
    return load_for(variant, backend_for(device))


@cache
def load_for(variant: Variant, backend: Backend) -> ModuleType:
    if not variant.is_compiled(backend):
        return _import_binding(variant, backend)
    try:
        binding = _import_binding(variant, backend)
    except MissingToolchain as error:
        raise not_built(variant, f"--backend={backend.name}", error) from None
    binding.library.variant = variant
    return binding


def _import_binding(variant: Variant, backend: Backend) -> ModuleType:
    binding = f"{variant.folder(backend)}/{variant.name}.py"
    projects = [each for each in variant.project_folders if (each / binding).exists()]
    shipped = projects[0] if projects else GENERATED
    require(backend.name, variant, shipped / binding)
    # An edited spec or template must never meet an old library.
    if not is_stamped(variant, backend, shipped):
        from kernelgen.genscript.render import render_variant  # slow to import, and to run

        files = render_variant(variant, backend)
        if stale_files(files, shipped):
            return import_file(cached_sources(files) / binding)
    if projects:
        return import_file(shipped / binding)
    return import_module(f"kernelgen.generated.{binding[:-3].replace('/', '.')}")


def runnable(variant: AnyVariant, device: torch.device) -> AnyVariant:
    """`variant`, or its fallback if it has a tuned implementation that cannot run on `device`."""
    backend = backend_for(device)
    implementation = variant.implementation(backend)
    if implementation.targets is None:
        return variant
    if any(map(implementation.serves, RUNTIMES[backend.name].targets(device)[:1])):
        with suppress(UnsupportedToolchain):  # it is not prebuilt, and there is no compiler
            load(variant, device).library.path(device)
            return variant
    return variant.fallback()


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found
