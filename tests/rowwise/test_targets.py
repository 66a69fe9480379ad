"""The targets that no other test runs: lesser instruction sets, and real GPU compilers."""

import re
import subprocess

import pytest
import torch

from kernelgen import spec
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.backends import CPU, CUDA, HIP, cuda_target
from kernelgen.genscript.dtypes import BF16, BOOL, FP16, FP32, INT64
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators.rowwise import RowKernels, RowOperator
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_variant
from kernelgen.genscript.row_operators import layer_norm
from kernelgen.genscript.rules.row_spec import RowSpec
from kernelgen.genscript.selectors import parse_selector, selector_of
from kernelgen.runtime.devices import RUNTIMES
from tests.hip.code_objects import compile_variant, read_kernels
from tests.rowwise import test_language
from tests.simulation import forget_chosen_kernels


def everything(x: spec.Rows, mask: spec.Rows, weight: spec.Columns, labels: spec.PerRow, n: int):
    y = layer_norm(spec.where(mask, spec.erf(x) ** 3, spec.log1p(x) ** x), weight)
    loss = spec.log(spec.max(y * (spec.column == labels)) + n % 2)
    spec.require(labels < spec.max(x), "too large", labels)
    return y, loss, y.to("fp8"), y.to("int8"), loss.to("int64")


EVERYTHING = RowKernels(RowOperator.of(RowSpec(everything), ()), (BF16, BOOL, FP16, INT64))
LAYER_NORM = RowKernels(RowOperator.of(RowSpec(layer_norm), (False, False)), (BF16,) * 3)


@pytest.mark.parametrize("target", [each.name for each in RUNTIMES["cpu"].targets(None)[1:]])
def test_lesser_instruction_sets(target, monkeypatch):
    monkeypatch.setattr(RUNTIMES["cpu"], "targets", lambda device: [CPU.targets[target]])
    forget_chosen_kernels()
    try:
        test_language.test_each_function_is_accurate_over_all_of_fp32(torch.device("cpu"))
        test_language.test_integers_are_cut_and_saturate(torch.device("cpu"))
    finally:
        forget_chosen_kernels()


@pytest.mark.parametrize(("variant", "most_bytes"), [(LAYER_NORM, 0), (EVERYTHING, 192)])
def test_it_compiles_for_nvidia_with_few_spills(variant, most_bytes, tmp_path):
    """The second has powers and error functions of eight columns at once."""
    nvcc = TOOLCHAINS["cuda"]
    target = nvcc.best_target([cuda_target(90)])
    write_files(render_variant(variant, CUDA), tmp_path)
    source = f"{variant.folder(CUDA)}/{variant.source_name(CUDA)}"
    command = [*nvcc.command(target, source, "cuda/include", "code"), "-cubin", "-Xptxas=-v"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", result.stderr))) <= most_bytes


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_it_compiles_for_amd_with_no_spills(arch):
    _, library = compile_variant(EVERYTHING, HIP.targets[arch])
    kernels = read_kernels(library, HIP.targets[arch]).values()
    assert {kernel[".private_segment_fixed_size"] for kernel in kernels} == {0}


def test_any_built_in_variant_can_be_named_for_a_build():
    variant = RowKernels(RowOperator.of(RowSpec(layer_norm), (True, False)), (BF16, FP32))
    assert parse_selector(selector_of(variant).upper(), ()) == variant
    with pytest.raises(SpecError, match="a type for each tensor"):
        parse_selector(selector_of(variant) + "_fp32", ())
