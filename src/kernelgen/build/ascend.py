"""Compiles an Ascend pipeline's kernels ahead of time, for its C++ launcher."""

import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

from kernelgen.build.compile import Progress
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.variant import Variant

# What a compiled kernel may ask of its launcher, and the rendered one does not provide.
_UNSUPPORTED = (
    "workspace_size",
    "sync_block_lock_layout",
    "global_scratch_size",
    "program_grid_mapping_applied",
    "row_coalescing_applied",
)


def compile_ahead(variant: Variant, source: Path, target: LaunchTarget, progress: Progress) -> None:
    """Write each kernel's object file beside `source`. Their tile serves rows of any width."""
    if (pipeline := variant.pipeline) is None:
        return
    triton, backends = import_module("triton"), import_module("triton.backends.compiler")
    functions = runpy.run_path(str(source))
    constants = dict(zip(("ROWS", "COLUMNS"), pipeline.general_tile, strict=True))
    signature = {each.name: each.triton_type for each in pipeline.parameters}
    signature |= dict.fromkeys(constants, "constexpr")
    for kernel in pipeline.kernels:
        subject = f"{kernel.name} of {source.name}"
        try:
            compiled = triton.compile(
                triton.compiler.ASTSource(functions[kernel.name], signature, constants),
                backends.GPUTarget("npu", target.chip, 0),
                {"compile_mode": target.mode.triton_name},
            )
        except Exception as error:  # the vendor's steps raise all sorts
            raise BuildError(f"cannot compile {subject} for {target.chip}: {error}") from error
        _check_launchable(compiled.metadata, subject)
        path = source.with_name(target.object_name(variant.name, kernel.name))
        path.write_bytes(compiled.asm["npubin"])
        progress(f"compiled {path.name}")


def _check_launchable(metadata: Any, subject: str) -> None:
    for need in _UNSUPPORTED:
        if getattr(metadata, need, 0) > 0:
            raise BuildError(f"{subject} was compiled with {need}, which its launcher lacks")
