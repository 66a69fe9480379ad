"""Times a small compiled model around our tables, and the same model around `nn.EmbeddingBag`.

    python -m benchmarks.compiled_calls [--tables 1 26] [--mode reduce-overhead] [--train]

The model pools a few ids from each table, and applies a ReLU. The sides take turns.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.small_calls import BAG, DIM, ROWS, SAMPLES, seconds_per_call
from benchmarks.timing import default_device, describe, print_header, print_row
from kernelgen import EmbeddingBags, Table, optim
from kernelgen.quantized import quantize

TURNS, REPEATS = 25, 40


class Ours(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, indices, offsets):
        return self.bags(indices, offsets).relu()


class Theirs(nn.Module):
    """Each table takes its part of the ids. Their bags are alike, so they share the offsets."""

    def __init__(self, count, device):
        super().__init__()
        options = {"mode": "sum", "include_last_offset": True, "device": device}
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, **options) for _ in range(count))

    def forward(self, indices, offsets):
        if len(self.bags) == 1:
            return self.bags[0](indices, offsets).relu()
        pairs = zip(self.bags, indices.chunk(len(self.bags)), strict=True)
        return torch.cat([bag(ids, offsets[: SAMPLES + 1]) for bag, ids in pairs], 1).relu()


def sides(count, device, mode, trains) -> dict[str, Callable[[], object]]:
    indices = torch.randint(ROWS, (count * SAMPLES * BAG,), device=device)
    offsets = torch.arange(0, len(indices) + 1, BAG, device=device)
    gradient = torch.randn(SAMPLES, count * DIM, device=device)

    def step(forward, optimizer):
        forward().backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    def compiled(model, make_optimizer=None):
        optimizer = make_optimizer and make_optimizer(model)
        forward = partial(torch.compile(model, mode=mode, dynamic=False), indices, offsets)
        return partial(step, forward, optimizer) if trains else forward

    def plain_sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.01)

    def bags():
        return EmbeddingBags([Table(ROWS, DIM) for _ in range(count)], device=device)

    calls = {
        "nn.EmbeddingBag": compiled(Theirs(count, device), plain_sgd),
        "Plain": compiled(Ours(bags()), plain_sgd),
        "Fused": compiled(Ours(bags()), lambda model: optim.SGD(model.bags, lr=0.01)),
    }
    return calls if trains else calls | {"Quantized": compiled(Ours(quantize(bags(), "int8")))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", type=int, nargs="+", default=[1, 26])
    parser.add_argument("--mode", default="default", help="of torch.compile")
    parser.add_argument("--train", action="store_true", help="time a whole step of SGD")
    parser.add_argument("--device", type=torch.device, default=default_device())
    options = parser.parse_args()
    torch.set_grad_enabled(options.train)
    print(f"{describe(options.device)}. The best of {TURNS} turns, in µs.\n")
    for count in options.tables:
        torch.compiler.reset()
        calls = sides(count, options.device, options.mode, options.train)
        if count == options.tables[0]:
            print_header("Tables", *calls)
        turns = [
            [seconds_per_call(call, REPEATS, options.device) for call in calls.values()]
            for _ in range(TURNS)
        ]
        print_row(str(count), *(1e6 * min(own) for own in zip(*turns, strict=True)))


if __name__ == "__main__":
    main()
