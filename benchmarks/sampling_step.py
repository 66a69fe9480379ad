"""A server's whole sampling step, and the verifying of drafts, beside compiled torch.

python -m benchmarks.sampling_step [step] [parts] [drafts]
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import click
import torch
from torch import Tensor

from benchmarks import torch_sampling
from benchmarks.sampling import BATCHES, MIN_P, VOCABULARY, K, P, make_inputs
from benchmarks.timing import (
    Call,
    default_device,
    describe,
    print_header,
    print_row,
    speedup,
    time_eager,
    time_graph,
)
from kernelgen import sampling, spec

INPUTS, DRAFTS = 4, 4
PARTS = ("penalties", "bias", "allowed tokens", "bitmask", "log-probabilities")
FILTERS = {"temperature": 0.8, "top_k": K, "top_p": P, "min_p": MIN_P}


@sampling.logit_processor
def soft_cap(logits: spec.Rows, cap: float = 30.0) -> spec.Value:
    return cap * spec.tanh(logits / cap)


def make_options(logits: Tensor, parts: Collection[str], history: int = 1280) -> dict[str, Any]:
    """A fifth of the history is output. Half of every list is among the row's likeliest tokens."""
    (rows, size), device = logits.shape, logits.device
    likely = logits.topk(min(size, 256)).indices

    def listed(count: int) -> Tensor:
        tokens = torch.randint(size, (rows, count), device=device)
        return tokens.where(tokens % 2 == 0, likely.gather(1, tokens // 2 % likely.shape[1]))

    options: dict[str, Any] = {}
    if "penalties" in parts:
        options["prompt_tokens"] = listed(history - history // 5)
        options["output_tokens"] = listed(history // 5)
        for name, penalty in ("repetition", 1.1), ("frequency", 0.2), ("presence", 0.3):
            options[f"{name}_penalty"] = torch.full((rows,), penalty, device=device)
    if "bias" in parts:
        options["logit_bias"] = likely[:, :32:2].contiguous(), torch.randn(rows, 16, device=device)
    if "allowed tokens" in parts:  # for one row in eight
        has_none = torch.arange(rows, device=device)[:, None] % 8 != 7
        options["allowed_tokens"] = listed(64).masked_fill(has_none, -1)
    if "bitmask" in parts:  # which allows three tokens in four
        words = torch.randint(-(2**31), 2**31, (2, rows, (size + 31) // 32), device=device).int()
        options["bitmask"] = words[0] | words[1]
    if "log-probabilities" in parts:
        options["logprobs"] = 5
    return options


def make_chains(
    kind: str, batch: int, size: int, device: torch.device, drafts: int = DRAFTS
) -> tuple[Tensor, Tensor, Tensor]:
    """The draft model's logits are the target's, with noise."""
    logits = next(make_inputs(kind, batch * (drafts + 1), size, device, 1)).view(batch, -1, size)
    draft = (logits[:, :-1] + 0.5 * torch.randn_like(logits[:, :-1])).softmax(2)
    ids = draft.view(-1, size).float().multinomial(1).view(batch, drafts)
    return draft, ids, logits.softmax(2)


def rotating(function: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> Call:
    return lambda turn: function(inputs[turn % len(inputs)])


def timed(calls: Sequence[Call], device: torch.device) -> list[list[float]]:
    """Each call's eager time, and on a GPU its replayed one."""
    times = [[each] for each in time_eager(calls, device, INPUTS, rounds=5)]
    if device.type == "cuda":
        for own, call in zip(times, calls, strict=True):
            own.append(time_graph(call, device, INPUTS, rounds=5))
    return times


def cell(times: Sequence[float]) -> str:
    return " / ".join(f"{each:,.{int(each < 100)}f}" for each in times)


def ratios(times: Sequence[float], to: Sequence[float]) -> str:
    return " / ".join(speedup(a / b) for a, b in zip(times, to, strict=True))


def for_rows(batch: int, device: torch.device) -> dict[str, Any]:
    return {name: torch.full((batch,), x, device=device) for name, x in FILTERS.items()}


def time_step(kind: str, batch: int, device: torch.device) -> None:
    inputs = list(make_inputs(kind, batch, VOCABULARY, device, INPUTS))
    options, filters = make_options(inputs[0], PARTS), for_rows(batch, device)
    rule = torch_sampling.Rule(True, largest_k=K, **{k: x[:, None] for k, x in filters.items()})
    torch.compiler.reset()
    compiled = torch.compile(torch_sampling.whole_step, fullgraph=True, dynamic=False)
    functions = (
        partial(sampling.sample, **filters),
        partial(sampling.sample, **filters, **options),
        partial(compiled, options=options, rule=rule),
    )
    top = (function(inputs[0])[3] for function in functions[1:])
    torch.testing.assert_close(*top, atol=1e-4, rtol=0)
    plain, ours, theirs = timed([rotating(each, inputs) for each in functions], device)
    cells = cell(plain), cell(ours), ratios(ours, plain), cell(theirs), ratios(theirs, ours)
    print_row(kind, batch, *cells)


def time_parts(kind: str, batch: int, device: torch.device) -> None:
    inputs = list(make_inputs(kind, batch, VOCABULARY, device, INPUTS))
    cases = {"none": {}} | {part: make_options(inputs[0], [part]) for part in PARTS}
    cases |= {"all": make_options(inputs[0], PARTS), "a user's soft cap": {"processor": soft_cap}}
    step = partial(sampling.sample, **for_rows(batch, device))
    times = timed([rotating(partial(step, **each), inputs) for each in cases.values()], device)
    for name, own in zip(cases, times, strict=True):
        print_row(kind, batch, name, cell(own), ratios(own, times[0]))


def time_drafts(kind: str, batch: int, device: torch.device) -> None:
    chains = make_chains(kind, batch, VOCABULARY, device)
    torch.compiler.reset()
    compiled = torch.compile(torch_sampling.verify_chain, fullgraph=True, dynamic=False)
    functions = sampling.chain_speculative_sampling, torch_sampling.verify_chain, compiled
    ours, *theirs = timed([partial(lambda f, _: f(*chains), each) for each in functions], device)
    fastest = list(map(min, *theirs))
    print_row(kind, batch, cell(ours), *map(cell, theirs), ratios(fastest, ours))


TABLES = {
    "step": (time_step, ("Filters alone", "Everything", "Cost", "Compiled torch", "Speedup")),
    "parts": (time_parts, ("Option", "Time", "Cost")),
    "drafts": (time_drafts, ("Ours", "torch", "Compiled torch", "Speedup")),
}


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--batch", "batches", type=int, multiple=True)
@click.option("--logits", "kinds", multiple=True, default=["peaked"], help='Such as "flat bf16".')
def main(tables: tuple[str, ...], batches: tuple[int, ...], kinds: tuple[str, ...]) -> None:
    device = default_device()
    cells = "eager / replayed" if device.type == "cuda" else "eager"
    print(f"{describe(device)}. {VOCABULARY:,} tokens. Times are in µs, {cells}.")
    for table in tables or TABLES:
        measure, titles = TABLES[table]
        print()
        print_header("Logits", "Batch", *titles)
        for kind in kinds:
            for batch in batches or ((1, 4) if device.type == "cpu" else BATCHES):
                measure(kind, batch, device)


if __name__ == "__main__":
    main()
