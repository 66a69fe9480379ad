"""Loads a library, and proves that it was built from the same spec as its binding."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

from kernelgen.genscript.errors import BuildError


def open_library(
    path: Path, prefix: str, spec_hash: str, struct_sizes: Mapping[str, int]
) -> ctypes.CDLL:
    """`prefix` starts the names of its symbols."""
    remedy = "Delete it, and run `kernelgen build` if it was prebuilt"
    try:
        library = ctypes.CDLL(str(path))
        read_hash = library[f"{prefix}_spec_hash"]
        read_hash.restype = ctypes.c_char_p
        found_hash = read_hash().decode()
        found_sizes = {name: library[f"{prefix}_{name}_struct_size"]() for name in struct_sizes}
    except (OSError, AttributeError) as error:
        raise BuildError(f"cannot load {path}: {error}. {remedy}") from None
    if found_hash != spec_hash:
        raise BuildError(f"{path} has spec hash {found_hash}, its binding {spec_hash}. {remedy}")
    if found_sizes != struct_sizes:
        raise BuildError(
            f"{path} has struct sizes {found_sizes}, its binding {struct_sizes}. {remedy}"
        )
    return library
