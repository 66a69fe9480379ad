import math
import pickle

import pytest
import torch
from torch.nn.functional import silu

from kernelgen import rowwise
from tests.rowwise import oracle
from tests.rowwise.oracle import check


def check_layer_norm(shape, device):
    inputs = torch.randn(shape) + 3, *torch.randn(2, shape[-1])
    check(rowwise.layer_norm, oracle.layer_norm, inputs, device)


@pytest.mark.parametrize("shape", [(3, 1), (2, 35, 8), (37,), (9, 132), (3, 2051), (0, 8)], ids=str)
def test_layer_norm(shape, device):
    check_layer_norm(shape, device)


@pytest.mark.parametrize("shape", [(2, 2**20 + 3), (9000, 12)], ids=str)
def test_long_sums(shape, hardware):
    check_layer_norm(shape, hardware)


def test_rms_norm_in_fp16_does_not_overflow(hardware):
    x = (torch.randn(4, 100) * 1000).half()
    assert check(rowwise.rms_norm, oracle.rms_norm, [x], hardware)[0].dtype is torch.float16


def test_add_rms_norm_keeps_each_tensors_type(device):
    def reference(x, residual, weight, eps):
        return oracle.rms_norm(x + residual, weight, eps), x + residual

    inputs = torch.randn(2, 3, 72).bfloat16(), torch.randn(2, 3, 72), torch.randn(72).half()
    y, total = check(rowwise.add_rms_norm, reference, inputs, device, eps=0.5)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_gated_rms_norm(norm_before_gate, hardware):
    inputs, options = (
        (*torch.randn(2, 7, 50), torch.randn(50)),
        {"norm_before_gate": norm_before_gate},
    )
    check(rowwise.gated_rms_norm, oracle.gated_rms_norm, inputs, hardware, **options)


def test_swiglu_takes_any_strides_and_far_gates(device):
    def reference(gate, up):
        return silu(gate) * up

    both = torch.randn(6, 48, device=device)
    both[0, :4] = torch.tensor([-200, 200, -88.5, 0])
    halves, shifted = both.chunk(2, -1), (both[:, 1:25], both[:, 3:27])
    scattered = both[:, ::2], both[:1, :24].expand(6, 24)
    for pair in halves, shifted, scattered:
        found = rowwise.swiglu(*pair)
        assert torch.equal(found, rowwise.swiglu(*(each.contiguous() for each in pair)))
        check(rowwise.swiglu, reference, [each.cpu() for each in pair], device)


def check_cross_entropy(width, device):
    logits, labels = torch.randn(2, 3, width) * 5 + 1000, torch.randint(1, width, (2, 3))
    logits[0, :, 0], labels[1, 1] = -math.inf, -100
    check(rowwise.cross_entropy, oracle.cross_entropy, (logits, labels), device)


@pytest.mark.parametrize("width", [10, 3001])
def test_cross_entropy_with_masked_logits_and_ignored_labels(width, device):
    check_cross_entropy(width, device)


@pytest.mark.parametrize(("label", "shown"), [(8, "8"), (-1, "-1"), (2**32, "4.2949673e.09")])
def test_a_label_out_of_range_raises_once(label, shown, device):
    logits, labels = torch.zeros(2, 70, 8, device=device), torch.zeros(2, 70, dtype=torch.int64)
    labels[1, 65] = label
    with pytest.raises(IndexError, match=f"^a label must be .*, got {shown} in row 135$"):
        rowwise.cross_entropy(logits, labels.to(device))
        rowwise.check()
    losses = rowwise.cross_entropy(logits, labels.to(device) * 0)
    rowwise.check()
    torch.testing.assert_close(losses.cpu(), torch.full((2, 70), math.log(8)))


def test_a_nan_spoils_its_own_row(device):
    logits, labels = torch.zeros(5, 8, device=device), torch.tensor([7, 1, 2, 0, 3])
    logits[3, 5] = math.nan
    losses = rowwise.cross_entropy(logits.requires_grad_(), labels.to(device))
    losses.sum().backward()
    assert losses[3].isnan() and logits.grad[3].isnan().all()
    assert losses[4].item() == pytest.approx(math.log(8)) and logits.grad[4].isfinite().all()


@pytest.mark.parametrize("fp8", [False, True])
def test_quantize_rows(fp8, device):
    x = torch.randn(6, 77) * torch.logspace(-6, 0, 77)
    x[2] = 0
    codes, scale = (each.cpu() for each in rowwise.quantize_rows(x.to(device), fp8=fp8))
    largest = x.abs().amax(1) / (448 if fp8 else 127)
    torch.testing.assert_close(scale, largest.clamp(min=2**-126), rtol=1e-6, atol=0)
    scaled = x / scale[:, None]
    expected = scaled.to(torch.float8_e4m3fn) if fp8 else scaled.round().to(torch.int8)
    assert codes.dtype is expected.dtype and torch.equal(codes.float(), expected.float())


def test_the_number_of_threads_changes_no_bits():
    def gradients(threads):
        torch.set_num_threads(threads)
        y = rowwise.layer_norm(*inputs)
        return y, *torch.autograd.grad(y, inputs, y.detach())

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((700, 300), 300, 300)]
    before = torch.get_num_threads()
    try:
        assert all(map(torch.equal, gradients(1), gradients(3)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", rowwise.__all__)
def test_it_can_be_pickled(name):
    assert pickle.loads(pickle.dumps(getattr(rowwise, name))) is getattr(rowwise, name)
