"""Gradients: a kernel gives those of the rule itself, and torch takes them back to the inputs."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kernelgen.genscript.operators.delta_rule import BACKWARD, LOWEST_GATE
from kernelgen.runtime.functions import Function

_backward = Function(BACKWARD).call


def gradients(
    wanted: Container[str], d_output: Tensor | None, is_chunked: bool, keep_state: bool, **call: Any
) -> dict[str, Tensor | None]:
    """Both forms of the rule have this one backward, which computes the states again."""
    k, v, g, beta = call["k"], call["v"], call["g"], call["beta"]
    d_q, d_k, d_v, d_g, d_beta, d_initial_state = _backward(
        d_output=torch.zeros_like(v) if d_output is None else d_output,
        wants_state="initial_state" in wanted,
        **call,
    )
    if (group := v.shape[2] // k.shape[2]) > 1:  # The kernel gives these for each value head.
        d_q, d_k = (torch.unflatten(each, 2, (-1, group)).sum(3) for each in (d_q, d_k))
    found = {"q": d_q, "k": d_k, "v": d_v, "g": d_g, "beta": d_beta}
    if call["A_log"] is not None:
        found |= _through_gate(d_g, g, call["A_log"], call["dt_bias"])
    if limit := call["beta_limit"]:
        found["beta"] = d_beta * limit * beta.float().sigmoid() * (-beta.float()).sigmoid()
    return found | {"initial_state": d_initial_state}


def _through_gate(
    d_gate: Tensor, g: Tensor, A_log: Tensor, dt_bias: Tensor | None
) -> dict[str, Tensor]:
    """The gate is `-exp(A_log) softplus(g + dt_bias)`."""
    raw, rate = g.float() if dt_bias is None else g.float() + dt_bias, -A_log.float().exp()
    d_A_log = (d_gate * (rate * softplus(raw)).clamp(min=LOWEST_GATE)).sum((0, 1))
    d_g = d_gate * rate * raw.sigmoid()
    return {"g": d_g, "A_log": d_A_log, "dt_bias": d_g.sum((0, 1))}
