"""Decides, before any compiler starts, whether an operator can run on a backend."""

import shlex
from pathlib import Path

from kernelgen.build.cache import holds_libraries
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.operators import operator_of
from kernelgen.genscript.selectors import selector_of
from kernelgen.genscript.variant import Variant


def require(backend: str, subject: Variant | str, package_file: str | Path) -> None:
    """Raise `UnsupportedToolchain` unless an operator, or a variant's, is compiled or could be."""
    toolchain, declared = TOOLCHAINS[backend], operator_of(subject)
    operator = declared.name
    if toolchain.backend not in declared.backends:
        raise UnsupportedToolchain(f"{operator} has no kernels for the {backend} backend")
    toolchain.check_version(declared.requirements_on(toolchain.backend), f"{backend}.{operator}")
    if not (
        toolchain.is_present()
        or any(Path(package_file).parent.glob("*.so"))
        or holds_libraries(backend, operator)
    ):
        raise toolchain.missing()


def not_built(variant: Variant | str, where: str, cause: Exception) -> UnsupportedToolchain:
    """Names a variant that cannot be compiled here. `where` is the option for its device."""
    command = ["kernelgen", "build", where, "--variant"]
    if isinstance(variant, str):
        name = variant
        command.append(name)
    else:
        name = f"{variant.operator}.{variant.name}"
        folders, is_in_script = variant.project_folders, variant.origin.startswith("__main__.")
        if is_in_script or not (variant.is_built_in or folders):  # so no command can name it
            return UnsupportedToolchain(f"{name} cannot be compiled here: {cause}")
        command.append(selector_of(variant))
        if folders:
            command += ["--spec", str(variant.spec_file), "--out", str(folders[0])]
    return UnsupportedToolchain(
        f"{name} has not been built, and cannot be compiled here: {cause}. Where there is a "
        f"toolchain for it, this builds it: {shlex.join(command)}"
    )
