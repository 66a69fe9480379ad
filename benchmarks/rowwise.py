"""Times kernelgen.rowwise beside eager torch and torch.compile: python -m benchmarks.rowwise."""

import argparse
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import timing
from kernelgen import rowwise

INPUTS = 2  # that a call rotates among


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight) * functional.silu(gate)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(-1).float() / 127).clamp(min=2**-126)
    return (x / scale[:, None]).round().to(torch.int8), scale


class Case(NamedTuple):
    plain: Callable[..., Any]  # named like the function that it stands for
    inputs: tuple[str, ...]
    width: int
    rows: tuple[int, int]  # of a large call on an accelerator, and of a small one
    trains: bool = True


CASES = (
    Case(rms_norm, ("rows", "columns"), 4096, (16384, 16)),
    Case(add_rms_norm, ("rows", "rows", "columns"), 4096, (16384, 16)),
    Case(gated_rms_norm, ("rows", "rows", "columns"), 128, (262144, 512)),
    Case(layer_norm, ("rows", "columns", "columns"), 768, (65536, 16)),
    Case(swiglu, ("rows", "rows"), 14336, (8192, 16)),
    Case(cross_entropy, ("rows", "labels"), 50257, (4096, 4)),
    Case(quantize_rows, ("rows",), 4096, (16384, 16), trains=False),
)


def draw(case: Case, rows: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    shapes = {"rows": (rows, case.width), "columns": (case.width,)}
    return [
        torch.randint(case.width, (rows,), device=device)
        if kind == "labels"
        else torch.randn(shapes[kind], dtype=dtype, device=device, requires_grad=case.trains)
        for kind in case.inputs
    ]


def forward(function: Callable[..., Any], inputs: Sequence[list[Tensor]]) -> timing.Call:
    plain = [[each.detach() for each in turn] for turn in inputs]
    return lambda turn: function(*plain[turn % INPUTS])


def with_backward(function: Callable[..., Any], inputs: Sequence[list[Tensor]]) -> timing.Call:
    results = function(*inputs[0])
    gradients = [*map(torch.randn_like, results if isinstance(results, tuple) else [results])]
    leaves = [[each for each in turn if each.requires_grad] for turn in inputs]
    return lambda turn: torch.autograd.grad(
        function(*inputs[turn % INPUTS]), leaves[turn % INPUTS], gradients
    )


def main() -> None:
    names = [case.plain.__name__ for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=timing.default_device())
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    device, dtype = options.device, getattr(torch, options.dtype)
    peers = ["torch"] if options.no_compile else ["torch", "`torch.compile`"]
    print(f"{timing.describe(device)}, {options.dtype}. Times are in µs.\n")
    timing.print_header("Function", "Shape", "Pass", "kernelgen", *peers)
    ratios: dict[str, list[float]] = {peer: [] for peer in peers}
    for case in (each for each in CASES if each.plain.__name__ in options.only):
        name, (large, small) = case.plain.__name__, case.rows
        for rows in (large // 16 if device.type == "cpu" else large, small):
            torch.compiler.reset()
            sides = [getattr(rowwise, name), case.plain, torch.compile(case.plain, dynamic=False)]
            inputs = [draw(case, rows, dtype, device) for _ in range(INPUTS)]
            for timed in (forward, with_backward)[: 1 + case.trains]:
                calls = [timed(side, inputs) for side in sides[: 1 + len(peers)]]
                own, *others = timing.time_eager(calls, device, INPUTS)
                cells = [f"{each:,.0f} ({timing.speedup(each / own)})" for each in others]
                title = timed.__name__.replace("_", " ")
                timing.print_row(f"`{name}`", f"{rows:,} x {case.width:,}", title, own, *cells)
                for peer, each in zip(peers, others, strict=True):
                    ratios[peer].append(each / own)
    means = [timing.speedup(geometric_mean(each)) for each in ratios.values()]
    timing.print_row("Geometric mean", "", "", "", *means)


if __name__ == "__main__":
    main()
