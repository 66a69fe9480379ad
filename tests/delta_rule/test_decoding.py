import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import fused_gdn_decode
from tests.delta_rule.layer_oracle import exact, layer_inputs, whole_layer
from tests.delta_rule.oracle import LIMITS, assert_within, slice_from_nan

pytestmark = pytest.mark.usefixtures("results_start_as_nan")

PER_TOKEN = ("x", "g", "beta", "z")
POOLS = ("conv_pool", "state_pool")


def assert_decodes(inputs):
    expected, windows, states = whole_layer(**inputs)
    assert_within(fused_gdn_decode(**inputs), expected, LIMITS[inputs["x"].dtype])
    assert torch.equal(exact(inputs["conv_pool"]), windows)
    assert_within(inputs["state_pool"], states, LIMITS[inputs["state_pool"].dtype])


def with_slots(inputs, order):
    return inputs | {name: inputs[name][order] for name in POOLS}


def indices(device, values):
    return torch.tensor(values, device=device)


@pytest.mark.parametrize("lengths", [[1, 1], [5, 0, 2]], ids=["batch", "packed"])
def test_the_whole_layer(device, lengths):
    assert_decodes(layer_inputs(device, lengths))


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
def test_qwens_heads_in_bf16(hardware, pool_dtype):
    inputs = layer_inputs(hardware, [2] * 3, torch.bfloat16, (128, 128), (2, 6))
    assert_decodes(inputs | {"state_pool": inputs["state_pool"].to(pool_dtype)})


def test_odd_sizes_in_a_16_bit_pool_with_values_first(device):
    inputs = layer_inputs(device, [2, 1], torch.float16, (21, 70), (2, 2))
    pool = inputs["state_pool"].mT.contiguous().half()
    assert_decodes(inputs | {"state_pool": pool, "state_v_first": True})


def test_every_option_changed(device):
    inputs = layer_inputs(device, [2], heads=(1, 3))
    del inputs["conv_bias"], inputs["dt_bias"], inputs["norm_weight"]
    inputs |= {"scale": 0.3, "norm_eps": 50.0, "activation": None, "gate_activation": "sigmoid"}
    inputs |= {"use_qk_l2norm_in_kernel": False, "allow_neg_eigval": True}
    assert_decodes(inputs | {"conv_weight": inputs["conv_weight"] / 8})


@pytest.mark.parametrize("margin", [1, 4])
def test_every_strided_tensor_among_nans(device, margin):
    inputs = layer_inputs(device, [2, 2], heads=(1, 2))
    assert_decodes(inputs | {n: slice_from_nan(inputs[n], margin) for n in PER_TOKEN + POOLS})


def test_padding_of_both_kinds_changes_nothing_and_gives_zeros(device):
    inputs = layer_inputs(device, [1, 2], heads=(1, 2), padding=2)
    expected, windows, states = whole_layer(**inputs)
    expected[:, 1:] = 0
    for name in PER_TOKEN:
        inputs[name][:, 1:] = torch.nan
    pooled = with_slots(inputs, [1, 0])
    output = fused_gdn_decode(**pooled, state_indices=indices(device, [1, -1]))
    assert_within(output, expected, 1e-5)
    assert torch.equal(exact(pooled["conv_pool"][1]), windows[0])
    assert_within(pooled["state_pool"][1], states[0], 1e-5)
    assert all(torch.equal(pooled[name][0], inputs[name][1]) for name in POOLS)


def test_each_snapshot_is_the_layer_after_that_token(device):
    """The first sequence replaces its own slot early, and the second keeps its own."""
    inputs = layer_inputs(device, [3, 3], heads=(1, 2))
    pooled, snapshots = with_slots(inputs, [0, 1, 1, 1, 1, 1]), [[0, 2, 3], [5, -1, 4]]
    output = fused_gdn_decode(**pooled, snapshot_indices=indices(device, snapshots))
    assert_within(output, whole_layer(**inputs)[0], 1e-5)
    assert all(torch.equal(pooled[name][1], inputs[name][1]) for name in POOLS)
    for token, slots in enumerate(zip(*snapshots, strict=True)):
        _, windows, states = whole_layer(
            **inputs | {n: inputs[n][:, : token + 1] for n in PER_TOKEN}
        )
        for slot, window, state in zip(slots, windows, states, strict=True):
            if slot >= 0:
                assert torch.equal(exact(pooled["conv_pool"][slot]), window)
                assert_within(pooled["state_pool"][slot], state, 1e-5)


