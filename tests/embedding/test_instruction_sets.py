"""Each CPU instruction set is held to the same oracle, not only the best one here."""

import shutil
import subprocess

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.dtypes import BF16, FP16
from kernelgen.genscript.operators.embedding import Lookup, Sort, Update
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_variant
from kernelgen.runtime.devices import RUNTIMES
from tests.embedding import oracle, test_fp8
from tests.processes import ROOT, run_python

ARM_COMPILER = "aarch64-linux-gnu-g++"


def train_with(target):
    RUNTIMES["cpu"].targets = lambda device: [CPU.targets[target]]
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    bags = EmbeddingBags([Table(20, dim, dtype=dtype) for dtype in dtypes for dim in (3, 77)])
    optimizer = optim.RowwiseAdagrad(bags, lr=0.25)
    for step in (1, 2):
        batches = [oracle.random_batch(bags, 9, 6)]
        oracle.check_step(bags, optimizer, oracle.rowwise_adagrad, step, batches, lr=0.25)
    test_fp8.test_every_code_is_read_exactly("cpu", 37)
    test_fp8.test_rounding_to_nearest_takes_ties_to_even_and_saturates("cpu")
    with open("/proc/self/maps") as maps:
        assert f"lookup_fp16.{target}." in maps.read()


@pytest.mark.parametrize("target", [each.name for each in RUNTIMES["cpu"].targets(None)[1:]])
def test_lesser_instruction_set_matches_float64(target):
    script = f"from {__name__} import train_with; train_with({target!r})"
    run_python("-c", script, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")


@pytest.mark.skipif(shutil.which(ARM_COMPILER) is None, reason="no compiler for Arm")
@pytest.mark.parametrize(
    "variant", [Lookup(FP16), Sort(), Update(optim.Adam.declared, BF16)], ids=lambda each: each.name
)
def test_source_compiles_for_arm(variant, tmp_path):
    write_files(render_variant(variant, CPU), tmp_path)
    source = f"cpu/embedding/{variant.name}.cpp"
    command = [ARM_COMPILER, *CPU.flags, "-Werror", "-Icpu/include", source, "-o", "arm.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "arm.so").read_bytes()[18] == 183  # ELF's number for AArch64
