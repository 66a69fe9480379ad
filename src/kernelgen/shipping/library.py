"""Builds the native operators that some programs call, over the kernels that this machine runs."""

import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.native.library import Case, NativeLibrary
from kernelgen.genscript.native.render import render_native
from kernelgen.genscript.output import write_files
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.loader import load, runnable
from kernelgen.runtime.operators import SIGNATURES
from kernelgen.runtime.shapes import chosen_by
from kernelgen.torch_compat.packaging import example_arguments, operator_of

LIBRARY, HEADER = "libkernelgen_operators.so", "kernelgen_operators.h"

_TORCH = Path(torch.__file__).parent
COMPILE_FLAGS = (
    *("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden"),
    *("-Isource", f"-isystem{_TORCH / 'include'}"),
    # Torch's header then declares only what 2.11 has, which every later release keeps.
    "-DTORCH_TARGET_VERSION=0x020b000000000000",
)
_LINK_FLAGS = ("-shared", "-L.", f"-L{_TORCH / 'lib'}", "-Wl,-rpath,$ORIGIN")


def cases_in(module: GraphModule) -> Iterator[tuple[Case, torch.device]]:
    """Refuses an operator that needs Python."""
    for each in module.modules():
        for node in each.graph.nodes if isinstance(each, GraphModule) else ():
            namespace, _, name = operator_of(node).partition("::")
            if namespace == "kernelgen":
                yield _case_of(node, name)


def _case_of(node: Node, name: str) -> tuple[Case, torch.device]:
    if name not in SIGNATURES:
        raise NotImplementedError(
            f"kernelgen::{name} cannot be packaged here, since Python does part of its work"
        )
    signature = SIGNATURES[name]
    arguments = example_arguments(node)
    device = arguments[signature.example.inputs[0].name].device
    chosen = chosen_by(signature, arguments)
    case = Case(signature, tuple(map(_fixed, chosen)), backend_for(device))
    if not runnable(case.variant, device).is_compiled(case.backend):
        raise NotImplementedError(
            f"kernelgen::{name} cannot be packaged for {device}, where its kernel, "
            f"{case.variant.name}, is written in Triton and needs Python"
        )
    return case, device


def _fixed(choice: object) -> object:
    return int(choice) if isinstance(choice, torch.SymInt) else choice


def build_library(cases: Mapping[Case, torch.device], folder: Path) -> dict[str, Path]:
    """Works in `folder`, and gives the files to ship, by name."""
    if not cases:
        raise ValueError(
            "these programs have none of kernelgen's operators: torch can package them"
        )
    write_files(render_native(NativeLibrary(tuple(cases))), folder / "source")
    files, linked = {HEADER: folder / "source" / HEADER}, ["torch_cpu"]
    for case, device in cases.items():
        name = case.header.prefix
        files[f"lib{name}.so"] = folder / f"lib{name}.so"
        shutil.copyfile(load(case.variant, device).library.path(device), folder / f"lib{name}.so")
        linked += [name, f"torch_{case.backend.name}"]
    has_gpu = any(case.backend.is_asynchronous for case in cases)
    command = [
        *TOOLCHAINS[CPU.name].required_compiler(),
        *(*COMPILE_FLAGS, *["-DUSE_CUDA"] * has_gpu, *_LINK_FLAGS),
        *("source/kernelgen_operators.cpp", "-o", LIBRARY),
        *(f"-l{name}" for name in dict.fromkeys(linked)),
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"compiling the native operators failed:\n{done.stderr}")
    return files | {LIBRARY: folder / LIBRARY}
