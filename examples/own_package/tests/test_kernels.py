"""Every operator on all four backends, with or without an accelerator."""

import torch
from tiny_ops import Signum, unit_norm
from tiny_ops.shift import shift_tokens

from kernelgen.testing import check


def plain_unit_norm(x, gain, eps):
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt() * gain


def plain_shift(x, share):
    before = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)
    return torch.lerp(x, before, share)


def plain_signum(w, g, state, lr, beta):
    state["momentum"] = torch.lerp(g, state["momentum"], beta)
    return w - lr * state["momentum"].sign()


def test_unit_norm():
    print(check(unit_norm, plain_unit_norm))


def test_shift():
    print(check(shift_tokens, plain_shift))


def test_signum():
    print(check(Signum, plain_signum))
