"""Widths on either side of each change of schedule, and the two ways that a call can take."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kernelgen import rowwise, spec
from tests.rowwise import oracle
from tests.rowwise.oracle import assert_near, check
from tests.rowwise.test_built_in import check_cross_entropy, check_layer_norm

# In fp32: part of a wave, a wave, a block's registers, tiles of one block, and several blocks.
WIDTHS = (5, 12, 33, 512, 517, 4096, 4101, 8197, 2**16 + 5)


@pytest.mark.parametrize("width", WIDTHS)
def test_each_schedule_sums_rows_and_columns(width, device):
    check_layer_norm((max(2, 600 // width), width), device)


@pytest.mark.parametrize("width", [8197, 2**17 + 3])
def test_a_wide_loss(width, device):
    check_cross_entropy(width, device)


@pytest.mark.parametrize("width", [1, 9, 70, 1031, 8200, 16391, 2**17 + 1])
def test_each_schedule_in_16_bits(width, hardware):
    inputs = *torch.randn(2, max(3, 2**18 // width), width).bfloat16(), torch.randn(width).half()
    check(rowwise.gated_rms_norm, oracle.gated_rms_norm, inputs, hardware)


def test_where_a_tensor_lies_changes_no_bits(device):
    for width in 37, 2052:
        x, (weight, bias) = torch.randn(5, width + 3, device=device), torch.randn(2, width)
        lying = x[:, 1:-2], weight.to(device), bias.to(device)
        copies = [each.clone() for each in lying]
        assert torch.equal(rowwise.layer_norm(*lying), rowwise.layer_norm(*copies))


@spec.rowwise
def shortcuts(x: spec.Rows, position: spec.PerRow):
    x = spec.detach(x)
    picked = spec.sum(spec.where(position == spec.column, x, 0))
    at_largest = spec.sum(spec.where(spec.column == spec.max(x), x, 0))
    return spec.sum(spec.exp(x - spec.max(x))), picked, at_largest


@pytest.mark.parametrize("width", [6, 2**17 + 1])
def test_a_shortcut_gives_what_the_spec_says(width, hardware):
    x = torch.rand(7, width) * 3
    x[0], x[1, 2], x[2, 1], x[3, :-1], x[4, 3] = -math.inf, math.inf, math.nan, -math.inf, 4
    x[5], x[6] = torch.linspace(-200, 200, width), -3e38
    position = torch.tensor([-1, 2.5, 0, width - 1, math.nan, width, 1e20])
    column, largest = torch.arange(width), x.amax(1, keepdim=True)
    terms = (
        (x.double() - largest).exp(),
        x.double().where(column == position[:, None], 0),
        x.double().where(column == largest, 0),
    )
    for found, each in zip(shortcuts(x.to(hardware), position.to(hardware)), terms, strict=True):
        expected = each.sum(1).float()
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=0, equal_nan=True)


@spec.rowwise
def divided(x: spec.Rows, by: spec.PerRow):
    return spec.detach(x / by)


def test_dividing_by_a_rows_number_is_a_division(hardware):
    x = torch.randn(64, 4096) * torch.logspace(-20, 20, 4096)
    x[:, :3] = torch.tensor([math.inf, math.nan, 0])
    by = torch.randn(64) * torch.logspace(-15, 15, 64)
    by[:4] = torch.tensor([0, math.inf, math.nan, 3e38])
    found = divided(x.to(hardware), by.to(hardware)).cpu()
    torch.testing.assert_close(found, x / by[:, None], rtol=0, atol=0, equal_nan=True)


LAYOUTS = {
    "contiguous": lambda x: x[..., :8].contiguous(),
    "halves": lambda x: x[..., 8:],
    "uneven": lambda x: x[:, 1:, :8],
    "swapped": lambda x: x[..., :8].transpose(0, 1),
    "repeated": lambda x: x[:1, :1, :8].expand(2, 3, 8),
    "one row": lambda x: x[0, 0, ::2],
    "negated": lambda x: torch.complex(x, x).conj().imag[..., :1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_eager_call_agrees_with_its_operator(layout, hardware):
    source = torch.randn(2, 3, 16, device=hardware, requires_grad=True)

    def outcome():
        x = LAYOUTS[layout](source)
        weight = torch.ones(x.shape[-1], device=hardware, requires_grad=True)
        labels = torch.zeros(x.shape[:-1], dtype=torch.int64, device=hardware)
        y, loss = rowwise.layer_norm(x, weight, weight), rowwise.cross_entropy(x, labels)
        assert_near(loss, oracle.cross_entropy(x.cpu().double(), labels.cpu()))
        return y, loss, *torch.autograd.grad((y * y).sum() + loss.sum(), (source, weight))

    eager = outcome()
    with FlopCounterMode(display=False):  # a mode is shown the operator
        torch.testing.assert_close(outcome(), eager, rtol=0, atol=0)


def test_a_checkpoint_may_take_the_other_way_when_it_recomputes():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), 8, 8)]
    expected = torch.autograd.grad(rowwise.layer_norm(*inputs).square().sum(), inputs)
    with FlopCounterMode(display=False):
        y = checkpoint(rowwise.layer_norm, *inputs, use_reentrant=False)
    assert all(map(torch.equal, torch.autograd.grad(y.square().sum(), inputs), expected))


def test_an_input_that_changed_since_forward_is_noticed():
    x = torch.randn(2, 3, 8, requires_grad=True) * 1
    y = rowwise.layer_norm(x, *torch.ones(2, 8))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_leaves_with_equal_gradients_do_not_share_them(dtype):
    x, residual = torch.randn(2, 3, 8), torch.randn(2, 3, 8, dtype=dtype)
    y, total = rowwise.add_rms_norm(x.requires_grad_(), residual.requires_grad_())
    (y.sum() + total.sum()).backward()
    expected = x.grad.to(dtype, copy=True)
    x.grad.zero_()
    assert expected.any() and torch.equal(residual.grad, expected)


def test_a_graph_replays_a_split_row(hardware):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    shapes = (2, 2**18), 2**18, 2**18
    inputs = [torch.randn(shape, device=hardware, requires_grad=True) for shape in shapes]

    def step():
        y = rowwise.layer_norm(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    inputs[0].detach().normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))
