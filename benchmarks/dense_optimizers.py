"""Times a step on dense parameters beside torch.optim: python -m benchmarks.dense_optimizers."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import timing
from kernelgen import optim
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.operators.dense import DenseUpdate

Shape = tuple[int, ...]
BYTES_PER_MICROSECOND = 3.0e6  # an H100's


def transformer(vocabulary: int, positions: int, width: int, layers: int) -> list[Shape]:
    """The parameters of a model like GPT-2."""
    linears = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    layer = [*linears, *((outputs,) for _, outputs in linears), *[(width,)] * 4]
    return [(vocabulary, width), (positions, width), *layer * layers, (width,), (width,)]


MODELS = {"gpt2": transformer(50257, 1024, 768, 12), "small": [(64, 64), (64,)] * 300}


class Rule(NamedTuple):
    options: dict[str, Any]
    peer: Callable[..., torch.optim.Optimizer] | None = None  # with the same rule
    is_fused: bool = False  # whether the peer can be


RULES = {
    "Adam": Rule({"weight_decay": 0.01}, torch.optim.AdamW, is_fused=True),
    "NAdam": Rule({}, torch.optim.NAdam),
    "RAdam": Rule({}, torch.optim.RAdam),
    "RMSprop": Rule({}, torch.optim.RMSprop),
    "Adagrad": Rule({"eps": 1e-8}, torch.optim.Adagrad, is_fused=True),
    "MomentumSGD": Rule({"momentum": 0.9}, torch.optim.SGD, is_fused=True),
    "SGD": Rule({}, torch.optim.SGD, is_fused=True),
    "Lion": Rule({}),
    "FTRL": Rule({}),
    "LAMB": Rule({}),
    "LARS": Rule({}),
    "RowwiseAdagrad": Rule({}),
}
# The types of the weights and of the states. torch keeps its states in the weights' type.
TYPES = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "mixed": (torch.bfloat16, torch.float32),
}


def draw(shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Parameters with gradients."""
    params: list[Tensor] = []
    for shape in shapes:
        params.append(nn.Parameter(torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1)))
        params[-1].grad = torch.empty_like(params[-1]).uniform_(-1, 1)
    return params


def twins(params: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the weights, which share their gradients."""
    copies: list[Tensor] = [nn.Parameter(each.detach().clone()) for each in params]
    for copy, each in zip(copies, params, strict=True):
        copy.grad = each.grad
    return copies


def make_ours(name: str, params: Sequence[Tensor], states: torch.dtype) -> optim.FusedOptimizer:
    kind = getattr(optim, name)
    types = {state.name: states for state in kind.declared.states if states is not torch.float32}
    return kind(params, lr=0.01, state_dtypes=types, **RULES[name].options)


def make_peer(name: str, params: Sequence[Tensor]) -> tuple[str, torch.optim.Optimizer] | None:
    """In the fastest form that torch has for this device."""
    rule, is_cpu = RULES[name], params[0].device.type == "cpu"
    if rule.peer is None:
        return None
    make = partial(rule.peer, params, lr=0.01, **rule.options)
    if rule.is_fused and (is_cpu or name != "Adagrad"):
        return f"{rule.peer.__name__}, fused", make(fused=True)
    return rule.peer.__name__, make()


def variant_of(name: str, types: str) -> DenseUpdate:
    weights, states = TYPES[types]
    rule = make_ours(name, [nn.Parameter(torch.ones(1, dtype=weights))], states).rule
    return DenseUpdate(rule, DType.parse(weights), DType.parse(weights))


def floor(optimizer: optim.FusedOptimizer) -> float:
    """Weights and states are read and written once, and gradients are read."""
    names = [state.name for state in optimizer.rule.states]
    moved = sum(
        3 * weights.nbytes + 2 * sum(states[name].nbytes for name in names)
        for weights, states in optimizer.state.items()
    )
    return moved / BYTES_PER_MICROSECOND


def time_steps(optimizers: Sequence[torch.optim.Optimizer], rounds: int) -> list[float]:
    """They start from equal weights, and must agree after one step."""
    for optimizer in optimizers:
        optimizer.step()
    ours, *others = (each.param_groups[0]["params"] for each in optimizers)
    for theirs in others:
        for own, other in [*zip(ours, theirs, strict=True)][-8:]:
            tolerance = max(1e-5, 2 * torch.finfo(own.dtype).eps)
            torch.testing.assert_close(own, other, rtol=tolerance, atol=tolerance)
    device, steps = ours[0].device, [partial(_step, each) for each in optimizers]
    return timing.time_eager(steps, device, 1 if device.type == "cpu" else 8, rounds)


def _step(optimizer: torch.optim.Optimizer, turn: int) -> None:
    optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=timing.default_device())
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--only", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device = options.device
    print(f"{timing.describe(device)}. Times are in µs.\n")
    titles = "Model", "Types", "Rule", "kernelgen", "Peer", "Its time", "Speed-up"
    timing.print_header(*titles, *["Replayed", "Floor", "Over the floor"] * (device.type == "cuda"))
    for model in options.models:
        for types in options.types:
            weights, states = TYPES[types]
            params = draw(MODELS[model], weights, device)
            for name in options.only:
                ours, peer = make_ours(name, twins(params), states), make_peer(name, twins(params))
                own, *others = time_steps([ours, peer[1]] if peer else [ours], options.rounds)
                cells = [peer[0], others[0], timing.speedup(others[0] / own)] if peer else [""] * 3
                if device.type == "cuda":
                    replayed = timing.time_graph(partial(_step, ours), device, 4, options.rounds)
                    cells += [replayed, least := floor(ours), timing.speedup(own / least)]
                timing.print_row(model, types, f"`{name}`", own, *cells)
                del ours, peer


if __name__ == "__main__":
    main()
