"""Lowers a kernel through Triton-Ascend's and the vendor's passes to Ascend LLVM IR.

The last step, `bisheng`, cannot be installed, so a script stands in for it and hands the IR back as
the "binary". The compiler and the interpreter cannot share a process, so a worker does this.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from kernelgen.testing.interpreter import Launch as Launch
from kernelgen.testing.interpreter import TypeName
from tests.ascend import toolkit

CHIPS = ("Ascend910B4", "Ascend950PR_9579")
WORKERS = min(8, len(os.sched_getaffinity(0)))  # each is started only when the others are busy
FAKE_TOOLKIT = Path(__file__).with_name("fake_toolkit")


class LoweringError(Exception):
    pass


def lower(launch, chip, **options):
    """The LLVM IR."""
    return in_worker(_lower, launch, chip, options)


def in_worker(function, *arguments):
    """Call `function` in a process that has the compiler."""
    toolkit.require(toolkit.TRITON)
    return _worker().submit(_explaining_failure, function, *arguments).result()


@cache
def _worker():
    return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"), _find_compiler)


def _find_compiler():
    sys.path.insert(0, str(toolkit.TRITON))
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(
        ASCEND_HOME_PATH=str(FAKE_TOOLKIT),
        BISHENG_INSTALL_PATH=str(FAKE_TOOLKIT),
        PATH=f"{FAKE_TOOLKIT}{os.pathsep}{os.environ['PATH']}",
        TRITON_CACHE_DIR=str(toolkit.LOWERED),
    )
    import triton

    def compile_without_device(source, target, options):
        context = (target.arch, 24, (False, 24, 48), 1152)  # what the driver would read from it
        return triton.compiler.compile(source, target, options | {"block_compile_context": context})

    triton.compile = compile_without_device


def _explaining_failure(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # Triton's own do not survive pickling
        causes = []
        while error is not None:
            is_process = isinstance(error, subprocess.CalledProcessError)
            causes.append(str(error.stderr if is_process else error)[-3000:])
            error = error.__cause__
        raise LoweringError("\n".join([str(arguments), *causes])) from None


def _lower(launch, chip, options):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    from kernelgen.runtime.launch import import_file

    kernel = getattr(import_file(launch.source), launch.kernel)
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    constants = {
        name: tl.dtype(str(value)) if isinstance(value, TypeName) else value
        for name, value in launch.constants
    }
    source = triton.compiler.ASTSource(kernel, dict(launch.signature), constants)
    options = {**dict(launch.options), **options}
    return triton.compile(source, GPUTarget("npu", chip, 0), options).asm["npubin"].decode()
