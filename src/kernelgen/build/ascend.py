"""Compiles a variant's Ascend kernels ahead of time, for its C++ launchers."""

import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelgen.build.compile import Progress
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.ascend.launchers import launchers_of
from kernelgen.genscript.ascend.steps import SCRATCH_BYTES, Build
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.variant import Variant

# What a compiled kernel may ask of its launcher, and the rendered one does not provide.
_UNSUPPORTED = (
    "sync_block_lock_layout",
    "global_scratch_size",
    "program_grid_mapping_applied",
    "row_coalescing_applied",
)


def compile_ahead(variant: Variant, source: Path, target: LaunchTarget, progress: Progress) -> None:
    """Write beside `source` each object file that the launchers' header names."""
    functions = runpy.run_path(str(source))
    for launcher in launchers_of(variant, source.read_text(encoding="utf-8"), target):
        for build in launcher.handles:
            path = source.with_name(target.object_name(variant.name, launcher.object_stem(build)))
            path.write_bytes(object_code(functions[build.kernel], build, target, source.name))
            progress(f"compiled {path.name}")


def object_code(kernel: object, build: Build, target: LaunchTarget, source_name: str) -> bytes:
    triton, backends = import_module("triton"), import_module("triton.backends.compiler")
    subject = f"{build.kernel} of {source_name}"
    try:
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, dict(build.types), dict(build.constants)),
            backends.GPUTarget("npu", target.chip, 0),
            {**dict(build.options), "compile_mode": target.mode.triton_name},
        )
    except Exception as error:  # the vendor's steps raise all sorts
        raise BuildError(f"cannot compile {subject} for {target.chip}: {error}") from error
    _check_launchable(compiled.metadata, build, subject)
    code: bytes = compiled.asm["npubin"]
    return code


def _check_launchable(metadata: Any, build: Build, subject: str) -> None:
    most = dict.fromkeys(_UNSUPPORTED, 0) | {"workspace_size": SCRATCH_BYTES * build.has_scratch}
    for need, provided in most.items():
        if getattr(metadata, need, 0) > provided:
            raise BuildError(f"{subject} was compiled with {need}, which its launcher lacks")
