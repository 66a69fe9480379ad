"""The GPU kernels, compiled here for chips that need not be here."""

import json
import subprocess

import pytest

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.delta_rule import fused_recurrent_gated_delta_rule_update as update
from kernelgen.genscript.backends import CUDA, HIP, Target
from kernelgen.genscript.dtypes import BF16
from kernelgen.genscript.operators.delta_rule import Chunked, StatePass
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_variant
from tests.ascend import interpreter, lowering, simulated, toolkit
from tests.delta_rule.oracle import make_inputs, slice_from_nan
from tests.processes import ROOT, run_python, start_python

TRITON, NEWEST_TRITON = (toolkit.TRITON.with_name(f"triton-{each}") for each in ("3.6.0", "3.8.0"))
SHARED_KB = {75: 64, 86: 99, 100: 227, 120: 99}  # the most that a block can have
SERIAL = "scan,scan_both_ways,pass_states"
# Capability, type, K, V, heads, and the kernels unless it is all. Each part gets every kernel, and
# the serial ones in the shapes that take the most there.
MEMORY_CASES = {
    TRITON: (
        f"75,float32,128,128,2,{SERIAL}",
        f"86,float32,256,256,2,{SERIAL}",
        "100,bfloat16,128,128,2",
        f"100,bfloat16,128,128,64,{SERIAL}",
    ),
    NEWEST_TRITON: (
        "75,float16,256,256,64",
        "86,float32,64,64,2",
        "120,float32,64,256,64",
        f"120,bfloat16,128,128,2,{SERIAL}",
    ),
}


def require(triton):
    if not triton.is_dir():
        pytest.skip(f"no {triton.name}: run .ci/install.d/delta_rule.sh")


@pytest.mark.parametrize("triton", MEMORY_CASES, ids=lambda path: path.name)
def test_nvidia_kernels_fit_shared_memory_and_keep_out_of_tensor_memory(triton):
    """Triton has a race in loops that carry a product through tensor memory."""
    require(triton)
    command = ("-m", "tests.delta_rule.triton_memory", *MEMORY_CASES[triton])
    output = run_python(*command, PYTHONPATH=f"{triton}:{ROOT / 'src'}:{ROOT}")
    report = json.loads(output.splitlines()[-1])
    for case in MEMORY_CASES[triton]:
        assert len(report[case]) == (3 if case.endswith(SERIAL) else 8)
        for name, memory in report[case].items():
            assert 0 < memory["shared"] <= SHARED_KB[int(case.partition(",")[0])] << 10, (
                case,
                name,
            )
            assert not memory["tensor"], (case, name)


def test_keys_that_cannot_fit_a_t4_are_refused():
    require(TRITON)
    command = ("-m", "tests.delta_rule.triton_memory", "75,float32,136,16,2")
    with start_python(*command, PYTHONPATH=f"{TRITON}:{ROOT / 'src'}:{ROOT}") as process:
        assert "ValueError: GPUs before sm_80 lack the shared memory" in process.communicate()[0]


@pytest.mark.parametrize("arch", HIP.targets)
def test_amd_kernels_use_matrix_cores_and_fit(arch):
    require(TRITON)
    program = f"import sys; sys.path.insert(0, {str(TRITON)!r})\n"
    backward = arch == "gfx942"  # its five kernels take long to compile
    program += "from tests.delta_rule.compile_triton import main\n"
    program += f"main({arch!r}, 'bfloat16', 128, 128, {backward})"
    output = run_python("-c", program, TRITON_CACHE_DIR=f"{TRITON}-compiled")
    kernels = json.loads(output.splitlines()[-1])
    kernels.pop("through_norms", None)  # it has no products
    assert len(kernels) == (7 if backward else 3)
    for kernel in kernels.values():
        assert kernel["matrix_instructions"] > 0
        assert kernel["shared_bytes"] <= 64 << 10
        assert kernel["spilled_registers"] == 0 or not arch.startswith("gfx9")


@pytest.mark.parametrize("form", [Chunked, StatePass])
def test_a_hopper_kernel_keeps_its_products_in_the_background(tmp_path, form):
    """When ptxas cannot, it only says so, and waits after each."""
    variant = form(BF16, 128, 128)
    write_files(render_variant(variant, CUDA), tmp_path)
    target = Target("sm_90a", ("-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v"))
    source = f"cuda/delta_rule/{variant.source_name(CUDA)}"
    command = TOOLCHAINS["cuda"].command(target, source, "cuda/include", "library.so")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "for 'sm_90a'" in result.stderr
    assert "serialized" not in result.stderr


@pytest.mark.parametrize("has_gaps", [False, True])
def test_an_update_in_place_fits_an_ascend_buffer(has_gaps):
    """Other tests lower a kernel only for its first launch, which has no pool."""
    with simulated.interpreted() as device:
        inputs = make_inputs(device, [1], heads=(1, 1))
        pool = inputs.pop("initial_state")
        update(**inputs, state_pool=slice_from_nan(pool, 1) if has_gaps else pool)
        (launch,) = (each for each in interpreter.launches if each.kernel == "run_tokens")
    for chip in lowering.CHIPS:
        assert "run_tokens" in lowering.lower(launch, chip)
