"""Compiles the Triton kernels for a GPU that is not here, and prints what they use, as JSON.

    python -m tests.delta_rule.compile_triton ARCH DTYPE KEY_SIZE VALUE_SIZE [backward]

ARCH is an AMD target such as gfx942, or an NVIDIA capability such as 80. Triton must be importable.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelgen import delta_rule
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.runtime.devices import Runtime
from tests.delta_rule.oracle import make_inputs
from tests.simulation import standing_in

MATRIX_INSTRUCTION = re.compile(r"\b(v_mfma|v_wmma|wgmma\.mma|mma\.sync)")


def compile_kernels(target, dtype, sizes, backward, heads=(16, 32), launch=triton.JITFunction.run):
    """Makes the calls that a user would, but stops each launch once its kernel is compiled."""
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels, capability = [], divmod(target.arch, 10) if target.backend == "cuda" else None
    runtime, toolchain = Runtime(), TOOLCHAINS[target.backend]
    runtime.backend = toolchain.backend

    def only_compile(kernel, *arguments, **options):
        kernels.append(launch(kernel, *arguments, **options | {"warmup": True}))

    inputs = make_inputs("cpu", [64, 128], dtype, sizes, heads=heads)
    w = inputs["k"].repeat_interleave(2, dim=2)
    shared = {name: inputs[name] for name in ("g", "initial_state", "cu_seqlens")}
    with (
        standing_in(runtime),
        patch.object(toolchain, "is_present", lambda: True),
        patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        patch.object(triton.JITFunction, "run", only_compile),
    ):
        v = inputs["v"].clone().requires_grad_(backward)
        output, _ = delta_rule.chunk_gated_delta_rule(**inputs | {"v": v}, output_final_state=True)
        if backward:
            output.backward(inputs["v"])
        delta_rule.chunk_gated_delta_rule_fwd_h(
            inputs["k"], w, inputs["v"], **shared, output_final_state=True
        )
    return kernels


def main(arch, dtype, key_size, value_size, backward=False):
    if arch.isdigit():
        target = GPUTarget("cuda", int(arch), 32)
    else:
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    report = {}
    sizes = (int(key_size), int(value_size))
    for kernel in compile_kernels(target, getattr(torch, dtype), sizes, bool(backward)):
        code = kernel.asm["ptx" if arch.isdigit() else "amdgcn"]
        report[kernel.name] = {
            "matrix_instructions": len(MATRIX_INSTRUCTION.findall(code)),
            "shared_bytes": kernel.metadata.shared,
            "spilled_registers": sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", code))),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
