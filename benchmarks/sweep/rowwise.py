"""Every built-in row operator at any width, beside eager torch and `torch.compile`."""

import random
from collections.abc import Iterator

import torch

from benchmarks import timing
from benchmarks.drawing import log_uniform
from benchmarks.rowwise import CASES, INPUTS, check, forward, with_backward
from benchmarks.rowwise import draw as draw_inputs
from benchmarks.sweep import Result
from kernelgen import rowwise

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    case, dtype = draw.choice(CASES), draw.choice(DTYPES)
    multiple = draw.choice((1, 8, 128))
    width = multiple * log_uniform(draw, max(1, 8 // multiple), 2**20 // multiple)
    most_elements = 2**22 if device.type == "cpu" else 2**27
    rows = max(1, log_uniform(draw, 2**12, most_elements) // width)
    timed = draw.choice((forward, with_backward)[: 1 + case.trains])
    inputs = [draw_inputs(case._replace(width=width), rows, dtype, device) for _ in range(INPUTS)]
    title = (
        f"{case.name}, {rows:,} x {width:,} {str(dtype)[6:]}, {timed.__name__.replace('_', ' ')}"
    )

    torch.compiler.reset()
    peers = {"torch": case.plain, "torch.compile": torch.compile(case.plain, dynamic=False)}
    calls = [timed(side, inputs) for side in (getattr(rowwise, case.name), *peers.values())]
    check(case, timed, inputs)

    def result(interface: str, ours: float, *theirs: float) -> Result:
        fastest, peer = min(zip(theirs, peers, strict=True))
        return Result(title, interface, peer, fastest, ours)

    yield result("eager", *timing.time_eager(calls, device, INPUTS, rounds=3))
    if device.type == "cuda":
        yield result("replayed", *(timing.time_graph(each, device, INPUTS, 3) for each in calls))
