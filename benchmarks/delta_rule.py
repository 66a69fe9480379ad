"""The gated delta rule with Qwen3-Next's heads: beside fla-core on a GPU, transformers on a CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import click
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import timing
from kernelgen import delta_rule

KEY_HEADS, HEADS, SIZE = 16, 32, 128
INPUTS = 4
BYTES_PER_MICROSECOND = 3e6  # of an H100
GPU_SHAPES = {
    "1 x 1024": [1024],
    "1 x 8192": [8192],
    "8 x 2048 packed": [2048] * 8,
    "3 x 3000 packed": [3000] * 3,
    "24 of 37 to 1900": [37 + 81 * i for i in range(24)],
}
CPU_SHAPES = {"1 x 256": [256], "1 x 1024": [1024]}

Arguments = dict[str, Any]


def make_inputs(lengths: Sequence[int], device: torch.device, packed: bool) -> Arguments:
    """Gates as Qwen3-Next starts out: rates from 1 to 16, and steps from 0.001 to 0.1."""
    rows = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
    with device:
        rate = torch.empty(HEADS).uniform_(1, 16)
        step = torch.empty(HEADS).uniform_(math.log(1e-3), math.log(0.1)).exp()
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return {
            "q": torch.randn(*rows, KEY_HEADS, SIZE).bfloat16(),
            "k": torch.randn(*rows, KEY_HEADS, SIZE).bfloat16(),
            "v": torch.randn(*rows, HEADS, SIZE).bfloat16(),
            "g": -rate * functional.softplus(torch.randn(*rows, HEADS) + step.expm1().log()),
            "beta": torch.randn(*rows, HEADS).sigmoid().bfloat16(),
            "initial_state": torch.randn(len(lengths), HEADS, SIZE, SIZE),
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
        } | ({"cu_seqlens": offsets} if packed else {})


def for_state_pass(inputs: Arguments) -> Arguments:
    keys = functional.normalize(inputs["k"], dim=-1)
    shared = inputs.keys() & {"initial_state", "output_final_state", "cu_seqlens"}
    positions = torch.arange(1, keys.shape[1] + 1, device=keys.device)[:, None]
    return {name: inputs[name] for name in shared} | {
        "k": keys,
        "w": 0.1 * keys.repeat_interleave(HEADS // KEY_HEADS, dim=2),
        "u": inputs["v"],
        "g": inputs["g"].mean(1, keepdim=True) * (positions % 64) / 64,
    }


def update_in_place(
    initial_state: Tensor, output_final_state: bool, **inputs: Any
) -> tuple[Tensor, Tensor]:
    update = delta_rule.fused_recurrent_gated_delta_rule_update
    return update(**inputs, state_pool=initial_state), initial_state


def find_peer(module: str, name: str) -> Any:
    return getattr(import_module(module), name) if find_spec(module.split(".")[0]) else None


def with_repeated_heads(function: Callable[..., Any], q: Tensor, k: Tensor, **rest: Any) -> Any:
    """What a transformers layer does before it calls its own implementation."""
    q, k = (x.repeat_interleave(HEADS // KEY_HEADS, dim=2) for x in (q, k))
    return function(q, k, rest.pop("v"), **rest)


def compare(label: str, ours: Any, peer: Any, sets: Sequence[Arguments]) -> None:
    """Prints a row: the floor, both times, and how far apart the two first results are."""
    device = sets[0]["k"].device
    functions = [each for each in (ours, peer) if each]
    results = [function(**sets[0]) for function in reversed(functions)]  # ours may change a state
    moved = sum(x.nbytes for x in (*sets[0].values(), *results[-1]) if isinstance(x, Tensor))
    first, last = results[0][0].float(), results[-1][0].float()
    difference = f"{((first - last).norm() / first.norm()).item():.4f}" if peer else ""
    calls = [partial(lambda f, turn: f(**sets[turn % INPUTS]), each) for each in functions]
    times = [timing.time_eager(calls, device, INPUTS, rounds=3 if device.type == "cpu" else 7)]
    if device.type == "cuda":
        times.append([timing.time_graph(call, device, INPUTS) for call in calls])
    cells = [" / ".join(f"{time:,.1f}" for time in column) for column in zip(*times, strict=True)]
    ratios = " / ".join(timing.speedup(row[-1] / row[0]) for row in times) if peer else ""
    floor = moved / BYTES_PER_MICROSECOND if device.type == "cuda" else ""
    timing.print_row(label, floor, *[*cells, ""][:2], ratios, difference)


@click.command(help=__doc__)
@click.option("--device", default=timing.default_device, type=torch.device)
@torch.no_grad()
def main(device: torch.device) -> None:
    torch.manual_seed(0)
    if device.type == "cpu":
        shapes, batches, peer = CPU_SHAPES, (1, 8), "transformers"
        home = "transformers.models.qwen3_next.modeling_qwen3_next"
        found = (find_peer(home, f"torch_{x}_gated_delta_rule") for x in ("chunk", "recurrent"))
        chunked, recurrent = (each and partial(with_repeated_heads, each) for each in found)
        state_pass = None
    else:
        shapes, batches, peer = GPU_SHAPES, (1, 16, 64), "fla-core"
        chunked = find_peer("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
        recurrent = find_peer("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")
        state_pass = find_peer("fla.ops.common.chunk_delta_h", "chunk_gated_delta_rule_fwd_h")

    print(f"{timing.describe(device)}. Times in µs{', eager / graph' * (device.type == 'cuda')}.\n")
    timing.print_header("Call", "Floor", "kernelgen", peer, "Speedup", "Difference")
    for label, lengths in shapes.items():
        sets = [make_inputs(lengths, device, len(lengths) > 1) for _ in range(INPUTS)]
        compare(f"chunked, {label}", delta_rule.chunk_gated_delta_rule, chunked, sets)
        ours = partial(delta_rule.chunk_gated_delta_rule_fwd_h, use_exp2=True)
        compare(f"fwd_h, {label}", ours, state_pass, list(map(for_state_pass, sets)))
    for batch in batches:
        sets = [make_inputs([1] * batch, device, packed=False) for _ in range(INPUTS)]
        compare(
            f"decode, batch {batch}", delta_rule.fused_recurrent_gated_delta_rule, recurrent, sets
        )
        compare(f"decode in place, batch {batch}", update_in_place, recurrent, sets)
    delta_rule.check()


if __name__ == "__main__":
    main()
