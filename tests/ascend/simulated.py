"""Runs the Ascend kernels in every test that takes `device`; `pytest --device ascend` picks those.

They run on the best thing that is here:
- `ascend-npu`: a real chip, through torch_npu.
- `ascend-gpu`: the same source, compiled by stock Triton for an NVIDIA GPU.
- `ascend-interpreter`: Triton-Ascend's interpreter on CPU tensors, with three cores. After the
  last test, `lowering_stage.py` lowers the kernels that were launched for a 910B and a 950.

An operator joins by listing `ASCEND` among its backends and having
`templates/triton/<operator>/<template>.py.j2`, with a host function for each entry. That takes the
entry's arguments and named sizes by keyword, outputs included:

    {% include "triton/platform.py.j2" %}

    @triton.jit
    def scale_rows(x, y, reports, call: tl.int64, rows: tl.int64, TILE: tl.constexpr):
        for row in range(tl.program_id(0), rows, tl.num_programs(0)):
            ...
            if is_bad:
                report(reports, code, call, subject, position, value)

    def scale(x, y, fault, call, rows, columns):
        with reporting(fault) as reports:
            scale_rows[grid(x.device, rows)](x, y, reports, call, rows, TILE=1024)

`report` and `reporting` are there if the variant has `fault_codes`. A variant with a `pipeline`, as
the lookups have, gets its signatures and host function written for it, and a C++ launcher.

A kernel with `tl.dot` takes `grid(..., cube=True)`. The chips have no fp64, and a 910B no unsigned
types wider than a byte. The interpreter takes tens of microseconds an operation, whatever the
tile's size, so wide tiles make quick tests.
"""

from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import torch

from kernelgen.runtime.devices import RUNTIMES
from kernelgen.testing import interpreter
from kernelgen.testing.simulation import forget_chosen_kernels
from tests.ascend import lowering_stage, toolkit


@contextmanager
def interpreted():
    toolkit.require(toolkit.TRITON)
    with interpreter.interpreted() as device:
        yield device
    lowering_stage.launches.update(interpreter.launches)


@contextmanager
def on_gpu():
    with (
        interpreter.chip_of(5),
        patch.object(RUNTIMES["cuda"], "serves", lambda device: False),
        patch.object(RUNTIMES["ascend"], "serves", lambda device: device.type == "cuda"),
    ):
        forget_chosen_kernels()
        try:
            yield torch.device("cuda:0")
        finally:
            forget_chosen_kernels()


@contextmanager
def on_npu():
    yield torch.device("npu:0")


if hasattr(torch, "npu") and torch.npu.is_available():
    DEVICES = {"ascend-npu": on_npu}
elif torch.version.cuda and torch.cuda.is_available() and find_spec("triton"):
    DEVICES = {"ascend-gpu": on_gpu}
else:
    DEVICES = {"ascend-interpreter": interpreted}
