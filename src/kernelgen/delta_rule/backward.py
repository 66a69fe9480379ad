"""Gradients: a kernel gives those of the rule itself, and torch takes them back to the inputs."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus, threshold

from kernelgen.genscript.operators.delta_rule.rule import BACKWARD, LOWEST_GATE, SOFTPLUS_TAIL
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
        raw = _finite(beta.float())
        found["beta"] = d_beta * limit * raw.sigmoid() * (-raw).sigmoid()
    return found | {"initial_state": d_initial_state}


def _finite(raw: Tensor) -> Tensor:
    """Padding may hold anything. A real token's NaN still shows in the other gradients."""
    return raw.nan_to_num()


def _through_gate(
    d_gate: Tensor, g: Tensor, A_log: Tensor, dt_bias: Tensor | None
) -> dict[str, Tensor]:
    """The gate is `-exp(A_log) softplus(g + dt_bias)`."""
    raw = _finite(g.float() if dt_bias is None else g.float() + dt_bias)
    bounded = raw.clamp(min=SOFTPLUS_TAIL)
    soft = softplus(bounded)
    gate = (raw - bounded + A_log).exp() * -soft
    # A gate that erases the state has no gradient, however steep it is.
    d_log_rate = d_gate * threshold(gate, LOWEST_GATE, 0.0)
    d_g = d_log_rate * bounded.sigmoid() / soft
    return {"g": d_g, "A_log": d_log_rate.sum((0, 1)), "dt_bias": d_g.sum((0, 1))}
