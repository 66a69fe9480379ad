"""The rule as a float64 loop over tokens, and inputs for it."""

from itertools import accumulate, pairwise

import torch
from torch.nn import functional

# Of the relative error. Rounding the output alone costs 0.0017 in bf16 and 0.0002 in fp16.
LIMITS = {torch.float32: 1e-5, torch.float16: 0.001, torch.bfloat16: 0.006}
GRADIENT_LIMITS = {torch.float32: 1e-5, torch.float16: 0.002, torch.bfloat16: 0.01}
# The worst of many short rows is further off than their mean.
ROW_ALLOWANCE = 5


def make_inputs(device, lengths, dtype=torch.float32, sizes=(48, 40), heads=(2, 4), packed=None):
    """Keyword arguments. The gates are slow enough to carry a state through many chunks."""
    packed = len(set(lengths)) > 1 if packed is None else packed
    rows = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
    tensors = {
        "q": torch.randn(*rows, heads[0], sizes[0]).to(dtype),
        "k": torch.randn(*rows, heads[0], sizes[0]).to(dtype),
        "v": torch.randn(*rows, heads[1], sizes[1]).to(dtype),
        "g": -0.02 * torch.rand(*rows, heads[1]),
        "beta": torch.rand(*rows, heads[1]).to(dtype),
        "initial_state": torch.randn(len(lengths), heads[1], *sizes),
    }
    if packed:
        tensors["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
    return on_device | {"use_qk_l2norm_in_kernel": True}


def token_loop(
    q,
    k,
    v,
    g=None,
    beta=None,
    scale=None,
    initial_state=None,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    state_v_first=False,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
):
    def exact(tensor):
        return tensor.cpu().double()

    q, k, v = map(exact, (q, k, v))
    batch, tokens, heads, _ = v.shape
    g = torch.zeros_like(v[..., 0]) if g is None else exact(g)
    beta = torch.ones_like(g) if beta is None else exact(beta)
    if use_gate_in_kernel:
        g = -exact(A_log).exp() * functional.softplus(g if dt_bias is None else g + exact(dt_bias))
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    key_head = torch.arange(heads) // (heads // k.shape[2])
    q, k = q[:, :, key_head] * (k.shape[3] ** -0.5 if scale is None else scale), k[:, :, key_head]

    outputs, finals = [v[:, :0]], []
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    for number, (start, end) in enumerate(pairwise(offsets)):
        state = v.new_zeros(batch, heads, k.shape[3], v.shape[3])
        if initial_state is not None:
            state = exact(initial_state[number * batch : (number + 1) * batch])
            state = state.mT if state_v_first else state
        for t in range(start, end):
            state = state * g[:, t, :, None, None].exp()
            written = beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t, :, None] @ state)
            state = state + k[:, t, :, :, None] * written
            outputs.append((q[:, t, :, None] @ state).transpose(1, 2))
        finals.append(state.mT if state_v_first else state)
    return torch.cat(outputs, dim=1), torch.cat(finals)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return ((found.cpu().double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def row_errors(found, expected):
    """For each vector along the last axis, such as one token's output in one head.

    A small row is measured against a typical one, since it may be a difference of larger terms.
    """
    sizes = expected.norm(dim=-1)
    typical = sizes.square().mean().sqrt().clamp(min=1e-300)
    return (found.cpu().double() - expected).norm(dim=-1) / sizes.maximum(typical)


def assert_within(found, expected, limit):
    """One wrong token among thousands hardly moves the whole tensor's error."""
    assert (error := relative_error(found, expected)) < limit, error
    errors = row_errors(found, expected)
    wrong = ~(errors < ROW_ALLOWANCE * limit)
    assert not wrong.any(), f"rows {wrong.nonzero()[:5].tolist()} are off by {errors[wrong][:5]}"


def assert_close(found, expected, dtype, limits=LIMITS):
    for pair in zip(found, expected, strict=True):
        assert_within(*pair, limits[dtype])


def assert_follows_the_rule(function, inputs):
    output, state = function(**inputs, output_final_state=True)
    assert (output.dtype, state.dtype) == (inputs["v"].dtype, torch.float32)
    assert_close((output, state), token_loop(**inputs), output.dtype)


def repeat_one_key(inputs, beta=0.9):
    """The hardest case for rounding: each token all but undoes what the last one wrote."""
    key = inputs["k"][:, :1].expand_as(inputs["k"])
    return inputs | {
        "q": key + inputs["q"],
        "k": key.contiguous(),
        "g": inputs["g"] / 100,
        "beta": torch.full_like(inputs["beta"], beta),
        "initial_state": None,
    }


def with_extreme_gates(inputs):
    """For four heads, in which a factor of the gate is 0 or infinite in fp32."""
    raw = torch.randn_like(inputs["g"])
    raw[:, :, :2] -= torch.tensor([103.0, 203.0], device=raw.device)  # so these gates are mild
    raw[:, 1::16, 0], raw[:, 1::16, 1] = 5, -3e38
    raw[:, :, 2], raw[:, :, 3] = 3e38, -3e38  # their sums with dt_bias overflow
    beta = torch.randn_like(raw)
    beta[:, 1::8], beta[:, 2::8] = 3e38, -3e38
    return inputs | {
        "g": raw,
        "beta": beta,
        "A_log": raw.new_tensor([100, 200, -200, 200]),
        "dt_bias": raw.new_tensor([0, 0, 3e38, -3e38]),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


def slice_from_nan(tensor, margin):
    """The same values, in the middle of a buffer in which every axis is longer."""
    buffer = tensor.new_full([size + 2 * margin for size in tensor.shape], torch.nan)
    view = buffer[tuple(slice(margin, -margin) for _ in tensor.shape)]
    return view.copy_(tensor)
