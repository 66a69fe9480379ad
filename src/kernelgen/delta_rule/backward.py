"""Gradients on every backend: autograd through the chunked form, restated in torch and fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelgen.delta_rule.offsets import lengths_of
from kernelgen.delta_rule.options import Options, default_scale
from kernelgen.genscript.operators.delta_rule import LOWEST_GATE, NORM_EPSILON

CHUNK = 64


def gradients(
    options: Options,
    tensors: Sequence[Any],
    wanted: Sequence[bool],
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """For each of `tensors`, given the gradients of the output and of the final state."""
    pairs = zip(tensors, wanted, strict=True)
    leaves = [each.detach().requires_grad_() if is_wanted else each for each, is_wanted in pairs]
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        results = zip(_whole_rule(options, *leaves), incoming, strict=True)
        total = sum((result * weight).sum() for result, weight in results if weight is not None)
        inputs = [leaf for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
        assert isinstance(total, Tensor)
        found = iter(torch.autograd.grad(total, inputs, materialize_grads=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _whole_rule(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scale, normalize, beta_limit, v_first = options
    q, k, v = q.float(), k.float(), v.float()
    batch, tokens, heads, value_size = v.shape
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON) for x in (q, k))
    q = q * (default_scale(k.shape[3]) if scale is None else scale)
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    g = v.new_zeros(v.shape[:3]) if g is None else g.float()
    if A_log is not None:
        g = -A_log.float().exp() * functional.softplus(g if dt_bias is None else g + dt_bias)
    beta = v.new_ones(v.shape[:3]) if beta is None else beta.float()
    if beta_limit:
        beta = beta_limit * beta.sigmoid()
    inputs = (q, k, v, g.clamp(min=LOWEST_GATE).unsqueeze(3), beta.unsqueeze(3))

    lengths = [tokens] if cu_seqlens is None else lengths_of(cu_seqlens, tokens)
    if initial_state is None:
        states = v.new_zeros((batch * len(lengths), heads, k.shape[3], value_size))
    else:
        states = initial_state.float().mT if v_first else initial_state.float()
    pieces = zip(
        torch.split(states, batch), *(torch.split(x, lengths, 1) for x in inputs), strict=True
    )
    outputs, finals = zip(*(_sequences(*piece) for piece in pieces), strict=True)
    final = torch.cat(finals)
    return torch.cat(outputs, dim=1), final.mT if v_first else final


def _sequences(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Of one length. Padding has no gate and no beta, so it leaves the state as it is."""
    tokens = inputs[0].shape[1]
    size = max(1, min(CHUNK, tokens))
    padding = (0, 0, 0, 0, 0, -tokens % size if tokens else 1)
    q, k, v, g, beta = (  # [chunk, batch, head, token, size]
        torch.unflatten(functional.pad(x, padding), 1, (-1, size)).permute(1, 0, 3, 2, 4)
        for x in inputs
    )
    between = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2)
    decay = between.exp().tril()
    from_start = g.cumsum(-2).exp()
    overlaps = (beta * (k @ k.mT) * decay).tril(-1)
    solved = torch.linalg.solve_triangular(
        overlaps, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    u, w = solved @ v, solved @ (from_start * k)
    carried = k.mT * decay[..., -1:, :]

    states, written = [], []
    steps = zip(u, w, carried, from_start[..., -1:, :], strict=True)
    for chunk_u, chunk_w, chunk_keys, chunk_decay in steps:
        states.append(state)
        written.append(chunk_u - chunk_w @ state)
        state = chunk_decay * state + chunk_keys @ written[-1]
    output = (from_start * q) @ torch.stack(states) + (q @ k.mT * decay) @ torch.stack(written)
    return output.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens], state
