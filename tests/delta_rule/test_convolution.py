import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import causal_conv1d, causal_conv1d_update
from tests.delta_rule.layer_oracle import convolution_inputs, convolve, exact
from tests.delta_rule.oracle import LIMITS, assert_within, slice_from_nan

pytestmark = pytest.mark.usefixtures("results_start_as_nan")

TRAINED = ("x", "weight", "bias", "residual", "initial_state")


def assert_convolves(inputs):
    """Forward, and backward from both results."""
    names = [name for name in TRAINED if name in inputs]
    ours = {name: inputs[name].detach().requires_grad_() for name in names}
    theirs = {name: exact(inputs[name]).requires_grad_() for name in names}
    found = causal_conv1d(**inputs | ours, output_final_state=True)
    expected = convolve(**inputs | theirs)
    limit = LIMITS[inputs["x"].dtype]
    assert_within(found[0], expected[0], limit)
    assert torch.equal(exact(found[1]), expected[1])
    weights = [torch.randn_like(each) for each in found]
    gradients = torch.autograd.grad(found, list(ours.values()), weights)
    wanted = torch.autograd.grad(expected, list(theirs.values()), list(map(exact, weights)))
    for pair in zip(gradients, wanted, strict=True):
        assert_within(*pair, limit)


@pytest.mark.parametrize("lengths", [[2, 0, 131, 1, 64, 3], [35, 35]], ids=["packed", "batch"])
def test_outputs_windows_and_gradients(device, lengths):
    assert_convolves(convolution_inputs(device, lengths))


def test_bf16_over_several_blocks_of_channels(hardware):
    assert_convolves(convolution_inputs(hardware, [300, 7, 129], torch.bfloat16, channels=1100))


def test_gradients_of_more_tiles_than_shares(hardware):
    assert_convolves(convolution_inputs(hardware, [2] * 300, channels=8192))


@pytest.mark.parametrize("width", [1, 16])
def test_the_least_and_most_taps(hardware, width):
    assert_convolves(convolution_inputs(hardware, [140, 5, 17], torch.float16, width=width))


def test_only_x_and_weight_are_needed(device):
    inputs = convolution_inputs(device, [5, 2], channels=37)
    assert_convolves({name: inputs[name] for name in ("x", "weight", "cu_seqlens")})
    assert causal_conv1d(inputs["x"], inputs["weight"])[1] is None


@pytest.mark.parametrize("layout", ["gaps", "channels first"])
def test_strided_inputs(device, layout):
    inputs = convolution_inputs(device, [9, 9])
    for name in "x", "residual":
        apart = inputs[name].mT.contiguous().mT
        inputs[name] = slice_from_nan(inputs[name], 1) if layout == "gaps" else apart
    assert_convolves(inputs)


def test_padding_may_hold_anything_and_gives_zeros(device):
    inputs = convolution_inputs(device, [3, 6], padding=70)
    inputs["x"][:, 9:] = inputs["residual"][:, 9:] = torch.nan
    assert_convolves(inputs)


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_nothing_to_convolve(device, shape):
    x = torch.ones(shape, device=device, requires_grad=True)
    weight = torch.ones(shape[2], 4, device=device, requires_grad=True)
    output, window = causal_conv1d(x, weight, output_final_state=True)
    output.sum().backward()
    assert output.shape == shape
    assert not window.any()
    assert not weight.grad.any()


def test_silu_is_finite_for_any_finite_sum(device):
    x = torch.tensor([-3e38, -200, -88, 0, 88, 3e38], device=device).view(1, 6, 1)
    x = x.repeat(1, 1, 4).requires_grad_()
    weight = torch.tensor([0.0, 0, 0, 1], device=device).repeat(4, 1)
    output, _ = causal_conv1d(x, weight, activation="swish")
    torch.testing.assert_close(output, x.relu())
    (gradient,) = torch.autograd.grad(output.sum(), x)
    torch.testing.assert_close(gradient, (x.sign() + 1) / 2)


def pooled(device, lengths):
    inputs = convolution_inputs(device, lengths)
    return inputs, inputs.pop("initial_state")


@pytest.mark.parametrize("shape", [(3, 40), (1, 3, 40), (3, 1, 40)])
def test_a_step_in_each_of_flas_shapes(device, shape):
    inputs, cache = pooled(device, [1, 1, 1])
    expected, windows = convolve(**inputs, initial_state=cache)
    inputs |= {name: inputs[name].view(shape) for name in ("x", "residual")}
    output, returned = causal_conv1d_update(**inputs, cache=cache)
    assert returned is cache
    assert_within(output, expected.reshape(shape), 1e-5)
    assert torch.equal(exact(cache), windows)


def test_a_prompt_for_the_first_slot_of_a_larger_pool(hardware):
    inputs, window = pooled(hardware, [5])
    expected, windows = convolve(**inputs, initial_state=window)
    cache = window.repeat(2, 1, 1)
    assert_within(causal_conv1d_update(**inputs, cache=cache)[0], expected, 1e-5)
    assert torch.equal(exact(cache), torch.cat([windows, exact(window)]))


@pytest.mark.parametrize("taps_first", [False, True])
def test_packed_prefill_into_a_pool(device, taps_first):
    inputs, windows = pooled(device, [140, 2, 6])
    expected, after = convolve(**inputs, initial_state=windows)
    expected[:, 142:] = 0
    cache = windows[[1, 2, 2, 0]]
    cache = cache.mT.contiguous().mT if taps_first else cache
    indices = torch.tensor([3, 0, -1], device=device)
    output, _ = causal_conv1d_update(**inputs, cache=cache, state_indices=indices)
    assert_within(output, expected, 1e-5)
    assert torch.equal(exact(cache[[3, 0]]), after[:2])
    assert torch.equal(cache[1:3], windows[[2, 2]])


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"state_indices": [0, 3, 1]}, IndexError, r"state_indices\[1\] is 3, .* 3 slots"),
        ({"state_indices": [2, 0, 2]}, ValueError, r"state_indices\[2\] is 2, and so is"),
        ({"cu_seqlens": [0, 3, 2, 6]}, ValueError, r"cu_seqlens\[2\] is 2"),
        ({"cu_seqlens": [0, 1, 2, 2**40]}, ValueError, r"cu_seqlens\[3\]"),
    ],
    ids=["slot", "repeat", "decreasing", "beyond"],
)
def test_bad_device_data_is_named(device, backend, bad, error, message):
    inputs, cache = pooled(device, [1, 2, 3])
    before = cache.clone()
    inputs |= {name: torch.tensor(values, device=device) for name, values in bad.items()}
    with pytest.raises(error, match=message):
        causal_conv1d_update(**inputs, cache=cache)
        delta_rule.check()
    assert backend.name != "cpu" or torch.equal(cache, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "gelu"}, ValueError, "activation"),
        ({"weight": torch.ones(40, 17)}, ValueError, "width of weight must be 1 to 16"),
        ({"weight": torch.ones(40, 1, 4)}, ValueError, "weight"),
        ({"weight": None}, TypeError, "weight"),
        ({"bias": torch.ones(39)}, ValueError, "bias"),
        ({"cache": torch.ones(1, 40, 4)}, ValueError, "cache has 1 slots for 2 sequences"),
        ({"cache": torch.ones(2, 40, 4).half()}, TypeError, "cache"),
    ],
)
def test_a_mistake_is_named(change, error, message):
    inputs, cache = pooled("cpu", [1, 1])
    with pytest.raises(error, match=message):
        causal_conv1d_update(**inputs | {"cache": cache} | change)
