"""The convolution and the whole layer in plain float64, and inputs for them."""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional

from tests.delta_rule.oracle import token_loop


def exact(tensor):
    return tensor.cpu().double()


def on_device(device, tensors, lengths, padding=0):
    """Lengths that differ are packed."""
    if len(set(lengths)) > 1 or padding:
        tensors["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def rows_of(lengths, padding=0):
    is_packed = len(set(lengths)) > 1 or padding
    return (1, sum(lengths) + padding) if is_packed else (len(lengths), lengths[0])


def convolution_inputs(device, lengths, dtype=torch.float32, channels=40, width=4, padding=0):
    tensors = {
        "x": torch.randn(*rows_of(lengths, padding), channels).to(dtype),
        "weight": torch.randn(channels, width).to(dtype),
        "bias": torch.randn(channels),
        "residual": torch.randn(*rows_of(lengths, padding), channels).to(dtype),
        "initial_state": torch.randn(len(lengths), channels, width).to(dtype),
    }
    return on_device(device, tensors, lengths, padding) | {"activation": "silu"}


def convolve(
    x, weight, bias=None, residual=None, initial_state=None, activation=None, cu_seqlens=None
):
    x, weight = exact(x), exact(weight)
    (batch, tokens, channels), width = x.shape, weight.shape[1]
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    outputs, windows = [], []
    for number, (start, end) in enumerate(pairwise(offsets)):
        window = x.new_zeros(batch, channels, width)
        if initial_state is not None:
            window = exact(initial_state[number * batch : (number + 1) * batch])
        history = torch.cat([window, x[:, start:end].mT], dim=2)
        y = (history.unfold(2, width, 1)[:, :, 1:] * weight[:, None]).sum(3).mT
        y = y if bias is None else y + exact(bias)
        y = functional.silu(y) if activation else y
        outputs.append(y if residual is None else y + exact(residual)[:, start:end])
        windows.append(history[:, :, -width:])
    outputs.append(torch.zeros_like(x[:, offsets[-1] :]))
    return torch.cat(outputs, dim=1), torch.cat(windows)


def layer_inputs(device, lengths, dtype=torch.float32, sizes=(48, 40), heads=(2, 4), padding=0):
    """Each sequence has the slot of its own number."""
    rows, channels = rows_of(lengths, padding), 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    tensors = {
        "x": torch.randn(*rows, channels).to(dtype),
        "g": torch.randn(*rows, heads[1]).to(dtype),
        "beta": torch.randn(*rows, heads[1]).to(dtype),
        "z": torch.randn(*rows, heads[1], sizes[1]).to(dtype),
        "conv_weight": torch.randn(channels, 4).to(dtype),
        "conv_bias": torch.randn(channels),
        "A_log": -3 * torch.rand(heads[1]),
        "dt_bias": torch.randn(heads[1]),
        "norm_weight": torch.randn(sizes[1]).to(dtype),
        "conv_pool": torch.randn(len(lengths), channels, 4).to(dtype),
        "state_pool": torch.randn(len(lengths), heads[1], *sizes),
    }
    return on_device(device, tensors, lengths, padding)


def whole_layer(
    x,
    z,
    conv_weight,
    conv_pool,
    state_pool,
    conv_bias=None,
    norm_weight=None,
    cu_seqlens=None,
    norm_eps=1e-6,
    activation="silu",
    gate_activation="silu",
    **rule,
):
    """The outputs, and each sequence's window and state afterwards."""
    mixed, windows = convolve(x, conv_weight, conv_bias, None, conv_pool, activation, cu_seqlens)
    key_size = state_pool.shape[3 if rule.get("state_v_first") else 2]
    keys, v = mixed.tensor_split([-z.shape[2] * z.shape[3]], dim=2)
    q, k = keys.unflatten(2, (-1, key_size)).chunk(2, dim=2)
    rule = {"use_qk_l2norm_in_kernel": True, "initial_state": state_pool} | rule
    rule |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    o, states = token_loop(q, k, v.reshape(z.shape), cu_seqlens=cu_seqlens, **rule)
    o = o / (o.square().mean(3, keepdim=True) + norm_eps).sqrt()
    gate = exact(z)[:, : o.shape[1]]
    o = o * (gate.sigmoid() if gate_activation == "sigmoid" else functional.silu(gate))
    o = o if norm_weight is None else o * exact(norm_weight)
    return functional.pad(o, (0, 0, 0, 0, 0, z.shape[1] - o.shape[1])), windows, states
