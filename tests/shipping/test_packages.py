"""One model of every family, shipped each way. The modules say what it must give, and raise."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, shipping
from tests.processes import ROOT, run_python
from tests.shipping.models import Everything, bad_inputs, error_of, exported, good_inputs

QUICKLY = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}

# `OPEN` defines `model`, and `error_of` as in `models.py`.
SERVE = """
import sys, torch
folder = sys.argv[1]
{}
case = torch.load(folder + "/case.pt")
for inputs, expected in zip(case["good"], case["results"], strict=True):
    torch.testing.assert_close(list(model(*inputs)), list(expected), rtol=0, atol=0)
for inputs, (kind, message) in zip(case["bad"], case["errors"], strict=True):
    found = error_of(model, inputs)
    assert found in ((kind, message), message), found
torch.testing.assert_close(model(*case["good"][0])[:3], case["results"][0][:3], rtol=0, atol=0)
"""
OPEN_PROGRAM = """
import kernelgen.shipping
model = torch.export.load(folder + "/program.pt2").module()
from tests.shipping.models import error_of
"""
OPEN_PACKAGE = """
from kernelgen import shipping
model = shipping.load(folder + "/model.pt2")
from tests.shipping.models import error_of
"""
OPEN_NATIVELY = """
import contextlib, ctypes
sys.modules["kernelgen"] = None
library = ctypes.CDLL(folder + "/libkernelgen_operators.so")
library.kernelgen_error.restype = ctypes.c_char_p
model = torch._inductor.aoti_load_package(folder + "/model.pt2")

def error_of(model, inputs):
    with contextlib.suppress(RuntimeError):
        model(*inputs)[-1].cpu()
    return library.kernelgen_error().decode()

def refusal(*arguments):
    try:
        torch.ops.kernelgen.sampling_strict_draw(
            *arguments, True, None, 1, None, 0, None, 1, None, 0, False, None, None, 7, None, 0
        )
    except (RuntimeError, ValueError):
        return library.kernelgen_error().decode()

row = torch.load(folder + "/case.pt")["results"][0][0]
assert refusal(row.t()) is None
assert refusal(row[0]) == "values must be 2-D, got shape [256]"
assert "must have 1 to 1,073,741,824 tokens in a row, got 0" in refusal(row[:, :0])
assert "only those of the programs that were packaged with it: sampler_fp32" in refusal(row.half())
"""


class Shipped(NamedTuple):
    folder: Path
    case: dict


def ship(device, folder):
    model = Everything(device)
    program = exported(model, device)
    shipping.package(program, folder, QUICKLY)
    torch.export.save(program, folder / "program.pt2")
    case = {"good": good_inputs(device), "bad": list(bad_inputs(device))}
    case["results"] = [model(*inputs) for inputs in case["good"]]
    case["errors"] = [error_of(model, inputs) for inputs in case["bad"]]
    torch.save(case, folder / "case.pt")
    return Shipped(folder, case)


def test_it_serves_every_way(hardware, tmp_path):
    """It is one test, so that several workers do not each compile the package."""
    shipped = ship(hardware, tmp_path / "my models")
    assert len(set(shipped.case["errors"])) == len(shipped.case["bad"])
    tables = 3000 * 256 * (4 + 1.2)  # in fp32, and in int8
    assert tables < (shipped.folder / "model.pt2").stat().st_size < 1.25 * tables + 2**22
    for opening in (OPEN_PROGRAM, OPEN_PACKAGE, OPEN_NATIVELY):
        run_python("-c", SERVE.format(opening), shipped.folder, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")
    assert_runner_serves(built_runner(shipped, tmp_path / "build"), hardware, shipped)


class ByName(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.bags = EmbeddingBags([Table(9, 4, "user"), Table(9, 4, "item")], device=device)

    def forward(self, ids, total, *, scale):
        pooled = self.bags(ids) * scale
        total.add_(pooled.detach())
        return pooled


def test_a_loaded_package_reads_its_inputs_as_the_module_does(hardware, tmp_path):
    """Compiled code takes any input for one with the example's type, strides and order of keys."""
    module, batch = ByName(hardware), torch.export.Dim("batch")
    user, item = torch.randint(9, (2, 5, 3), device=hardware)
    ids, total = {"user": user, "item": item}, torch.zeros(5, 8, device=hardware)
    shapes = {"ids": dict.fromkeys(ids, (batch, None)), "total": (batch, None), "scale": None}
    program = torch.export.export(module, (ids, total), {"scale": 2}, dynamic_shapes=shapes)
    shipping.package(program, tmp_path, QUICKLY)
    model, expected = shipping.load(tmp_path / "model.pt2"), module.bags(ids) * 2

    assert torch.equal(
        model({"item": item, "user": user.T.contiguous().T}, total, scale=2), expected
    )
    assert torch.equal(total, expected)
    assert torch.equal(
        model({"user": user[:1], "item": item[:1]}, total[:1], scale=2), expected[:1]
    )
    mistakes = {
        "ids_item must be torch.int64 on .* got torch.int32": (
            ids | {"item": item.int()},
            total,
            2,
        ),
        r"ids_item must have shape \[5, 3\], got \[5, 2\]": (ids | {"item": item[:, :2]}, total, 2),
        r"total must have shape \[5, 8\], got \[4, 8\]": (ids, total[:4], 2),
        "total must be 2-D": (ids, total[0], 2),
        "total is changed in place": (ids, total.T.contiguous().T, 2),
        "scale must be 2, as it was exported; got 3": (ids, total, 3),
        "not arranged as they were exported": ({"user": user}, total, 2),
    }
    for message, (*inputs, scale) in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            model(*inputs, scale=scale)
    with pytest.raises(FileNotFoundError, match=r"takes a \.pt2"):
        shipping.load(tmp_path)


def built_runner(shipped, build):
    places = f"-DTORCH={Path(torch.__file__).parent}", f"-DSHIPPED={shipped.folder}"
    subprocess.run(["cmake", "-S", ROOT / "examples/run_package", "-B", build, *places], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "run_package"


def assert_runner_serves(runner, device, shipped):
    assert "libpython" not in subprocess.check_output(["ldd", runner], text=True)
    case = shipped.case

    def run(inputs):
        lists = (",".join(map(str, each.tolist())) for each in inputs)
        command = [runner, shipped.folder / "model.pt2", device.type, *lists]
        return subprocess.run(command, capture_output=True, text=True)

    done = run(case["good"][0])
    assert done.returncode == 0, done.stderr
    for line, expected in zip(done.stdout.splitlines(), case["results"][0], strict=True):
        found = torch.tensor(list(map(float, line.split())), dtype=torch.float64)
        assert torch.equal(found.to(expected.dtype), expected.cpu().flatten())
    done = run(case["bad"][0])
    assert done.returncode == 1 and f"error: {case['errors'][0][1]}\n" in done.stderr
