"""Every variant that an install builds is compiled, linked and loaded for each AMD target."""

import pytest

from kernelgen.build.request import Request
from kernelgen.genscript.backends import HIP
from kernelgen.genscript.operators.embedding import Lookup, Update
from tests.hip.code_objects import compile_variant, parameter_sizes, read_kernels
from tests.processes import run_python

PREBUILT = [
    pytest.param(variant, id=f"{operator.name}.{variant.name}")
    for operator, variants in Request().variants().items()
    for variant in variants
    if HIP in operator.backends and operator.is_prebuilt(variant) and variant.is_compiled(HIP)
]
LANES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32}
MEMORY_SPILLS = (".vgpr_spill_count", ".private_segment_fixed_size")
# With no private segment, a spilt scalar is parked in a lane of a vector register.
MOST_PARKED_SCALARS = 64
MOST_PARKED_IN_A_LAYER = 256  # its arguments alone are more than the scalar registers hold


@pytest.mark.parametrize("arch", LANES)
@pytest.mark.parametrize("variant", PREBUILT)
def test_argument_sizes_and_spills(variant, arch):
    target = HIP.targets[arch]
    binding, library = compile_variant(variant, target)
    packed, prefix = binding.library.struct_sizes, variant.symbol_prefix(HIP)
    load = f"open_library({str(library)!r}, {prefix!r}, {binding.SPEC_HASH!r}, {packed})"
    run_python("-c", f"from kernelgen.build.verify import open_library; {load}")  # as installs do

    kernels = read_kernels(library, target)
    assert {kernel[".wavefront_size"] for kernel in kernels.values()} == {LANES[arch]}
    assert f"-DKERNELGEN_WAVE_LANES={LANES[arch]}" in target.flags

    taken = [parameter_sizes(*each) for each in kernels.items()]
    for entry in variant.entries:
        sizes = {each.get(f"{prefix}::{entry.struct_name}") for each in taken} - {None}
        # A host function may pass its kernels something else, made from the struct just verified.
        assert sizes <= {packed[entry.name]}
        assert sizes or not isinstance(variant, Lookup | Update)

    most = MOST_PARKED_IN_A_LAYER if variant.template == "decode" else MOST_PARKED_SCALARS
    for name, kernel in kernels.items():
        assert {key: kernel[key] for key in MEMORY_SPILLS if kernel[key]} == {}, name
        assert kernel[".sgpr_spill_count"] <= most, name
