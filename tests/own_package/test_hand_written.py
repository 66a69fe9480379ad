"""`operators.define`: what a user's argument lists and templates give them."""

import inspect

import pytest
import torch

from kernelgen import operators, spec
from kernelgen.genscript.errors import TemplateError
from kernelgen.operators import FP32, Access, Entry, Tensor, TypeOf
from tests.own_package.operators import X, Y, bump, flawed_sum, pick


def test_optional_tensors_and_faults(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    good, bad = torch.tensor([[2, 0], [1, 3]], device=device)
    assert pick(x, good, negated=True).tolist() == [-2, -3]
    assert pick(x, good.int(), x[0, 1:2], True).tolist() == [-1, -2]
    with pytest.raises(IndexError, match="row 1 has no column 3"):
        pick(x, bad, negated=True)
        operators.check()
    assert pick(x, good, negated=True).tolist() == [-2, -3]
    operators.check()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_backward_is_linked(hardware, is_compiled):
    def loss(x):
        return flawed_sum(x.T, 0).square().sum()

    x = torch.arange(6.0, device=hardware).view(2, 3).requires_grad_()
    (torch.compile(loss, fullgraph=True, backend="aot_eager") if is_compiled else loss)(
        x
    ).backward()
    assert x.grad.tolist() == [[6, 10, 14]] * 2


def test_a_gradient_that_is_not_declared_is_refused():
    x = torch.ones(2, 5, requires_grad=True)
    with pytest.raises(RuntimeError, match="pick has no backward for x"):
        pick(x, torch.tensor([0, 1]), negated=True).sum().backward()
    with pytest.raises(RuntimeError, match="in place has no gradient"):
        bump(x)


ONES, ZEROS = torch.ones(2, 3), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pick(ONES), TypeError, "pick takes x, columns, bias, negated; got 1 by position"),
        (lambda: pick(ONES, ZEROS, x=ONES, negated=True), TypeError, "pick takes"),
        (lambda: pick(ONES.half(), ZEROS, negated=True), TypeError, "x must be torch.float32"),
        (lambda: pick(ONES, ZEROS[:1], negated=True), ValueError, "columns must have shape"),
        (lambda: pick(ONES[:, :0], ZEROS, negated=True), ValueError, "x has no columns"),
        (lambda: pick(ONES, ZEROS, negated=2), ValueError, "negated must be one of"),
        (lambda: bump(torch.ones(1, 65)), ValueError, "the width of x must be 1 to 64"),
    ],
)
def test_a_bad_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_it_shows_the_parameters_of_a_call():
    assert str(inspect.signature(pick)) == "(x, columns, bias, negated)"
    assert pick.__doc__.startswith("One element of each row")


FORWARD = Entry("forward", "", (X, Y))


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        (None, {}, "must return an Entry"),
        (Entry("forward", "", (X,)), {}, "needs a tensor with Access.OUTPUT"),
        (FORWARD, {"backends": ["cpu"]}, "backends must be some of"),
        (FORWARD, {"dtype": TypeOf("x", (FP32,))}, "its parameters must be its choices"),
        ((FORWARD, Entry("backward", "", (X, Y))), {}, "backward cannot give 'y', only d_x"),
        (Entry("forward", "", (X, Y, operators.FAULT_ARGUMENT)), {}, "go together"),
        (Entry("forward", "", (X, Tensor("y", FP32, ("row",), Access.OUTPUT))), {}, "'row'"),
        (Entry("forward", "", (Tensor("x", FP32, ("rows", "size")), Y)), {}, "the name 'size'"),
    ],
)
def test_a_mistaken_declaration_is_reported_at_its_line(entries, options, message):
    def mine():
        return entries

    with pytest.raises(spec.SpecError, match=f"test_hand_written.py:\\d+.*{message}"):
        operators.define(**options)(mine)


def test_a_missing_template_is_named():
    @operators.define()
    def unwritten():
        return FORWARD

    with pytest.raises(TemplateError, match="own_package/templates/cpu/unwritten/unwritten"):
        unwritten(ONES)
