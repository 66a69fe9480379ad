"""Times kernelgen.rowwise beside eager torch and torch.compile: python -m benchmarks.rowwise."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import timing
from kernelgen import rowwise

INPUTS = 2  # that a call rotates among
BYTES_PER_MICROSECOND = 3e6  # what an H100's memory moves

Timed = Callable[[Callable[..., Any], Sequence[list[Tensor]]], timing.Call]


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
    spared: int = 0  # matrices that the best backward would not move, of its inputs and results

    @property
    def name(self) -> str:
        return self.plain.__name__


CASES = (
    Case(rms_norm, ("rows", "columns"), 4096, (16384, 16)),
    Case(add_rms_norm, ("rows", "rows", "columns"), 4096, (16384, 16), spared=2),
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


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def with_backward(function: Callable[..., Any], inputs: Sequence[list[Tensor]]) -> timing.Call:
    torch.manual_seed(0)  # so that every side gets the same
    gradients = [*map(torch.randn_like, as_tuple(function(*inputs[0])))]
    leaves = [[each for each in turn if each.requires_grad] for turn in inputs]
    return lambda turn: torch.autograd.grad(
        function(*inputs[turn % INPUTS]), leaves[turn % INPUTS], gradients
    )


def check(case: Case, timed: Timed, inputs: Sequence[list[Tensor]]) -> None:
    """Holds the timed call to torch's in fp32."""
    own = getattr(rowwise, case.name)
    types = [each.dtype for each in as_tuple(own(*inputs[0]))]

    def in_fp32(*given: Tensor) -> tuple[Tensor, ...]:
        results = case.plain(*(x.float() if x.is_floating_point() else x for x in given))
        return tuple(map(Tensor.to, as_tuple(results), types))

    results = (as_tuple(timed(side, inputs)(0)) for side in (own, in_fp32))
    for found, expected in zip(*results, strict=True):
        error, size = (found.float() - expected.float()).norm(), expected.float().norm()
        assert error <= 0.01 * size, f"{case.name} differs from torch"


def floor(case: Case, inputs: list[Tensor], has_backward: bool) -> float:
    """The time to read and write each tensor once, in µs."""
    results = as_tuple(getattr(rowwise, case.name)(*inputs))
    moved = sum(each.nbytes for each in (*inputs, *results))
    if has_backward:
        gradients = sum(each.nbytes for each in inputs if each.requires_grad)
        moved += moved + gradients - case.spared * inputs[0].nbytes
    return moved / BYTES_PER_MICROSECOND


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=timing.default_device())
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    device, dtype = options.device, getattr(torch, options.dtype)
    peers = ["torch"] if options.no_compile else ["torch", "`torch.compile`"]
    on_gpu = ["Replayed", "Floor"] if device.type == "cuda" else []
    print(f"{timing.describe(device)}, {options.dtype}. Times are in µs.\n")
    timing.print_header("Function", "Shape", "Pass", "kernelgen", *peers, *on_gpu)
    ratios: dict[str, list[float]] = defaultdict(list)
    for case in (each for each in CASES if each.name in options.only):
        large, small = case.rows
        for size, rows in (
            ("Large", large // 16 if device.type == "cpu" else large),
            ("Small", small),
        ):
            torch.compiler.reset()
            sides = [getattr(rowwise, case.name), case.plain]
            sides += [] if options.no_compile else [torch.compile(case.plain, dynamic=False)]
            inputs = [draw(case, rows, dtype, device) for _ in range(INPUTS)]
            for timed in (forward, with_backward)[: 1 + case.trains]:
                calls = [timed(side, inputs) for side in sides]
                check(case, timed, inputs)
                own, *others = timing.time_eager(calls, device, INPUTS, rounds=5)
                cells: list[object] = [f"{t:,.0f} ({timing.speedup(t / own)})" for t in others]
                if on_gpu:
                    replayed = timing.time_graph(calls[0], device, INPUTS, rounds=5)
                    least = floor(case, inputs[0], timed is with_backward)
                    shown = f"{least:,.0f} ({timing.speedup(replayed / least)})"
                    cells += [replayed, shown if size == "Large" else ""]
                title = timed.__name__.replace("_", " ")
                timing.print_row(f"`{case.name}`", f"{rows:,} x {case.width:,}", title, own, *cells)
                ratios[f"{size} calls, beside the better peer"].append(min(others) / own)
                for peer, each in zip(peers, others, strict=True):
                    ratios[f"All calls, beside {peer}"].append(each / own)
    print()
    timing.print_header("Speed-up", "Geometric mean", "Least")
    for title, found in sorted(ratios.items()):
        timing.print_row(title, *map(timing.speedup, (geometric_mean(found), min(found))))


if __name__ == "__main__":
    main()
