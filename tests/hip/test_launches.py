"""A library for gfx942, on a double of the runtime that records launches and fails when told to."""

import json
import struct
import subprocess

import pytest

from kernelgen.genscript.backends import HIP
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.operators.sampling import Sampler
from tests.hip.code_objects import compile_variant
from tests.processes import run_python

# As in ROCm 7, the last error stays until it is read. It starts as another library's.
RUNTIME = """
typedef struct { unsigned x, y, z; } dim3;
int count, failing = -1, last_error = 1;
unsigned launches[64][3];
int hipLaunchKernel(void* kernel, dim3 blocks, dim3 threads, unsigned** arguments, long shared,
                    void* stream) {
  unsigned* launch = launches[count];
  launch[0] = *arguments[0], launch[1] = blocks.x, launch[2] = threads.x;
  return count++ == failing || (long)blocks.x * threads.x >> 32 ? last_error = 9 : 0;
}
int hipGetLastError(void) { int error = last_error; last_error = 0; return error; }
"""

DRAW = """
import ctypes, json, sys
runtime = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(sys.argv[2])
count, failing = (ctypes.c_int.in_dll(runtime, name) for name in ("count", "failing"))
launches = (ctypes.c_uint * 3 * 64).in_dll(runtime, "launches")
calls = []
for failing.value in (-1, 0, -1):
    count.value = 0
    status = library.kernelgen_hip_sampling_sampler_fp32_draw(bytes.fromhex(sys.argv[3]), None)
    calls.append([status, [list(each) for each in launches[: count.value]]])
print(json.dumps(calls))
"""
ROWS = 2**25 + 5


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """The status and the launches of three draws. The second's first launch fails."""
    runtime = tmp_path_factory.mktemp("runtime") / "libamdhip64.so"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", runtime]
    subprocess.run(command, input=RUNTIME, text=True, check=True)
    variant = Sampler(FP32)
    (entry,) = (each for each in variant.entries if each.name == "draw")
    sizes = {"rows": ROWS, "draws": ROWS, "vocabulary": 2}
    fields = [sizes.get(field.name, 0) for field in entry.fields]
    arguments = struct.pack(entry.format, *fields).ljust(entry.struct_size, b"\0")
    _, library = compile_variant(variant, HIP.targets["gfx942"])
    return json.loads(run_python("-c", DRAW, runtime, library, arguments.hex()))


def test_more_rows_than_a_launch_takes_go_in_slices(calls):
    status, launches = calls[0]
    assert status == 0
    covered = {128: 0, 512: 0}  # by the threads of a summary's block, and of a draw's
    for first, blocks, threads in launches:
        assert first == covered[threads]
        covered[threads] += blocks
    assert covered == {128: ROWS, 512: ROWS}


def test_an_entry_stops_at_its_first_failure_and_the_next_starts_afresh(calls):
    before, (status, launches), after = calls
    assert status == 9 and len(launches) == 1
    assert after == before
