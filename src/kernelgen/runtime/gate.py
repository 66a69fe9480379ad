"""Decides, before any compiler starts, whether an operator can run on a backend."""

from pathlib import Path

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.operators import find_operator


def require(backend: str, operator: str, package_file: str | Path) -> None:
    """Raise `UnsupportedToolchain` unless the operator is prebuilt, or could be compiled."""
    toolchain, declared = TOOLCHAINS[backend], find_operator(operator)
    if toolchain.backend not in declared.backends:
        raise UnsupportedToolchain(f"{operator} has no kernels for the {backend} backend")
    toolchain.check_version(declared.requirements_on(toolchain.backend), f"{backend}.{operator}")
    if not toolchain.is_present() and not any(Path(package_file).parent.glob("*.so")):
        raise toolchain.missing()