def test_rolling_back_gives_the_bits_of_never_having_drafted(device):
    inputs = layer_inputs(device, [4], heads=(1, 2))

    def step(pools, tokens, **slots):
        return fused_gdn_decode(**pools | {n: inputs[n][:, tokens] for n in PER_TOKEN}, **slots)

    plain, drafted = with_slots(inputs, [0]), with_slots(inputs, [0] * 3)
    expected = [step(plain, [token]) for token in (0, 1, 3)]
    verified = step(drafted, [0, 1, 2], snapshot_indices=indices(device, [[0, 1, 2]]))
    resumed = step(drafted, [3], state_indices=indices(device, [1]))
    assert torch.equal(torch.cat([verified[:, :2], resumed], dim=1), torch.cat(expected, dim=1))


def test_branches_of_a_draft_may_start_from_one_slot(device):
    inputs = with_slots(layer_inputs(device, [1, 1], heads=(1, 1)), [0, 0])
    expected, _, states = whole_layer(**inputs)
    pooled = with_slots(inputs, [0] * 3)
    slots = {"state_indices": [0, 0], "snapshot_indices": [[1], [2]]}
    output = fused_gdn_decode(**pooled, **{name: indices(device, x) for name, x in slots.items()})
    assert_within(output, expected, 1e-5)
    assert_within(pooled["state_pool"][1:], states, 1e-5)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"state_indices": [0, 4]}, IndexError, r"state_indices\[1\] is 4, .* 4 slots"),
        ({"state_indices": [2, 2]}, ValueError, r"state_indices\[1\] is 2, and so is"),
        ({"cu_seqlens": [0, 1, 4]}, ValueError, r"cu_seqlens\[2\] is 4"),
        ({"snapshot_indices": [[0, -1, 4]]}, IndexError, "has 4 for token 2"),
        ({"snapshot_indices": [[2, 3, 2]]}, ValueError, "has 2 for token [02], but another"),
        ({"snapshot_indices": [[1, 2, 3]]}, ValueError, "has 1 for token 0, but another"),
    ],
    ids=["slot", "repeat", "offset", "snapshot", "both write", "one reads"],
)
def test_bad_device_data_is_named(device, backend, bad, error, message):
    inputs = with_slots(layer_inputs(device, [1, 2], heads=(1, 1)), [0, 1, 0, 1])
    before = {name: inputs[name].clone() for name in POOLS}
    with pytest.raises(error, match=message):
        fused_gdn_decode(**inputs | {name: indices(device, x) for name, x in bad.items()})
        delta_rule.check()
    assert backend.name != "cpu" or all(torch.equal(inputs[n], before[n]) for n in POOLS)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[..., 1:], ValueError, "channels of x must be q and k in heads of 48"),
        ("conv_pool", lambda pool: pool[..., 1:], ValueError, "conv_pool"),
        ("conv_pool", torch.Tensor.half, TypeError, "conv_pool"),
        ("state_pool", lambda pool: pool[:1], ValueError, "1 slots for 2 sequences"),
        ("A_log", lambda _: None, TypeError, "A_log"),
        ("gate_activation", lambda _: "tanh", ValueError, "gate_activation"),
        ("z", torch.Tensor.requires_grad_, RuntimeError, "no gradient"),
    ],
)
def test_a_mistake_is_named(name, change, error, message):
    inputs = layer_inputs("cpu", [1, 1])
    with pytest.raises(error, match=message):
        fused_gdn_decode(**inputs | {name: change(inputs.get(name))})
