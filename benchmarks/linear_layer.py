"""What stands around the delta rule in a Qwen layer: the convolution, a fused decoding step, and a
switched layer beside the one that transformers runs.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import click
import torch
from torch import Tensor, nn

from benchmarks import timing
from benchmarks.delta_rule import BYTES_PER_MICROSECOND, INPUTS, QWEN, Arguments, Heads
from kernelgen import delta_rule

WIDTH = 4
HIDDEN = 2048
LAYERS = {"qwen3_5": "Qwen3_5GatedDeltaNet", "qwen3_next": "Qwen3NextGatedDeltaNet"}
PARTS = ("convolution", "decode", "layer")


def channels_of(shape: Heads) -> int:
    return 2 * shape.key_heads * shape.key_size + shape.heads * shape.value_size


def convolution_inputs(lengths: Sequence[int], device: torch.device, channels: int) -> Arguments:
    is_packed = len(set(lengths)) > 1
    rows = (1, sum(lengths)) if is_packed else (len(lengths), lengths[0])
    with device:
        return {
            "x": torch.randn(*rows, channels, dtype=torch.bfloat16),
            "weight": torch.randn(channels, WIDTH, dtype=torch.bfloat16),
            "activation": "silu",
            "cu_seqlens": torch.tensor([0, *accumulate(lengths)]) if is_packed else None,
        }


def decoding_inputs(
    batch: int, device: torch.device, pool_dtype: torch.dtype, tokens: int = 1, shape: Heads = QWEN
) -> Arguments:
    channels, (_, heads, key_size, value_size) = channels_of(shape), shape
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
    return {
        "x": draw(batch, tokens, channels),
        "g": draw(batch, tokens, heads),
        "beta": draw(batch, tokens, heads),
        "z": draw(batch, tokens, heads, value_size),
        "conv_weight": draw(channels, WIDTH),
        "A_log": draw(heads) - 3,
        "dt_bias": draw(heads),
        "norm_weight": draw(value_size),
        "conv_pool": draw(batch, channels, WIDTH),
        "state_pool": draw(batch, heads, key_size, value_size, dtype=pool_dtype),
        "state_indices": torch.randperm(batch, device=device),
    }


def train_convolution(function: Callable[..., Any], **inputs: Any) -> tuple[Tensor, ...]:
    """The output stands in for its own gradient."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in ("x", "weight")}
    output = function(**inputs | leaves)[0]
    return torch.autograd.grad(output, list(leaves.values()), output.detach())


def times_of(call: timing.Call, device: torch.device) -> list[float]:
    """Eager, and on a GPU replayed too."""
    eager = timing.time_eager([call], device, INPUTS)
    return [*eager, timing.time_graph(call, device, INPUTS)] if device.type == "cuda" else eager


def cell(times: Sequence[float]) -> str:
    return " / ".join(f"{time:,.1f}" for time in times)


def print_call(label: str, function: Any, sets: Sequence[Arguments], moved: int) -> None:
    device = sets[0]["x"].device
    times = times_of(lambda turn: function(**sets[turn % INPUTS]), device)
    floor = moved / BYTES_PER_MICROSECOND if device.type == "cuda" else ""
    timing.print_row(label, floor, cell(times))


def measure_convolution(device: torch.device) -> None:
    shapes = {"1 x 1024": [1024], "1 x 8192": [8192], "24 of 37 to 1900": [*range(37, 1901, 81)]}
    for label, lengths in list(shapes.items())[: 1 if device.type == "cpu" else None]:
        sets = [convolution_inputs(lengths, device, channels_of(QWEN)) for _ in range(INPUTS)]
        size, training = sets[0]["x"].nbytes, partial(train_convolution, delta_rule.causal_conv1d)
        print_call(f"convolution, {label}", delta_rule.causal_conv1d, sets, 2 * size)
        print_call(f"its training, {label}", training, sets, 5 * size)


def measure_decoding(device: torch.device) -> None:
    for batch in (1, 8) if device.type == "cpu" else (1, 16, 64):
        for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
            sets = [decoding_inputs(batch, device, dtype) for _ in range(INPUTS)]
            twice = sum(sets[0][each].nbytes for each in ("state_pool", "conv_pool", "z"))
            label = f"fused decode, batch {batch}, {name} states"
            print_call(label, delta_rule.fused_gdn_decode, sets, 2 * twice + sets[0]["x"].nbytes)


class Projected(nn.Module):
    """Stands in for a projection, and gives at once what that gave."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


def make_layer(architecture: str, hidden: Tensor, is_whole: bool) -> tuple[nn.Module, Any]:
    """A layer of Qwen3-Next's size, and a cache that it has filled."""
    transformers = import_module("transformers")
    home = import_module(f"transformers.models.{architecture}.modeling_{architecture}")
    sizes = {"linear_num_key_heads": QWEN.key_heads, "linear_num_value_heads": QWEN.heads}
    config = transformers.AutoConfig.for_model(architecture).get_text_config()
    config.update(sizes | {"hidden_size": HIDDEN})
    with hidden.device:
        layer = getattr(home, LAYERS[architecture])(config, 0).bfloat16().eval()
    cache = transformers.DynamicCache(config=config)
    layer(hidden, cache)
    for name, child in list(layer.named_children()):
        if name.endswith("out_proj") and not is_whole:
            setattr(layer, name, nn.Identity())
        elif name.startswith("in_proj") and not is_whole:
            setattr(layer, name, Projected(child(hidden)))
    return layer, cache


@torch.no_grad()
def measure_layer(architecture: str, batch: int, is_whole: bool, device: torch.device) -> None:
    hidden = torch.randn(batch, 1, HIDDEN, device=device, dtype=torch.bfloat16)
    layer, filled = make_layer(architecture, hidden, is_whole)
    caches = [copy.deepcopy(filled) for _ in range(INPUTS)]

    def step(turn: int) -> object:
        return layer(hidden, caches[turn % INPUTS])

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    theirs = times_of(step, device)
    fused = times_of(lambda turn: compiled(hidden, caches[turn % INPUTS]), device)
    with delta_rule.switch_transformers(layer):
        ours = times_of(step, device)
    ratios = (timing.speedup(min(a, b) / c) for a, b, c in zip(theirs, fused, ours, strict=True))
    label = f"{architecture}, batch {batch}, {'with' if is_whole else 'between the'} projections"
    timing.print_row(label, cell(ours), cell(theirs), cell(fused), " / ".join(ratios))


@click.command(help=__doc__)
@click.option("--device", default=timing.default_device, type=torch.device)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(device: torch.device, parts: Sequence[str]) -> None:
    torch.manual_seed(0)
    parts = parts or PARTS
    print(f"{timing.describe(device)}. Times in µs{', eager / graph' * (device.type == 'cuda')}.\n")
    timing.print_header("Call", "Floor", "kernelgen")
    if "convolution" in parts:
        measure_convolution(device)
    if "decode" in parts:
        measure_decoding(device)
    if "layer" in parts:
        print()
        timing.print_header("Decoding step", "Switched", "transformers", "Compiled", "Speedup")
        for architecture in LAYERS:
            for batch in 1, 8 if device.type == "cpu" else 64:
                for is_whole in False, True:
                    measure_layer(architecture, batch, is_whole, device)
    delta_rule.check()


if __name__ == "__main__":
    main()
