"""One model that calls every family. Its inputs are all int64, as the C++ example takes them."""

import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, delta_rule, rowwise, sampling, shipping
from kernelgen.quantized import quantize

ROWS, SLOTS, HEAD = 3000, 3, 128


class Everything(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        tables = [Table(ROWS, 64, "user"), Table(ROWS, 64, "café's"), Table(ROWS, 128, "item")]
        self.bags = EmbeddingBags(tables, "mean", device)
        self.served = quantize(self.bags, "int8")
        self.weight = nn.Parameter(torch.rand(2 * HEAD, device=device))
        self.register_buffer("pool", torch.randn(SLOTS, 2, HEAD, HEAD, device=device))

    def forward(self, indices, served_indices, offsets, slots, top_k, labels):
        pooled = self.bags(indices, offsets)
        normal = rowwise.rms_norm(pooled, self.weight)
        vectors = [normal.view(1, -1, 2, HEAD).bfloat16()] * 3
        options = {"use_qk_l2norm_in_kernel": True}
        mixed, state = delta_rule.chunk_gated_delta_rule(
            *vectors, None, None, output_final_state=True, **options
        )
        with torch.no_grad():
            served = self.served(served_indices, offsets)
            decoded = delta_rule.fused_recurrent_gated_delta_rule_update(
                *vectors, None, None, self.pool, slots, **options
            )
        tokens = sampling.sample(served, top_k=top_k, seed=7, offset=0)
        loss = rowwise.cross_entropy(served, labels)
        return pooled, served, normal, mixed, state[0, 0, 0], decoded, tokens, loss


def batch(samples, device):
    ids = torch.arange(6 * samples) * 37 % ROWS
    counts = torch.arange(samples)
    inputs = {
        "indices": ids,
        "served_indices": ids + 1,
        "offsets": torch.arange(0, 6 * samples + 1, 2),
        "slots": torch.tensor([1]),
        "top_k": counts + 2,
        "labels": counts * 3,
    }
    return {name: each.to(device) for name, each in inputs.items()}


def good_inputs(device):
    """The second call reads the state that the first leaves."""
    return [tuple(batch(samples, device).values()) for samples in (5, 3)]


def bad_inputs(device):
    """Each has one mistake."""
    mistakes = [
        ("indices", 9, ROWS),
        ("served_indices", 20, -1),
        ("slots", 0, SLOTS),
        ("top_k", 2, -5),
        ("labels", 1, 999),
    ]
    for name, position, value in mistakes:
        inputs = batch(4, device)
        inputs[name][position] = value
        yield tuple(inputs.values())


def error_of(model, inputs):
    try:
        model(*inputs)
        shipping.check()
    except (IndexError, ValueError) as error:
        return type(error).__name__, str(error)
    raise AssertionError("the mistake was not noticed")


def exported(model, device):
    inputs, dynamic = batch(4, device), {0: torch.export.Dim.AUTO}
    shapes = [None if name == "slots" else dynamic for name in inputs]
    return torch.export.export(model, tuple(inputs.values()), dynamic_shapes=shapes)
