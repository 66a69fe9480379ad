"""Parameters and gradients for dense optimizers, and their float64 twins."""

import torch
from torch import nn

from kernelgen import optim
from tests.embedding.rules import RULES

# One number, no numbers, a ragged end, several tasks, and more than two axes.
SHAPES = [(), (0, 4), (37,), (33, 132), (3, 2, 5)]
WHOLE = ("LARS", "LAMB")


def parameters(device, shapes=SHAPES, dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]


def twins(params, dtype=None):
    return [nn.Parameter(each.detach().to(dtype or each.dtype, copy=True)) for each in params]


def give_gradients(*families):
    """The same random gradient to the parameters at the same place in each list."""
    for same in zip(*families, strict=True):
        gradient = torch.randn_like(same[0])
        for each in same:
            each.grad = gradient.to(each, copy=True)


def assert_close(ours, theirs, tolerance=2e-5):
    for own, other in zip(ours, theirs, strict=True):
        own, other = own.detach().cpu().double(), other.detach().cpu().double()
        torch.testing.assert_close(own, other, rtol=tolerance, atol=tolerance)


def assert_equal(ours, theirs):
    assert_close(ours, theirs, tolerance=0)


def check_rule(name, device, shapes=SHAPES, steps=2, **options):
    """Against the float64 model of a table's rows. A whole norm is that of one long row."""
    params = parameters(device, shapes)
    optimizer = getattr(optim, name)(params, lr=0.25, **options)
    bound = options.pop("max_gradient", torch.inf)
    for step in range(1, steps + 1):
        give_gradients(params)
        expected, states = [], optimizer.state
        for each in filter(torch.numel, params):
            rows = 1 if name in WHOLE or not each.ndim else len(each)
            w, g = (x.detach().cpu().double().reshape(rows, -1) for x in (each, each.grad))
            s = {
                state.name: states[each][state.name]
                .to("cpu", torch.float64, copy=True)
                .reshape((rows,) if state.is_per_row else (rows, -1))
                for state in optimizer.rule.states
            }
            w = RULES[name](w, g.clamp(-bound, bound), s, step, lr=0.25, **options)
            expected.append((each, w, s))
        optimizer.step()
        for each, w, s in expected:
            ours = [each, *(states[each][state] for state in s)]
            assert_close([x.flatten() for x in ours], [x.flatten() for x in (w, *s.values())])
    assert optimizer.step_count == steps
