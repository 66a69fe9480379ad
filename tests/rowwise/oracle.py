"""Holds a row operator's results and gradients to those of torch's autograd in float64."""

import torch

# A result's own rounding, with as much again for fp32 arithmetic.
RELATIVE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_near(found, expected, what=""):
    """Each element's bound is its own rounding, plus fp32's error on the largest of its row."""
    assert found.shape == expected.shape, what
    found, size = found.detach().cpu(), expected.detach().abs()
    largest = size.amax(-1, keepdim=True) if size.numel() and size.dim() else size
    bound = RELATIVE[found.dtype] * size + 2e-5 * largest + 2e-6
    excess = (found.double() - expected).abs() - bound
    assert (excess <= 0).all(), f"{what} is off by {excess.max():.3g} more than its bound"


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(operator, reference, inputs, device, **options):
    """Returns the operator's results. `reference` gets each float tensor in float64."""

    def leaves(convert):
        return [
            convert(x).detach().requires_grad_() if x.is_floating_point() else convert(x)
            for x in inputs
        ]

    own = leaves(lambda x: x.to(device))
    exact = leaves(lambda x: x.double() if x.is_floating_point() else x)
    found, expected = as_tuple(operator(*own, **options)), as_tuple(reference(*exact, **options))
    loss = exact_loss = 0
    for index, (result, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_near(result, wanted, f"result {index}")
        weights = torch.randn(result.shape).to(result.dtype)
        loss = loss + (result * weights.to(device)).sum()
        exact_loss = exact_loss + (wanted * weights.double()).sum()
    loss.backward()
    exact_loss.backward()
    for index, (x, twin) in enumerate(zip(own, exact, strict=True)):
        if x.grad is None or twin.grad is None:
            assert all(each is None or not each.any() for each in (x.grad, twin.grad)), index
        else:
            assert_near(x.grad, twin.grad, f"gradient {index}")
    return found


def rms_norm(x, weight=1, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)


def cross_entropy(logits, labels):
    rows = logits.reshape(-1, logits.shape[-1])
    losses = torch.nn.functional.cross_entropy(rows, labels.flatten().long(), reduction="none")
    return losses.view(labels.shape)


def gated_rms_norm(x, gate, weight, norm_before_gate=True):
    if norm_before_gate:
        return rms_norm(x, weight) * torch.nn.functional.silu(gate)
    return rms_norm(x * torch.nn.functional.silu(gate), weight)
