"""Prints what each Triton kernel takes of an NVIDIA GPU's shared and tensor memory, as JSON.

    python -m tests.delta_rule.triton_memory CAPABILITY,DTYPE,K,V,HEADS[,KERNEL...] ...

Triton must be importable. Few heads get narrow stripes, and many get wide ones.
"""

import json
import sys
from unittest.mock import patch

import torch
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget

from tests.delta_rule.compile_triton import compile_kernels

LAUNCH = triton.JITFunction.run


class Allocated(Exception):
    """Ends a compile before LLVM and ptxas, which take most of its time."""


def stop(module, context):
    raise Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))


def measure(capability, dtype, key_size, value_size, heads, *names):
    report = {}

    def allocate(kernel, *arguments, **options):
        if names and kernel.__name__ not in names:
            return
        kernel.device_caches.clear()  # they hold the last target
        try:
            LAUNCH(kernel, *arguments, **options)
        except Allocated as sizes:
            report[kernel.__name__] = dict(zip(("shared", "tensor"), sizes.args, strict=True))

    target, sizes = GPUTarget("cuda", int(capability), 32), (int(key_size), int(value_size))
    heads = (int(heads) // 2, int(heads))
    with patch.object(llvm, "to_module", stop), triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        compile_kernels(target, getattr(torch, dtype), sizes, True, heads, allocate)
    return report


if __name__ == "__main__":
    print(json.dumps({case: measure(*case.split(",")) for case in sys.argv[1:]}))
