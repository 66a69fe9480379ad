"""The rig catches what it claims to, shown on kernels with known faults."""

import sys
from importlib.util import find_spec
from itertools import permutations

import jinja2
import pytest
import torch

from kernelgen.genscript.backends import ASCEND
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.operators.embedding import Lookup
from kernelgen.genscript.pipeline import REPORT_WORDS
from kernelgen.genscript.render import TEMPLATES
from kernelgen.runtime.faults import FaultMonitor
from kernelgen.runtime.launch import import_file
from tests.ascend import interpreter, lowering, lowering_stage, simulated

SOURCE = """
{% include "triton/platform.py.j2" %}

@triton.jit
def square(x, y, count, TILE: tl.constexpr):
    for start in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        at = start + tl.arange(0, TILE)
        value = tl.load(x + at, at < count)
        tl.store(y + at, (value * value).to(tl.float32) + 0.3, at < count)

@triton.jit
def find_negative(x, reports, count: tl.int64):
    for at in range(tl.program_id(0), count, tl.num_programs(0)):
        if tl.load(x + at) < 0:
            report(reports, 7, 8, 9, at, tl.load(x + at))
    report_skipped(reports, tl.min(tl.arange(2, 6)))
"""


class Negative(FaultCodes):
    FOUND = (7, ValueError, "call {call}, subject {subject}: x[{position}] is {value}")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    loader = jinja2.FileSystemLoader(TEMPLATES)
    template = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    context = {"variant": Lookup(FP32), "backend": ASCEND, "REPORT_WORDS": REPORT_WORDS}
    path = tmp_path_factory.mktemp("rig") / "kernels.py"
    path.write_text(template.from_string(SOURCE).render(**context))
    return path


@pytest.fixture
def kernels(source):
    with simulated.interpreted(), interpreter.visible():
        yield import_file(source)


def test_bf16_is_computed_and_rounded_as_torch_does(kernels):
    x = torch.randn(1000).bfloat16()
    y = torch.empty_like(x)
    kernels.square[kernels.grid(x.device, 16)](x, y, 1000, TILE=64)
    assert torch.equal(y, ((x * x).float() + 0.3).bfloat16())


def test_reading_past_a_tensor_raises(kernels):
    with pytest.raises(IndexError, match="outside"):
        kernels.square[(1,)](torch.ones(10), torch.ones(11), 11, TILE=64)


def test_more_programs_than_cores_raises(kernels):
    with pytest.raises(AssertionError, match="one program for each core"):
        kernels.square[(4,)](torch.ones(256), torch.ones(256), 256, TILE=64)


def test_first_fault_reaches_the_mailbox_and_stays(kernels):
    record = FaultMonitor(Negative).record(torch.device("cpu"))
    for values, is_set in (([1, 2, 3], False), ([0, 0, 0, 0, -5, 0, -6, -7], True), ([-1], True)):
        with kernels.reporting(record.tensor) as reports:
            kernels.find_negative[(3,)](torch.tensor(values), reports, len(values))
        assert bool(record.mailbox) == is_set
    with pytest.raises(ValueError, match=r"call 8, subject 9: x\[4\] is -5"):
        record.poll()
    assert record.skipped == 18


@pytest.mark.parametrize("chip", lowering.CHIPS)
def test_lowering_refuses_a_tile_larger_than_the_unified_buffer(source, chip):
    signature = (("x", "*fp32"), ("y", "*fp32"), ("count", "i32"), ("TILE", "constexpr"))
    fitting = lowering.Launch(source, "square", signature, (("TILE", 1024),))
    assert "@square(" in lowering.lower(fitting, chip)
    with pytest.raises(lowering.LoweringError, match="ub overflow"):
        lowering.lower(fitting._replace(constants=(("TILE", 2**17),)), chip)


def test_each_tile_is_lowered_in_its_longest_variant_whatever_the_order(tmp_path):
    def launch(name, length, rows, columns):
        (tmp_path / name).write_text("# one template\n" + "#" * length)
        return lowering.Launch(tmp_path / name, "k", (), (("ROWS", rows), ("COLUMNS", columns)))

    wanted = [launch("adam", 9, 8, 256), launch("adam", 9, 32, 64), launch("sgd", 1, 32, 32)]
    for order in permutations([*wanted, launch("sgd", 1, 8, 256), launch("a", 9, 32, 64)]):
        assert sorted(lowering_stage.chosen(order)) == sorted(wanted)


def test_nothing_else_finds_the_interpreter(source):
    before = find_spec("triton"), sys.modules.get("triton")
    with simulated.interpreted():
        with interpreter.visible():
            import_file(source)
        assert (find_spec("triton"), sys.modules.get("triton")) == before
