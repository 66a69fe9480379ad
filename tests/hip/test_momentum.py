"""A half-precision table must not make its optimizer's state half precision."""

import re

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript import optimizers, spec
from kernelgen.genscript.backends import HIP
from kernelgen.genscript.dtypes import FP16
from kernelgen.genscript.operators.embedding import Update
from kernelgen.genscript.render import render_variant
from tests.hip.emulation import WIDTHS, emulated


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "Adagrad", "Adam"])
def test_momentum_is_float_in_the_source(name):
    variant = Update(spec.parsed(getattr(optimizers, name)), FP16)
    source = render_variant(variant, HIP)[f"hip/embedding/{variant.source_name(HIP)}"]
    assert re.findall(r"^ +(\w+)\* weights;", source, re.MULTILINE) == ["Half"]
    assert set(re.findall(r"(\w+)\* momentum\d_state;", source)) == {"float"}


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("name", ["RowwiseAdagrad", "Adagrad"])
def test_momentum_holds_what_a_half_cannot(name, lanes):
    rows = torch.tensor([0, 1, 4])
    gradient = torch.tensor([[1e-5], [1.001], [300.0]]).repeat(1, 8)  # squares under and over
    with emulated(lanes) as device:
        bags = EmbeddingBags([Table(5, 8, dtype=torch.float16)], device=device)
        optimizer = getattr(optim, name)(bags, lr=0.1)
        for _ in range(6):
            bags(rows, torch.arange(4)).backward(gradient)
            optimizer.step()
    expected = torch.zeros(5, 1, dtype=torch.float64)
    expected[rows] = 6 * gradient[:, :1].double() ** 2
    momentum = optimizer.table_state(0)["momentum1"].reshape(5, -1)
    torch.testing.assert_close(momentum, expected.float().expand_as(momentum), rtol=1e-6, atol=0)
