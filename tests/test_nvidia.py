"""The CUDA C++, compiled for GPUs that are not here. An install covers sm_80 and sm_90."""

import subprocess

import pytest

from kernelgen.build.request import Request
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.backends import CUDA, cuda_target
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_variant

ONE_OF_EACH_TEMPLATE = {
    f"{operator.name}.{variant.template}": variant
    for operator, variants in Request().variants().items()
    for variant in variants
    if CUDA in operator.backends
    and variant.is_compiled(CUDA)
    and variant.implementation(CUDA).targets is None
}
# The oldest target gets every template. The others get the kernels that most programs run.
REPRESENTATIVE = ("embedding.sort", "embedding.lookup", "embedding.update", "sampling.sampler")
CASES = [(75, name) for name in ONE_OF_EACH_TEMPLATE]
CASES += [(capability, name) for capability in (86, 100, 120) for name in REPRESENTATIVE]


@pytest.mark.parametrize(("capability", "name"), CASES)
def test_kernels_compile(capability, name, tmp_path):
    variant, nvcc = ONE_OF_EACH_TEMPLATE[name], TOOLCHAINS["cuda"]
    target = nvcc.best_target([cuda_target(capability)])
    write_files(render_variant(variant, CUDA), tmp_path)
    source = f"{variant.folder(CUDA)}/{variant.source_name(CUDA)}"
    command = [*nvcc.command(target, source, "cuda/include", "code"), "-cubin", "-Xptxas=-v"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"for 'sm_{capability}'" in result.stderr
